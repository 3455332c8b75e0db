"""The keys and values of a batch of growing sequences."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _arrays, _core
from ._types import Input, Layout, Result, Window

_Integers = NDArray[np.int64]


class _Contents(NamedTuple):
    """Replaced whole, as the last step of a change, so an error or Ctrl-C leaves no half of one."""

    keys: NDArray[Any]  # (batch, heads, capacity, features)
    values: NDArray[Any]
    lengths: _Integers
    longest: int
    # The last append: its token count, or None after `truncate`; where it began in each sequence;
    # and how many of its tokens were real, or None for all.
    appended: int | None
    starts: _Integers
    counts: _Integers | None


class KVCache:
    """Keys and values for generation, appended in amortised constant time per token.

    Parameters
    ----------
    batch, kv_heads, head_dim : int
    value_dim : int, optional
        The default is `head_dim`.
    dtype : {"float32", "float16", "bfloat16", "float64"}
        The storage type. Half types make long caches faster to read.
    capacity : int, optional
        Tokens to reserve for each sequence. It is no limit.

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> cache = fastattn.KVCache(batch=1, kv_heads=2, head_dim=8)
    >>> prompt, token = np.ones((1, 2, 5, 8), np.float32), np.ones((1, 2, 1, 8), np.float32)
    >>> cache.append(prompt, prompt)
    >>> cache.append(token, token)
    >>> cache.attend(token).shape, cache.lengths
    ((1, 2, 1, 8), array([6]))
    """

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: DTypeLike = "float32",
        capacity: int | None = None,
    ) -> None:
        rows = (
            _size("batch", batch, 0),
            _size("kv_heads", kv_heads, 0),
            _size("capacity", 0 if capacity is None else capacity, 0),
        )
        features = _size("head_dim", head_dim, 1, _core.MOST_FEATURES)
        value_features = (
            features if value_dim is None else _size("value_dim", value_dim, 1, _core.MOST_FEATURES)
        )
        storage = _storage_type(dtype)
        keys, values = (_core.empty((*rows, n), storage) for n in (features, value_features))
        lengths = np.zeros(rows[0], np.int64)
        self._contents = _Contents(keys, values, lengths, 0, None, lengths, None)

    @property
    def lengths(self) -> _Integers:
        """The number of tokens in each sequence, as a fresh array."""
        return self._contents.lengths.copy()

    def append(
        self, k: Input, v: Input, lengths: Input | None = None, *, layout: Layout = "HLD"
    ) -> None:
        """Copy n tokens to the end of each sequence. If that fails, the cache is as it was.

        Parameters
        ----------
        k, v : array_like, (batch, kv_heads, n, head_dim) and (batch, kv_heads, n, value_dim)
            A finite value that is too large for the cache's type is a ValueError.
        lengths : int or array_like of int, optional
            Only the first ``lengths[b]`` tokens are real in sequence b. 0 is allowed.
        layout : {"HLD", "LHD"}
            With "LHD", the tokens come before the heads.
        """
        old = self._contents
        transposed = _core.is_tokens_first(layout)
        new_keys, new_values = _core.operand("k", k), _core.operand("v", v)
        n = _count_tokens("k", new_keys.shape, old.keys.shape, transposed, None)
        _count_tokens("v", new_values.shape, old.values.shape, transposed, n)
        if lengths is None:
            counts, ends, longest = None, old.lengths + n, old.longest + n
        else:
            counts = self._per_sequence(lengths)
            _arrays.check_range("lengths", counts, n)
            ends = old.lengths + counts
            longest = int(ends.max(initial=0))
        keys, values = old.keys, old.values
        if longest > keys.shape[2]:
            capacity = max(longest, 2 * keys.shape[2], 16)
            keys, values = _gather(old, np.arange(len(ends)), capacity)
        _core.store_tokens("k", keys, new_keys, old.lengths, counts, transposed)
        _core.store_tokens("v", values, new_values, old.lengths, counts, transposed)
        self._contents = _Contents(keys, values, ends, longest, n, old.lengths, counts)

    def attend(
        self,
        q: Input,
        *,
        causal: bool = True,
        scale: float | None = None,
        mask: Input | None = None,
        key_mask: Input | None = None,
        bias: Input | None = None,
        window: Window | None = None,
        q_offset: Input | None = None,
        softcap: float | None = None,
        alibi_slopes: Input | None = None,
        sinks: Input | None = None,
        dropout: float = 0.0,
        seed: int | None = None,
        layout: Layout = "HLD",
        return_lse: bool = False,
        out: Input | None = None,
        threads: int | None = None,
    ) -> Any:
        """Attend to the cache, causally by default.

        Query ``i`` is token ``i`` of the last `append`, and its padding rows give 0. With another
        number of queries, or straight after `truncate`, a call that uses positions needs
        `q_offset`.

        Parameters
        ----------
        q : array_like, (batch, H, L, head_dim)
        causal, scale, mask, key_mask, bias, window, q_offset, softcap, alibi_slopes, sinks
            As in `fastattn.attention`. The key axis of a mask or bias is ``lengths.max()``.
        dropout, seed, layout, return_lse, out, threads
            As in `fastattn.attention`.
        """
        held, queries = self._contents, _core.operand("q", q)
        q_offset, counts = _align(held, queries.shape, layout, q_offset)
        options = (causal, scale, mask, key_mask, bias, window, q_offset, held.lengths, softcap,
                   alibi_slopes, sinks, dropout, seed, layout, return_lse, out, threads,
                   held.longest, counts)  # fmt: skip
        return _core.attention_in_order(queries, held.keys, held.values, options, _ORDER)

    def truncate(self, lengths: Input) -> None:
        """Drop tokens from the end of each sequence, such as rejected drafts.

        Parameters
        ----------
        lengths : int or array_like of int
            The new lengths, one or one for each sequence. None may be above the current one.
        """
        old, ends = self._contents, self._per_sequence(lengths)
        if ((ends < 0) | (ends > old.lengths)).any():
            raise ValueError(f"lengths is {ends}, but must be from 0 to the current {old.lengths}")
        longest = int(ends.max(initial=0))
        self._contents = _Contents(old.keys, old.values, ends, longest, None, ends, None)

    def reorder(self, indices: Input) -> None:
        """Gather sequences, as beam search does.

        Parameters
        ----------
        indices : sequence of int
            They may repeat, and their count is the new batch size.
        """
        old = self._contents
        picked = _arrays.indices("indices", _core.integers("indices", indices), len(old.lengths))
        keys, values = _gather(old, picked, old.keys.shape[2])
        ends, starts = old.lengths[picked], old.starts[picked]
        counts = None if old.counts is None else old.counts[picked]
        longest = int(ends.max(initial=0))
        self._contents = _Contents(keys, values, ends, longest, old.appended, starts, counts)

    def __copy__(self) -> KVCache:
        """Return a cache with its own storage, since both would append to shared storage."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        copy.reorder(np.arange(len(self._contents.lengths)))
        return copy

    def __repr__(self) -> str:
        held = self._contents
        return f"<KVCache of {held.keys.dtype}, lengths {held.lengths}>"

    def _weights(self, q: Input, **options: Any) -> Result:
        """Return the weights of the same call to `attend`."""
        held, queries = self._contents, _core.operand("q", q)
        offset, counts = _align(held, queries.shape, options.get("layout"), options.get("q_offset"))
        ours = {"q_offset": offset, "kv_lengths": held.lengths, "q_lengths": counts}
        return _core.weights(
            queries, held.keys, {"causal": True, **options, **ours, "cached": held.longest}
        )

    def _per_sequence(self, lengths: Input) -> _Integers:
        given, batch = _core.integers("lengths", lengths), len(self._contents.lengths)
        if given.shape not in ((), (1,), (batch,)):
            raise ValueError(f"lengths has shape {given.shape}, but must be one number or {batch}")
        return np.broadcast_to(given, batch).copy()


