"""What a decoder layer remembers between steps."""

from __future__ import annotations

import copy
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import KVCache, _core
from .._cache import undone_on_error
from ._inputs import Floats


class Memory(NamedTuple):
    """The encoder's output as keys and values, (..., S, heads, features). It is never written."""

    k: Floats
    v: Floats
    keep: NDArray[np.bool_] | None


class Owner(NamedTuple):
    """Tells which layer may step a state, without holding its weights."""

    #: Shared by a layer and its copies. A stored state has none until it is stepped, since its
    #: layer may have been loaded again from the same weights.
    token: bytes | None
    fingerprint: tuple[int, ...]


class DecoderState:
    """What one `DecoderLayer` remembers between steps. Each copy goes on by itself."""

    def __init__(self, owner: Owner, memory: Memory, cache: KVCache) -> None:
        self._owner, self._memory, self._cache = owner, _by_head(memory), cache
        self._sources = np.arange(len(memory.k))  # Which of the first memories each sequence has.

    def reorder(self, indices: ArrayLike) -> None:
        """Gather sequences, with their memories, as beam search needs.

        Parameters
        ----------
        indices : array_like of int
            They may repeat, and their count is the new batch size.
        """
        with undone_on_error(self._cache):
            self._cache.reorder(indices)
            order = _core.integers("indices", indices)
            memory, sources = self._memory, self._sources[order]
            # Beams mostly change places with beams of the same input, and then no memory moves.
            if not np.array_equal(sources, self._sources):
                k, v = (x.swapaxes(1, 2)[order].swapaxes(1, 2) for x in (memory.k, memory.v))
                memory = Memory(k, v, None if memory.keep is None else memory.keep[order])
            vars(self).update(_memory=memory, _sources=sources)

    def truncate(self, lengths: ArrayLike) -> None:
        """Forget the latest tokens, such as a rejected draft.

        Parameters
        ----------
        lengths : int, or one for each sequence
            How many tokens to keep.
        """
        self._cache.truncate(lengths)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _cache=copy.copy(self._cache))
        return twin

    def __setstate__(self, stored: dict[str, Any]) -> None:
        vars(self).update(stored, _memory=_by_head(stored["_memory"]))
        if "_layer" in stored:  # Version 0.1 pickled the layer with its state.
            self._owner = vars(vars(self).pop("_layer"))["_owner"]
        self._owner = self._owner._replace(token=None)


def opened_by(owner: Owner, state: DecoderState) -> KVCache:
    """Return the cache of a state, to the layer that started it."""
    if state._owner not in (owner, Owner(None, owner.fingerprint)):
        raise ValueError("state was started by another layer; each layer needs its own")
    state._owner = owner
    return state._cache


def _by_head(memory: Memory) -> Memory:
    """Every step reads all the keys and values, so give each head's rows one run of memory."""
    k, v = (x.swapaxes(1, 2).copy().swapaxes(1, 2) for x in (memory.k, memory.v))
    return Memory(k, v, memory.keep)
