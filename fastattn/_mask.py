"""Masks that are kept as structure, not as an L x S array."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from . import _mask_builders as builders
from ._mask_builders import Parts, Rule, Shape
from ._mask_lines import MOST, Bools, StoredMask, is_valid, kept_shares, to_dense
from ._types import Input

_FORMAT = 1  # of pickles


@final
class Mask(StoredMask):
    """An immutable stand-in for a bool array that broadcasts to ``(..., H, L, S)``.

    Build it once with one of the constructors, and pass it as `mask` to many calls. A call's time
    follows the tiles that hold a kept pair, and the mask's memory follows its runs of kept keys.
    ``&``, ``|`` and ``~`` work as on the array. Indices count from 0 and ignore `q_offset`.

    Examples
    --------
    >>> import fastattn
    >>> fastattn.Mask.documents([7, 7, 2]).to_dense().astype(int)
    array([[[1, 1, 0],
            [1, 1, 0],
            [0, 0, 1]]])
    """

    __module__ = "fastattn"
    __array_ufunc__ = None  # so that ``array & mask`` comes here

    def __init__(self, *args: NoReturn, **kwargs: NoReturn) -> None:
        raise TypeError(
            "build a Mask with from_runs, from_blocks, from_rule, from_dense, documents or "
            "neighborhood"
        )

    @staticmethod
    def from_runs(starts: Input, ends: Input, S: int) -> Mask:
        """Keep key `j` for query `i` if ``starts[..., i, r] <= j < ends[..., i, r]`` for some `r`.

        Parameters
        ----------
        starts, ends : array_like of int
            They broadcast to (..., L, R). Runs may be empty, unordered or overlapping, and are
            clipped to the keys.
        S : int
            The number of keys.

        Returns
        -------
        Mask, (..., L, S)
        """
        return Mask._from_parts(*builders.from_runs(starts, ends, S))

    @staticmethod
    def from_blocks(blocks: Input, block_size: int | Sequence[int], L: int, S: int) -> Mask:
        """Keep key `j` for query `i` if ``blocks[..., i // a, j // b]``.

        Parameters
        ----------
        blocks : array_like of bool, (..., ceil(L / a), ceil(S / b))
        block_size : int or (int, int)
            ``(a, b)``, or one number for both.
        L, S : int
            The numbers of queries and keys.

        Returns
        -------
        Mask, (..., L, S)
        """
        return Mask._from_parts(*builders.from_blocks(blocks, block_size, L, S))

    @staticmethod
    def from_rule(rule: Rule, L: int, S: int, *, batch: int = 1, heads: int = 1) -> Mask:
        """Keep key `j` for query `i` of head `h` in batch entry `b` if ``rule(b, h, i, j)``.

        Parameters
        ----------
        rule : callable
            It gets four int64 arrays that broadcast, and returns bools. It is asked about every
            pair, piece by piece, in bounded memory.
        L, S, batch, heads : int
            The numbers of queries, keys, batch entries and heads.

        Returns
        -------
        Mask, (batch, heads, L, S)
        """
        return Mask._from_parts(*builders.from_rule(rule, L, S, batch, heads))

    @staticmethod
    def from_dense(array: Input) -> Mask:
        """Keep the pairs at which a bool array is True.

        Parameters
        ----------
        array : array_like of bool, (..., L, S)

        Returns
        -------
        Mask, (..., L, S)
        """
        return Mask._from_parts(*builders.from_dense(array))

    @staticmethod
    def documents(ids: Input, key_ids: Input | None = None) -> Mask:
        """Keep key `j` for query `i` if ``ids[..., i] == key_ids[..., j]``.

        Parameters
        ----------
        ids : array_like of int, (..., L)
            Each query's document, in any order.
        key_ids : array_like of int, (..., S), optional
            Each key's document. The default is `ids`.

        Returns
        -------
        Mask, (..., 1, L, S)
        """
        return Mask._from_parts(*builders.documents(ids, key_ids))

    @staticmethod
    def neighborhood(
        shape: int | Sequence[int], size: int | Sequence[int], *, dilation: int | Sequence[int] = 1
    ) -> Mask:
        """Keep the `size` positions around each query, on every axis of a row-major grid.

        At a border the window moves inward, as NATTEN's does.

        Parameters
        ----------
        shape : sequence of int
            The grid, whose L positions are both the queries and the keys.
        size, dilation : int or sequence of int
            One number, or one for each axis. `size` is odd, and their product fits in the axis.

        Returns
        -------
        Mask, (L, L)
        """
        return Mask._from_parts(*builders.neighborhood(shape, size, dilation))

    @property
    def shape(self) -> Shape:
        """The shape of the array that this stands for."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """The bytes that this holds."""
        return int(self._rows.nbytes + self._words.nbytes)

    def to_dense(self) -> Bools:
        """Return the bool array that this stands for, which takes a byte for each pair."""
        rows, words, shape = self._numpy_parts()
        dense = to_dense(rows, words, shape[-1])
        return dense if dense.shape == shape else np.broadcast_to(dense, shape).copy()

    def __and__(self, other: Mask | Bools) -> Mask:
        return self._combine(operator.and_, other)

    def __or__(self, other: Mask | Bools) -> Mask:
        return self._combine(operator.or_, other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Mask:
        return Mask._from_parts(*builders.combine(operator.invert, self._numpy_parts()))

    def __bool__(self) -> NoReturn:
        raise TypeError("a Mask has no truth value: combine masks with &, | and ~")

    def __repr__(self) -> str:
        return f"<fastattn.Mask of shape {self._shape}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Mask._load, (_FORMAT, *self._numpy_parts())

    @staticmethod
    def _load(version: object, rows: Any, words: Any, shape: Any) -> Mask:
        """Check and copy what a pickle holds. Pickles name this method."""
        if version != _FORMAT:
            raise ValueError(f"this Mask was saved in format {version!r}: upgrade fastattn")
        if all(isinstance(x, np.ndarray) and x.dtype.str[1:] == "i4" for x in (rows, words)):
            rows, words = np.array(rows, np.int32, order="C"), np.array(words, np.int32)
            if (
                isinstance(shape, tuple)
                and all(type(size) is int and size >= 0 for size in shape)
                and (rows.ndim, rows.shape[-1:], words.ndim) == (len(shape), (3,), 1)
                and all(size in (1, n) for size, n in zip(rows.shape[:-1], shape, strict=False))
                and shape[-1] <= MOST
                and is_valid(rows.reshape(-1, 3), words, shape[-1])
            ):
                return Mask._from_parts(rows, words, shape)
        raise ValueError("the saved Mask is damaged")

    def _combine(self, how: Callable[[Any, Any], Any], other: object) -> Mask:
        if isinstance(other, np.ndarray):
            other = Mask.from_dense(np.atleast_1d(other))
        if not isinstance(other, Mask):
            return NotImplemented  # type: ignore[no-any-return]
        return Mask._from_parts(*builders.combine(how, self._numpy_parts(), other._numpy_parts()))

    @staticmethod
    def _from_parts(rows: Any, words: Any, shape: Sequence[int]) -> Mask:
        """Undo `_parts`, without checks. The arrays may now be tensors or DLPack capsules."""
        mask = object.__new__(Mask)
        mask._rows, mask._words, mask._shape = rows, words, tuple(shape)
        return mask

    def _numpy_parts(self) -> Parts:
        rows, words = (builders.as_array("mask", x) for x in (self._rows, self._words))
        return rows, words, self._shape

    def _shares(self, cells: int) -> NDArray[np.float64]:
        """Return ``(matrices, rows, columns)``: the share of kept pairs in each cell of a grid."""
        rows, words, shape = self._numpy_parts()
        queries, keys = (1, *shape)[-2:]
        rows = np.broadcast_to(rows, (*shape[:-2], *(1, *rows.shape)[-2:]))
        grid = min(queries, cells), min(keys, cells)
        return np.stack([kept_shares(rows[i], words, keys, grid) for i in np.ndindex(shape[:-2])])

    def _dense_rows(self, first: int, end: int) -> Bools:
        """Return ``to_dense()[..., first:end, :]``."""
        rows, words, shape = self._numpy_parts()
        rows = np.broadcast_to(rows, (*rows.shape[:-2], shape[-2], 3))[..., first:end, :]
        return Mask._from_parts(rows, words, (*shape[:-2], rows.shape[-2], shape[-1])).to_dense()


MaskInput: TypeAlias = Input | Mask