def _align(
    held: _Contents, shape: tuple[int, ...], layout: object, q_offset: Input | None
) -> tuple[Input | None, _Integers | None]:
    """Return the position of the first query, and how many queries are real, where known."""
    axis = -3 if len(shape) > 2 and isinstance(layout, str) and layout == "LHD" else -2
    if len(shape) < 2 or shape[axis] != held.appended:
        return q_offset, None
    return held.starts if q_offset is None else q_offset, held.counts


def _size(name: str, x: object, least: int, most: int = 2**62) -> int:
    size = _arrays.as_integer(name, x)
    if not least <= size <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {size}")
    return size


def _storage_type(dtype: Any) -> np.dtype[Any]:
    if isinstance(dtype, str) and dtype == "bfloat16":
        return _arrays.bfloat16()
    message = f"dtype must be float32, float16, bfloat16 or float64, not {dtype!r}"
    try:
        storage: np.dtype[Any] = np.dtype(dtype)
    except (TypeError, ValueError):
        raise TypeError(message) from None
    known = storage.name in ("float32", "float16", "bfloat16", "float64")
    if dtype is None or not known or not storage.isnative:
        raise TypeError(message)
    return storage


def _count_tokens(
    name: str, shape: tuple[int, ...], stored: tuple[int, ...], transposed: bool, n: int | None
) -> int:
    """Check the shape of new keys or values. A batch of one may leave out its batch axis."""
    batch, heads, _, features = stored
    tokens = n if n is not None else shape[-3 if transposed else -2] if len(shape) > 2 else "n"
    wanted = (batch, tokens, heads, features) if transposed else (batch, heads, tokens, features)
    if shape != wanted and (1, *shape) != wanted:
        raise ValueError(f"{name} has shape {shape}, but must be ({', '.join(map(str, wanted))})")
    return int(tokens)


def _gather(old: _Contents, picked: NDArray[Any], capacity: int) -> list[NDArray[Any]]:
    """Copy the real tokens of some sequences to new keys and values."""
    copies = []
    for stored in (old.keys, old.values):
        copy = _core.empty((len(picked), stored.shape[1], capacity, stored.shape[3]), stored.dtype)
        for to, source in enumerate(picked):
            copy[to, :, : old.lengths[source]] = stored[source, :, : old.lengths[source]]
        copies.append(copy)
    return copies


_ORDER = _core.option_order(
    "causal scale mask key_mask bias window q_offset kv_lengths softcap alibi_slopes sinks "  # noqa: SIM905
    "dropout seed layout return_lse out threads cached q_lengths".split()
)
