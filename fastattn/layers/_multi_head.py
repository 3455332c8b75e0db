"""Multi-head attention with its four projections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from numpy.typing import ArrayLike

from .. import KVCache
from .._biases import BiasInput
from .._mask import Mask
from .._types import Precision
from ._inputs import batch_shape, flag, given_options, sequences
from ._projections import Projections, count_heads, projections_from_0_1, read_projections
from ._weights import Weights


class MultiHeadAttention:
    """Self- or cross-attention between learned projections of its inputs.

    Parameters
    ----------
    wq : array_like, shape (E, num_heads * D)
    wk : array_like, shape (C, kv_heads * D)
    wv : array_like, shape (C, kv_heads * Dv)
        The projections, applied as ``x @ w``. C is the width of the context, and equals E for
        self-attention. A `wk` narrower than `wq` gives grouped-query attention.
    wo : array_like, shape (num_heads * Dv, out), optional
        Mixes the heads. Without it, they are only concatenated.
    num_heads : int
        The number of query heads.
    bq, bk, bv, bo : array_like, optional
        The biases of the four projections.

    Examples
    --------
    >>> from fastattn.layers import MultiHeadAttention
    >>> x = [[1, 0, 1, 0], [0, 2, 0, 2], [1, 1, 1, 1]]
    >>> wq = [[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]]
    >>> wk = [[0, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]]
    >>> wv = [[0, 2, 0], [0, 3, 0], [1, 0, 3], [1, 1, 0]]
    >>> MultiHeadAttention(wq, wk, wv)(x, scale=1)[0].round(4)
    array([1.9366, 6.6831, 1.5951])
    """

    def __init__(
        self,
        wq: ArrayLike,
        wk: ArrayLike,
        wv: ArrayLike,
        wo: ArrayLike | None = None,
        *,
        num_heads: int = 1,
        bq: ArrayLike | None = None,
        bk: ArrayLike | None = None,
        bv: ArrayLike | None = None,
        bo: ArrayLike | None = None,
    ) -> None:
        if wo is None and bo is not None:
            raise ValueError("bo is the bias of wo, so it must be None when wo is None")
        weights = Weights.of_arguments(wq=wq, wk=wk, wv=wv, wo=wo, bq=bq, bk=bk, bv=bv, bo=bo)
        q = weights.matrix("wq", "bq", "E", "queries")
        k = weights.matrix("wk", "bk", "C", "keys")
        v = weights.matrix("wv", "bv", "C", "values")
        heads, kv_heads = count_heads(num_heads, q, k, "'wq'", "'wk'")
        if v.outputs % kv_heads:
            raise ValueError(
                f"'wv' has {v.outputs} outputs, but must have a multiple of {kv_heads}, "
                "the number of key heads"
            )
        joined = heads * (v.outputs // kv_heads)
        out = None if wo is None else weights.matrix("wo", "bo", joined, "out")
        self._projections = Projections(q, k, v, out, heads)

    @classmethod
    def from_state_dict(
        cls, weights: Mapping[str, Any], *, num_heads: int, prefix: str = ""
    ) -> Self:
        """Load the weights of a ``torch.nn.MultiheadAttention``.

        Parameters
        ----------
        weights : mapping of str to array_like
            ``in_proj_weight`` (or ``q_proj_weight``, ``k_proj_weight`` and ``v_proj_weight``) and
            ``out_proj.weight``, all (out, in); and both or neither of ``in_proj_bias`` and
            ``out_proj.bias``.
        num_heads : int
            The number of query heads.
        prefix : str
            Read only the names that start with this, such as ``"layers.0.self_attn."``.

        Raises
        ------
        ValueError
            If a weight is missing or misshapen, or would be ignored, as ``bias_k`` would.

        Examples
        --------
        >>> import numpy as np
        >>> from fastattn.layers import MultiHeadAttention
        >>> weights = {"in_proj_weight": np.ones((24, 8)), "out_proj.weight": np.eye(8)}
        >>> MultiHeadAttention.from_state_dict(weights, num_heads=2)(np.ones((5, 8))).shape
        (5, 8)
        """
        reader = Weights(weights, prefix)
        (wq, bq), (wk, bk), (wv, bv), (wo, bo), heads = read_projections(reader, "", num_heads, "C")
        reader.finish()
        return cls(wq, wk, wv, wo, num_heads=heads, bq=bq, bk=bk, bv=bv, bo=bo)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | None = None,
        *,
        cache: KVCache | None = None,
        return_weights: bool = False,
        causal: bool | None = None,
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
        """Let each token of `x` attend to `x`, to `context` or to a cache.

        Parameters
        ----------
        x : array_like, shape (..., L, E)
        context : array_like, shape (..., S, C), optional
            The source of the keys and values, for cross-attention.
        cache : KVCache, optional
            The keys and values of `x` are appended to it, and `x` attends to all that it holds.
            `x` is then (batch, L, E), or (L, E) for a batch of one. A call that fails appends
            nothing.
        return_weights : bool
            Also return each head's attention weights.
        causal : bool, optional
            True by default with a `cache`, and False without.
        mask : array_like or Mask, optional
        key_mask : array_like, optional
            Broadcast to (..., num_heads, L, S) and (..., S). True **keeps** a key: the opposite
            of PyTorch's ``attn_mask`` and ``key_padding_mask``.
        scale, bias, window, q_offset, kv_lengths, softcap, alibi_slopes, sinks, precision, threads
            As in `fastattn.attention`.

        Returns
        -------
        result : ndarray, shape (..., L, out)
        weights : ndarray, shape (..., num_heads, L, S)
            Only with ``return_weights=True``.

        Examples
        --------
        >>> import numpy as np
        >>> from fastattn.layers import MultiHeadAttention
        >>> layer = MultiHeadAttention(np.eye(4), np.eye(4), np.eye(4), num_heads=2)
        >>> _, weights = layer(np.ones((3, 4)), key_mask=[True, True, False], return_weights=True)
        >>> weights[0, 0]
        array([0.5, 0.5, 0. ])
        """
        options = given_options(locals())
        return_weights = flag("return_weights", return_weights)
        heads = self._projections
        x = sequences("x", x, heads.width, heads.dtype)
        if cache is not None and context is not None:
            raise ValueError("context must be None with a cache, which is for self-attention")
        if cache is not None:
            result, weights = heads.extend(x, cache, options, return_weights)
        elif context is None:
            result, weights = heads.attend(*heads.project(x), options, return_weights)
        else:
            context = sequences("context", context, heads.context_width, heads.dtype)
            batch_shape(x=x, context=context)
            q, (k, v) = heads.queries(x), heads.keys_and_values(context)
            result, weights = heads.attend(q, k, v, options, return_weights)
        return (result, weights) if return_weights else result

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored)
        if "_projections" not in stored:
            self._projections = projections_from_0_1(stored)
            for name in "_q", "_kv", "_qkv", "_out":
                delattr(self, name)


def opened_projections(stored: Projections | MultiHeadAttention) -> Projections:
    """Version 0.1 pickled a whole `MultiHeadAttention` inside each Transformer layer."""
    return stored._projections if isinstance(stored, MultiHeadAttention) else stored
