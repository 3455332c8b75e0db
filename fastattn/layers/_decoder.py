"""The Transformer's decoder layer, on whole sequences or step by step."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal, Never, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._biases import BiasInput
from .._cache import undone_on_error
from .._mask import Mask
from .._types import Precision
from ._block import Block
from ._inputs import Floats, batch_shape, flag, given_options, real_array, sequences
from ._multi_head import opened_projections
from ._projections import Projections, read_projections
from ._state import DecoderState, Memory, Owner, opened_by
from ._weights import Weights

# The pickles of version 0.1 look for this name here, and for DecoderState.
_Memory = Memory


class DecoderLayer:
    """Causal self-attention, attention to an encoder's output, then a feed-forward net.

    Build one with `from_state_dict`.

    Examples
    --------
    >>> import numpy as np
    >>> from fastattn.layers import DecoderLayer
    >>> random = np.random.default_rng(0).standard_normal
    >>> weights = {f"norm{i}.weight": np.ones(8) for i in (1, 2, 3)}
    >>> for name in "self_attn", "multihead_attn":
    ...     weights[f"{name}.in_proj_weight"] = random((24, 8))
    >>> for name in "self_attn.out_proj", "multihead_attn.out_proj", "linear1", "linear2":
    ...     weights[f"{name}.weight"] = random((8, 8))
    >>> layer = DecoderLayer.from_state_dict(
    ...     weights, num_heads=2, norm_first=True, activation="relu"
    ... )
    >>> x, memory = random((1, 3, 8)), random((1, 5, 8))
    >>> state = layer.start(memory)
    >>> steps = [layer.step(x[:, i : i + 1], state) for i in range(3)]
    >>> np.allclose(np.concatenate(steps, axis=1), layer(x, memory))
    True
    """

    _own: Projections
    _cross: Projections
    _block: Block
    _owner: Owner

    def __init__(self, *args: Never, **kwargs: Never) -> None:
        raise TypeError("build this layer from its weights, with DecoderLayer.from_state_dict")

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
        """Load the weights of a ``torch.nn.TransformerDecoderLayer``.

        Parameters
        ----------
        weights : mapping of str to array_like
            Those of ``self_attn``, ``multihead_attn``, ``linear1``, ``linear2`` and ``norm1`` to
            ``norm3``, with all of their biases or none.
        num_heads, norm_first, activation, eps, prefix
            As in `EncoderLayer.from_state_dict`.

        Raises
        ------
        ValueError
            If a weight is missing or misshapen, or would be ignored.
        """
        reader, layer = Weights(weights, prefix), cls.__new__(cls)
        layer._own = Projections(*read_projections(reader, "self_attn.", num_heads, "E"))
        layer._cross = Projections(*read_projections(reader, "multihead_attn.", num_heads, "C"))
        layer._block = Block(reader, 3, norm_first, activation, eps)
        layer._owner = layer._new_owner()
        reader.finish()
        return layer

    def __call__(
        self,
        x: ArrayLike,
        memory: ArrayLike,
        *,
        memory_key_mask: ArrayLike | None = None,
        return_weights: bool = False,
        causal: bool = True,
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
        memory : array_like, shape (..., S, E)
            The encoder's output.
        memory_key_mask : array_like, shape (..., S), optional
            True or 1 **keeps** a token of `memory`. In this and the other masks, PyTorch's
            layer means the opposite.
        return_weights : bool
            Also return each head's attention weights.
        causal : bool
            True by default, unlike in PyTorch.
        scale, mask, key_mask, bias, window, q_offset, kv_lengths, softcap, alibi_slopes, sinks
            For the self-attention, as in `fastattn.attention`.
        precision, threads
            For both attentions.

        Returns
        -------
        result : ndarray, shape (..., L, E)
        self_weights : ndarray, shape (..., num_heads, L, L)
        memory_weights : ndarray, shape (..., num_heads, L, S)
            The last two only with ``return_weights=True``.
        """
        options = given_options(locals()) | {"causal": causal}
        return_weights = flag("return_weights", return_weights)
        block = self._block
        x = sequences("x", x, block.width, block.dtype)
        memory = self._as_memory(memory)
        batch = batch_shape(x=x, memory=memory)
        keep = _memory_key_mask(memory_key_mask, (*batch, memory.shape[-2]))
        x = np.ascontiguousarray(np.broadcast_to(x, batch + x.shape[-2:]))
        update, self_weights = self._own.attend(
            *self._own.project(block.enter(0, x)), options, return_weights
        )
        projected = Memory(*self._cross.keys_and_values(memory), keep)
        result, memory_weights = self._finish(x, update, projected, options, return_weights)
        return (result, self_weights, memory_weights) if return_weights else result

    def start(self, memory: ArrayLike, memory_key_mask: ArrayLike | None = None) -> DecoderState:
        """Begin decoding: project the encoder's output once, and make an empty cache.

        Parameters
        ----------
        memory : array_like, shape (batch, S, E), or (S, E) for a batch of one
        memory_key_mask : array_like, shape (batch, S), optional
            True or 1 **keeps** a token of `memory`.

        Returns
        -------
        state
            For this layer's `step`. It has ``reorder(indices)`` and ``truncate(lengths)``, and
            can be copied and pickled.
        """
        memory = self._as_memory(memory)
        if memory.ndim > 3:
            raise ValueError(
                f"memory has shape {memory.shape}, but must have one batch axis at most"
            )
        memory = memory[None] if memory.ndim == 2 else memory
        keep = _memory_key_mask(memory_key_mask, memory.shape[:-1])
        projected = Memory(*self._cross.keys_and_values(memory), keep)
        return DecoderState(self._owner, projected, self._own.new_cache(len(memory)))

    def step(
        self,
        x: ArrayLike,
        state: DecoderState,
        *,
        causal: bool = True,
        scale: float | None = None,
        mask: ArrayLike | Mask | None = None,
        key_mask: ArrayLike | None = None,
        bias: BiasInput | None = None,
        window: tuple[int | None, int | None] | None = None,
        q_offset: ArrayLike | None = None,
        softcap: float | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        precision: Precision = "highest",
        threads: int | None = None,
    ) -> Floats:
        """Run the layer on the next tokens, and add them to `state`. A failed step adds nothing.

        Parameters
        ----------
        x : array_like, shape (batch, n, E), or (n, E) for a batch of one
        state
            What this layer's `start` returned.
        causal, scale, mask, key_mask, bias, window, q_offset, softcap, alibi_slopes, sinks
            As for a whole sequence. A key axis covers all the tokens so far, these included.
        precision, threads
            For both attentions.

        Returns
        -------
        ndarray
            With the shape of `x`.
        """
        options = given_options(locals()) | {"causal": causal}
        if not isinstance(state, DecoderState):
            raise TypeError(f"state must be the result of start, not {type(state).__name__}")
        cache = opened_by(self._owner, state)
        block = self._block
        x = sequences("x", x, block.width, block.dtype)
        with undone_on_error(cache):
            memory = state._memory  # here, where no other thread can reorder the state
            update, _ = self._own.extend(block.enter(0, x), cache, options, False)
            shape = (len(memory.k), *x.shape[-2:])
            result, _ = self._finish(
                x.reshape(shape), update.reshape(shape), memory, options, False
            )
            return result.reshape(x.shape)

    def __setstate__(self, stored: dict[str, Any]) -> None:
        own, cross = (opened_projections(stored[name]) for name in ("_own", "_cross"))
        vars(self).update(stored, _own=own, _cross=cross)
        if "_owner" not in stored:
            self._owner = self._new_owner()

    def _new_owner(self) -> Owner:
        return Owner(os.urandom(16), self._own.fingerprint() + self._cross.fingerprint())

    def _as_memory(self, memory: ArrayLike) -> Floats:
        return sequences("memory", memory, self._cross.context_width, self._block.dtype)

    def _finish(
        self, x: Floats, update: Floats, memory: Memory, options: dict[str, Any], weigh: bool
    ) -> tuple[Floats, Floats | None]:
        """Do all that follows the self-attention, whose result is `update`."""
        block, cross = self._block, self._cross
        x = block.leave(0, x, update)
        shared = {name: options.get(name) for name in ("precision", "threads")}
        q = cross.queries(block.enter(1, x))
        update, weights = cross.attend(
            q, memory.k, memory.v, shared | {"key_mask": memory.keep}, weigh
        )
        return block.feed_forward(block.leave(1, x, update)), weights


def _memory_key_mask(mask: ArrayLike | None, shape: tuple[int, ...]) -> NDArray[np.bool_] | None:
    """Return a copy of `mask` with the full `shape`, checked under its own name."""
    if mask is None:
        return None
    array = real_array("memory_key_mask", mask, or_bools=True)
    if array.dtype.kind not in "biu":
        raise TypeError(f"memory_key_mask must hold bools or 0/1 integers, not {array.dtype}")
    if ((array != 0) & (array != 1)).any():
        raise ValueError(
            f"memory_key_mask must hold only 0 and 1, not {array.min()} to {array.max()}"
        )
    try:
        return np.broadcast_to(array, shape).astype(bool)
    except ValueError:
        raise ValueError(
            f"memory_key_mask has shape {array.shape}, but must broadcast to {shape}"
        ) from None
