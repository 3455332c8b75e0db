"""The Transformer's encoder layer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, Never, Self

from numpy.typing import ArrayLike

from .._biases import BiasInput
from .._mask import Mask
from .._types import Precision
from ._block import Block
from ._inputs import flag, given_options, sequences
from ._multi_head import opened_projections
from ._projections import Projections, read_projections
from ._weights import Weights


class EncoderLayer:
    """Self-attention, then a feed-forward net, each with a residual path and a layer norm.

    Build one with `from_state_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastattn.layers import EncoderLayer
    >>> weights = {"self_attn.in_proj_weight": np.ones((24, 8))}
    >>> for name in "self_attn.out_proj", "linear1", "linear2":
    ...     weights[f"{name}.weight"] = np.eye(8)
    >>> weights |= {f"norm{i}.weight": np.ones(8) for i in (1, 2)}
    >>> layer = EncoderLayer.from_state_dict(
    ...     weights, num_heads=2, norm_first=False, activation="gelu"
    ... )
    >>> layer(np.ones((2, 3, 8)), key_mask=[[1, 1, 1], [1, 1, 0]]).shape
    (2, 3, 8)
    """

    _attention: Projections
    _block: Block

    def __init__(self, *args: Never, **kwargs: Never) -> None:
        raise TypeError("build this layer from its weights, with EncoderLayer.from_state_dict")

    @classmethod
    def from_state_dict(
        cls,
        weights: Mapping[str, Any],
        *,
        num_heads: int,
        norm_first: bool,
        activation: Literal["relu", "gelu"],
        eps: float = 1e-5,
        prefix: str = "",
    ) -> Self:
        """Load the weights of a ``torch.nn.TransformerEncoderLayer``.

        Parameters
        ----------
        weights : mapping of str to array_like
            Those of ``self_attn``, ``linear1``, ``linear2``, ``norm1`` and ``norm2``, with all
            of their biases or none.
        num_heads : int
        norm_first : bool
            Whether each norm comes before its sublayer, or after the residual sum as in BERT.
        activation : {"relu", "gelu"}
            GELU is the exact form. A state dict records neither this nor `norm_first`.
        eps : float
            Added to the variance in each layer norm.
        prefix : str
            Read only the names that start with this, such as ``"encoder.layers.0."``.

        Raises
        ------
        ValueError
            If a weight is missing or misshapen, or would be ignored.
        """
        reader, layer = Weights(weights, prefix), cls.__new__(cls)
        layer._attention = Projections(*read_projections(reader, "self_attn.", num_heads, "E"))
        layer._block = Block(reader, 2, norm_first, activation, eps)
        reader.finish()
        return layer

    def __call__(
        self,
        x: ArrayLike,
        *,
        return_weights: bool = False,
        causal: bool = False,
        scale: float | None = None,
        mask: ArrayLike | Mask | None = None,
        key_mask: ArrayLike | None = None,
        bias: BiasInput | None = None,
        window: tuple[int | None, int | None] | None = None,
        q_offset: ArrayLike | None = None,
        kv_lengths: ArrayLike | None = None,
        softcap: float | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        precision: Precision = "highest",
        threads: int | None = None,
    ) -> Any:
        """Run the layer on whole sequences.

        Parameters
        ----------
        x : array_like, shape (..., L, E)
        return_weights : bool
            Also return each head's attention weights.
        mask : array_like or Mask, optional
        key_mask : array_like, optional
            Broadcast to (..., num_heads, L, L) and (..., L). True **keeps** a key: the opposite
            of PyTorch's ``src_mask`` and ``src_key_padding_mask``.
        causal, scale, bias, window, q_offset, kv_lengths, softcap, alibi_slopes, sinks
            As in `fastattn.attention`.
        precision, threads
            Likewise. They do not apply to the matrix products around the attention.

        Returns
        -------
        result : ndarray, shape (..., L, E)
        weights : ndarray, shape (..., num_heads, L, L)
            Only with ``return_weights=True``.
        """
        options = given_options(locals())
        return_weights = flag("return_weights", return_weights)
        block, attention = self._block, self._attention
        x = sequences("x", x, block.width, block.dtype)
        update, weights = attention.attend(
            *attention.project(block.enter(0, x)), options, return_weights
        )
        result = block.feed_forward(block.leave(0, x, update))
        return (result, weights) if return_weights else result

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, _attention=opened_projections(stored["_attention"]))
