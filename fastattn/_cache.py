"""The keys and values of a batch of growing sequences."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _arrays, _cache_pickle, _core
from ._biases import BiasInput
from ._mask import MaskInput
from ._types import Input, Precision, Result, Window

if TYPE_CHECKING:
    import torch

CacheLayout = Literal["HLD", "LHD", "packed"]
_Integers = NDArray[np.int64]


class KVCache:
    """Keys and values for generation, in pages that sequences share until one of them writes.

    Memory follows the tokens held. Nothing is copied to grow, and no full page to fork.

    Parameters
    ----------
    batch, kv_heads, head_dim : int
    value_dim : int, optional
        The default is `head_dim`.
    dtype : {"float32", "float16", "bfloat16", "float64", "int8", "int4"}
        The storage type, by name or as NumPy's or PyTorch's. Narrow types make long caches smaller
        and faster to read. "int8" changes a result by about 1%, and "int4" by over 10%. In those
        two the tokens of a page share scales, so a hidden one can change its neighbours' rounding.
    capacity : int, optional
        The length that sequences are expected to reach. It is a hint, and never needed.
    sliding_window : int, optional
        A query sees at most ``sliding_window - 1`` keys before it, and older pages are freed.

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

    # A change replaces the cell's contents as its last step, so an error leaves no half of one.
    _cell: _core.Cell

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        dtype: DTypeLike | torch.dtype = "float32",
        capacity: int | None = None,
        sliding_window: int | None = None,
    ) -> None:
        if capacity is not None:
            _size("capacity", capacity, 0)
        self._cell = _core.Cell(_empty(batch, kv_heads, head_dim, value_dim, dtype, sliding_window))

    @property
    def lengths(self) -> _Integers:
        """The number of tokens in each sequence, freed ones included, as a fresh array."""
        return self._cell.contents.lengths

    @property
    def nbytes(self) -> int:
        """The bytes of the pages in use, each counted once."""
        return self._cell.contents.nbytes

    @property
    def dtype(self) -> str:
        """The name of the storage type."""
        return self._cell.contents.format[3]

    @property
    def sliding_window(self) -> int | None:
        """The most keys that a query sees, up to and including its own."""
        return self._cell.contents.format[4] or None

    def append(
        self, k: Input, v: Input, lengths: Input | None = None, *, layout: CacheLayout = "HLD"
    ) -> None:
        """Copy n tokens to the end of each sequence. If that fails, the cache is as it was.

        Parameters
        ----------
        k, v : array_like, (batch, kv_heads, n, head_dim) and (batch, kv_heads, n, value_dim)
            A finite value that is too large for the cache's type is a ValueError. So is one that
            is not finite, in an integer cache.
        lengths : int or array_like of int, optional
            Only the first ``lengths[b]`` tokens are real in sequence b. 0 is allowed.
        layout : {"HLD", "LHD", "packed"}
            With "LHD", the tokens come before the heads. With "packed", the arrays are
            (lengths.sum(), kv_heads, features), sequence after sequence.
        """
        self._cell.append(k, v, lengths, layout)

    def attend(
        self,
        q: Input,
        *,
        causal: bool = True,
        scale: float | None = None,
        mask: MaskInput | None = None,
        key_mask: Input | None = None,
        bias: BiasInput | None = None,
        window: Window | None = None,
        q_offset: Input | None = None,
        softcap: float | None = None,
        alibi_slopes: Input | None = None,
        sinks: Input | None = None,
        dropout: float = 0.0,
        seed: int | None = None,
        layout: CacheLayout = "HLD",
        precision: Precision = "highest",
        return_lse: bool = False,
        out: Input | None = None,
        threads: int | None = None,
    ) -> Any:
        """Attend to the cache, causally by default.

        Without `q_offset`, query ``i`` is token ``i`` of the last `append`, and its padding rows
        give 0. With another number of queries, or straight after `truncate`, a call that uses
        positions needs `q_offset`. A call that gives it has no padding rows.

        Parameters
        ----------
        q : array_like, (batch, H, L, head_dim)
        causal, scale, mask, key_mask, bias, window, q_offset, softcap, alibi_slopes, sinks
            As in `fastattn.attention`. The key axis of a mask or bias is ``lengths.max()``.
        dropout, seed, precision, return_lse, out, threads
            As in `fastattn.attention`.
        layout : {"HLD", "LHD", "packed"}
            With "packed", `q` is (tokens, H, head_dim): the real tokens of the last `append`,
            sequence after sequence. `mask` and `bias` are then refused.
        """
        options = (causal, scale, mask, key_mask, bias, window, q_offset, softcap, alibi_slopes,
                   sinks, dropout, seed, layout, precision, return_lse, out, threads)  # fmt: skip
        return self._cell.attend(q, options, _ORDER)

    def truncate(self, lengths: Input) -> None:
        """Drop tokens from the end of each sequence, such as rejected drafts, and free their pages.

        Parameters
        ----------
        lengths : int or array_like of int
            The new lengths, one or one for each sequence. None may be above the current one. With
            `sliding_window`, none may be so low that the next token would see a freed one; undoing
            the last `append` and cutting to 0 always work.
        """
        self._cell.truncate(lengths)

    def reorder(self, indices: Input) -> None:
        """Gather sequences, as beam search does. No token is copied.

        Parameters
        ----------
        indices : sequence of int
            They may repeat, and their count is the new batch size.
        """
        self._cell.reorder(indices)

    def read(self) -> tuple[Result, Result]:
        """Return copies of the keys and the values, as (batch, kv_heads, lengths.max(), features).

        Padding and freed tokens are zeros. An integer cache gives float32.
        """
        return self._cell.contents.read()

    def __copy__(self) -> Self:
        """Return an independent cache, which shares each page until one of the two writes to it."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone._cell = self._cell.copy()
        return clone

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        clone = memo[id(self)] = self.__copy__()
        others = {name: x for name, x in vars(self).items() if name != "_cell"}
        vars(clone).update(copy.deepcopy(others, memo))
        return clone

    def __getstate__(self) -> dict[str, Any]:
        state = vars(self) | {"_contents": _cache_pickle.save(self._cell.contents)}
        del state["_cell"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        contents = _cache_pickle.load(state.get("_contents"), _empty)
        vars(self).update(state, _cell=_core.Cell(contents))
        del vars(self)["_contents"]

    def __repr__(self) -> str:
        return f"<KVCache of {self.dtype}, lengths {self.lengths}>"


_ORDER = _core.option_order(KVCache.attend.__kwdefaults__ or ())


def cache_attend(cache: KVCache, q: object, options: dict[str, Any]) -> None:
    """Fill ``options["out"]``, of any float type. No option has a default, not even "causal"."""
    cache._cell.attend_into(q, options)


def cache_weights(cache: KVCache, q: Input, **options: Any) -> Result:
    """Return the weights of the same call to `attend`."""
    return cache._cell.weights(q, {"causal": True, **options})


@contextlib.contextmanager
def undone_on_error(cache: KVCache) -> Iterator[None]:
    """Keep other threads' changes out of a block, and put the cache back if the block fails.

    `truncate` would leave pages rounded or freed.
    """
    with cache._cell:
        contents = cache._cell.contents
        try:
            yield
        except BaseException:
            cache._cell.contents = contents
            raise


class _Contents(NamedTuple):
    """What a pickle of format 1 holds, under this name."""

    keys: NDArray[Any]  # (batch, heads, capacity, features)
    values: NDArray[Any]
    lengths: _Integers
    longest: int
    # The last append: its token count, or None after `truncate`; where it began in each sequence;
    # and how many of its tokens were real, or None for all.
    appended: int | None
    starts: _Integers
    counts: _Integers | None


def _empty(
    batch: object,
    kv_heads: object,
    head_dim: object,
    value_dim: object,
    dtype: object,
    sliding_window: object,
) -> _core.Contents:
    return _core.empty_contents(
        _size("batch", batch, 0),
        _size("kv_heads", kv_heads, 0),
        _size("head_dim", head_dim, 1, _core.MOST_FEATURES),
        _size("value_dim", head_dim if value_dim is None else value_dim, 1, _core.MOST_FEATURES),
        type_name(dtype),
        0 if sliding_window is None else _size("sliding_window", sliding_window, 1),
    )


def _size(name: str, x: object, least: int, most: int = 2**62) -> int:
    size = _arrays.as_integer(name, x)
    if not least <= size <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {size}")
    return size


def type_name(dtype: Any) -> str:
    """Return the name of a storage type that is given in any way."""
    name = None
    if isinstance(dtype, str) and dtype in _core.CACHE_TYPES:
        name = str(dtype)
    elif isinstance(dtype, _arrays.loaded_class("torch", "dtype")):
        name = str(dtype).removeprefix("torch.")
    elif dtype is not None:
        with contextlib.suppress(TypeError, ValueError):
            name = np.dtype(dtype).name if np.dtype(dtype).isnative else None
    if name not in _core.CACHE_TYPES:
        raise TypeError(f"dtype must be one of {', '.join(_core.CACHE_TYPES)}, not {dtype!r}")
    return name
