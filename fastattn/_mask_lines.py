"""How a `Mask` is stored. csrc/mask/structure.h reads the same format, and has its diagram.

A line is one query's keys. Its entry is three int32s, ``(offset, count, shift)``, which point into
an array of int32 words. With ``count >= 0``, that many pairs ``(start, end)`` lie there, in order
and apart. Otherwise ``-count`` words of bits do, lowest first. Both count keys from ``shift``,
so lines that differ only by a shift can share their words.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Bools = NDArray[np.bool_]
Integers = NDArray[np.int64]
Words = NDArray[np.int32]

MOST = 2**31 - 1  # keys, and words
WORD_BITS = 32
# The sizes of one piece of work, which bound the temporary arrays to a few megabytes.
PIECE_PAIRS = 1 << 19
PIECE_RUNS = 1 << 14


class StoredMask:
    """What the extension knows of a `Mask`. It clamps what it reads, whatever the arrays hold."""

    _rows: Any  # the entries
    _words: Any
    _shape: tuple[int, ...]

    def _parts(self) -> tuple[Any, Any, tuple[int, ...]]:
        """Take this apart, for a framework that can only carry arrays and integers."""
        return self._rows, self._words, self._shape


class Runs(NamedTuple):
    """The kept keys of some lines, laid end to end with one unused place after each line.

    Key `j` of line `i` is at ``i * (keys + 1) + j``. Runs are in order, apart and not empty.
    """

    starts: Integers
    ends: Integers
    lines: int
    keys: int

    @classmethod
    def merged(cls, starts: Integers, ends: Integers, lines: int, keys: int) -> Runs:
        """Take the union of runs that may be empty, unordered or overlapping."""
        filled = starts < ends
        starts, ends = np.sort(starts[filled], kind="stable"), np.sort(ends[filled], kind="stable")
        gaps = np.ones(len(starts) + 1, bool)
        gaps[1:-1] = starts[1:] > ends[:-1]
        return cls(starts[gaps[:-1]], ends[gaps[1:]], lines, keys)

    @classmethod
    def of_dense(cls, dense: Bools) -> Runs:
        edges = np.flatnonzero(_changes(dense))
        return cls(edges[::2], edges[1::2], *dense.shape)

    def __or__(self, other: Runs) -> Runs:
        return Runs.merged(
            _join(self.starts, other.starts), _join(self.ends, other.ends), self.lines, self.keys
        )

    def __and__(self, other: Runs) -> Runs:
        # Two runs overlap exactly where one starts before the previous end.
        starts, ends = _join(self.starts, other.starts)[1:], _join(self.ends, other.ends)[:-1]
        return Runs(starts[starts < ends], ends[starts < ends], self.lines, self.keys)

    def __invert__(self) -> Runs:
        origins = np.arange(self.lines, dtype=np.int64) * (self.keys + 1)
        starts, ends = _join(origins, self.ends), _join(origins + self.keys, self.starts)
        return Runs(starts[starts < ends], ends[starts < ends], self.lines, self.keys)


def _join(a: Integers, b: Integers) -> Integers:
    return np.sort(np.concatenate([a, b]), kind="stable")  # linear, for two sorted halves


def _changes(dense: Bools) -> Bools:
    """Mark, in the places of `Runs`, each key that differs from the one before."""
    lines, keys = dense.shape
    padded = np.zeros(lines * (keys + 1) + 1, bool)
    padded[1:].reshape(lines, keys + 1)[:, :keys] = dense
    changes: Bools = padded[1:] != padded[:-1]
    return changes


def _paint(starts: Integers, ends: Integers, size: int) -> Bools:
    """Return `size` bools, true in these ordered runs."""
    edges = np.empty(2 * len(starts) + 2, np.int64)
    edges[0], edges[1:-1:2], edges[2:-1:2], edges[-1] = 0, starts, ends, size
    return np.repeat(np.arange(len(edges) - 1) % 2 == 1, np.diff(edges))


def _pack(bits: Bools) -> Words:
    return np.packbits(bits, bitorder="little").view("<i4").astype(np.int32, copy=False)


def _unpack(words: Words) -> Bools:
    as_bytes = words.astype("<i4", copy=False).view(np.uint8)
    return np.unpackbits(as_bytes, bitorder="little").view(bool)


def _before(sizes: Integers) -> Integers:
    return np.cumsum(sizes) - sizes


def ranges(firsts: Integers, sizes: Integers) -> Integers:
    """Concatenate ``arange(first, first + size)`` for each pair."""
    return np.repeat(firsts - _before(sizes), sizes) + np.arange(sizes.sum())


def word_counts(entries: NDArray[Any]) -> Integers:
    counts = entries[..., 1].astype(np.int64)
    return np.where(counts < 0, -counts, 2 * counts)


def run_costs(entries: NDArray[Any]) -> Integers:
    """Estimate the work of decoding each line. A word of bits can hold 16 runs."""
    costs: Integers = word_counts(entries) * np.where(entries[..., 1] < 0, 8, 1) + 1
    return costs


def pieces(costs: Integers, budget: int) -> Iterator[slice]:
    """Cut items into consecutive pieces that cost at most `budget`, or hold a single item."""
    totals = np.cumsum(costs)
    first = 0
    while first < len(costs):
        limit = totals[first] - costs[first] + budget
        end = max(int(np.searchsorted(totals, limit, "right")), first + 1)
        yield slice(first, end)
        first = end


def distinct(items: NDArray[Any]) -> tuple[Integers, Integers]:
    """Return where each distinct row of a matrix first is, and each row's number among those."""
    order = np.lexsort(items.T[::-1])
    ordered = items[order]
    is_new = np.ones(len(items), bool)
    is_new[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    numbers = np.empty(len(items), np.int64)
    numbers[order] = np.cumsum(is_new) - 1
    return order[is_new], numbers


class Writer:
    """Collects words. Each method stores some lines and returns their entries."""

    def __init__(self) -> None:
        self._bytes = bytearray()  # grows in place, where a list of arrays would be held twice

    def words(self) -> Words:
        return np.frombuffer(self._bytes, np.int32) if self._bytes else np.zeros(0, np.int32)

    def add_dense(self, dense: Bools) -> Words:
        lines, keys = dense.shape
        changes = _changes(dense)
        width = -(-keys // WORD_BITS)
        if np.count_nonzero(changes) <= lines * max(width, 2):
            edges = np.flatnonzero(changes)
            return self.add_runs(Runs(edges[::2], edges[1::2], lines, keys))
        bits = np.zeros((lines, width * WORD_BITS), bool)
        bits[:, :keys] = dense
        return self._add(_pack(bits), np.full(lines, -width, np.int64), np.zeros(lines, np.int64))

    def add_runs(self, runs: Runs) -> Words:
        """Store each line as runs or as bits, whichever is smaller."""
        origins = np.arange(runs.lines + 1, dtype=np.int64) * (runs.keys + 1)
        bounds = np.searchsorted(runs.starts, origins)
        counts = np.diff(bounds)
        filled = counts > 0
        firsts, spans = origins[:-1].copy(), np.zeros(runs.lines, np.int64)
        firsts[filled] = runs.starts[bounds[:-1][filled]]
        spans[filled] = runs.ends[bounds[1:][filled] - 1] - firsts[filled]
        widths = -(-spans // WORD_BITS)
        as_bits = (counts > 1) & (widths < 2 * counts)

        edges = np.stack([runs.starts, runs.ends], axis=1) - np.repeat(firsts, counts)[:, None]
        is_bits = np.repeat(as_bits, np.where(as_bits, widths, 2 * counts))
        words = np.empty(len(is_bits), np.int32)
        in_bits = np.repeat(as_bits, counts)
        words[~is_bits] = edges[~in_bits].ravel()
        if as_bits.any():
            sizes = widths[as_bits] * WORD_BITS
            edges = edges[in_bits] + np.repeat(_before(sizes), counts[as_bits])[:, None]
            words[is_bits] = _pack(_paint(edges[:, 0], edges[:, 1], int(sizes.sum())))
        return self._add(words, np.where(as_bits, -widths, counts), firsts - origins[:-1])

    def _add(self, words: Words, counts: Integers, shifts: Integers) -> Words:
        """Store the lines' words, except where they repeat those of the line before."""
        entries = np.stack([counts, counts, shifts], axis=1)
        sizes = word_counts(entries)
        differs = words != words[np.arange(len(words)) - np.repeat(sizes, sizes)]
        is_new = np.ones(len(counts), bool)
        is_new[sizes > 0] = np.logical_or.reduceat(differs, _before(sizes)[sizes > 0])
        is_new[1:] |= counts[1:] != counts[:-1]
        is_new[:1] = True
        held = len(self._bytes) // words.itemsize
        entries[:, 0] = held + np.cumsum(sizes * is_new) - sizes
        words = words[np.repeat(is_new, sizes)]
        if held + len(words) > MOST:
            raise ValueError("the mask is too irregular for its size: it would take over 8 GB")
        self._bytes += words.data
        return entries.astype(np.int32)


def read_runs(entries: Words, words: Words, keys: int) -> Runs:
    """Decode the lines of a matrix of entries."""
    offsets, counts, shifts = entries.astype(np.int64).T
    origins = np.arange(len(entries), dtype=np.int64) * (keys + 1)
    sizes = 2 * np.maximum(counts, 0)
    edges = words[ranges(offsets, sizes)] + np.repeat(origins + shifts, sizes)
    runs = Runs(edges[::2], edges[1::2], len(entries), keys)
    as_bits = np.flatnonzero(counts < 0)
    if not len(as_bits):
        return runs
    # A word of zeros after each line keeps its last run from joining the next line's first.
    widths = -counts[as_bits]
    places = _before(widths + 1)
    spaced = np.zeros(int((widths + 1).sum()), np.int32)
    spaced[ranges(places, widths)] = words[ranges(offsets[as_bits], widths)]
    edges = np.flatnonzero(_changes(_unpack(spaced)[None]))
    owners = np.searchsorted(places * WORD_BITS, edges, "right") - 1
    edges += (shifts[as_bits] - places * WORD_BITS)[owners]
    edges = np.minimum(edges, keys) + origins[as_bits][owners]
    return runs | Runs(edges[::2], edges[1::2], len(entries), keys)


def read_dense(entries: Words, words: Words, keys: int) -> Bools:
    """Decode the lines of a matrix of entries, as a bool for each key."""
    offsets, counts, shifts = entries.T
    width = -(-keys // WORD_BITS)
    if width and (counts == -width).all() and not shifts.any():
        bits = _unpack(words[offsets[:, None] + np.arange(width)].ravel())
        return bits.reshape(len(entries), width * WORD_BITS)[:, :keys]
    runs = read_runs(entries, words, keys)
    return _paint(runs.starts, runs.ends, runs.lines * (keys + 1)).reshape(-1, keys + 1)[:, :keys]


def to_dense(rows: Words, words: Words, keys: int) -> Bools:
    """Decode entries of any shape, in pieces that bound the temporary arrays."""
    entries = rows.reshape(-1, 3)
    dense = np.empty((len(entries), keys), bool)
    step = max(PIECE_PAIRS // (keys + WORD_BITS), 1)
    for first in range(0, len(entries), step):
        dense[first : first + step] = read_dense(entries[first : first + step], words, keys)
    return dense.reshape(*rows.shape[:-1], keys)


def read_columns(entries: Words, words: Words, keys: int) -> tuple[Integers, Bools]:
    """Return the keys that any of these lines keeps, and for each line a bool for each of them."""
    runs = read_runs(entries, words, keys)
    lines, starts = np.divmod(runs.starts, keys + 1)
    sizes = runs.ends - runs.starts
    union = Runs.merged(starts, starts + sizes, 1, keys)
    kept = ranges(union.starts, union.ends - union.starts)
    places = lines * len(kept) + np.searchsorted(kept, starts)
    return kept, _paint(places, places + sizes, runs.lines * len(kept)).reshape(runs.lines, -1)


def kept_shares(
    entries: Words, words: Words, keys: int, grid: tuple[int, int]
) -> NDArray[np.float64]:
    """Return the share of kept pairs in each cell of an even grid over one matrix."""
    height = min(grid[0], len(entries))  # one line may stand for all the queries
    tops, lefts = (
        np.arange(n + 1) * size // n for n, size in ((height, len(entries)), (grid[1], keys))
    )
    kept = np.zeros((height, grid[1]))
    for cell_row in range(height):
        lines = entries[tops[cell_row] : tops[cell_row + 1]]
        firsts, numbers = distinct(lines)
        lines, repeats = lines[firsts], np.bincount(numbers)
        for part in pieces(run_costs(lines), 4 * PIECE_RUNS):
            runs = read_runs(lines[part], words, keys)
            owners, starts = np.divmod(runs.starts, keys + 1)
            # The kept pairs left of x are the sum over runs of max(x - start, 0) - max(x - end, 0).
            edges = np.concatenate([starts, starts + runs.ends - runs.starts])
            signs = np.outer([1, -1], repeats[part][owners]).ravel()
            after = np.searchsorted(lefts, edges, "right")
            slopes, offsets = (
                np.bincount(after, x, len(lefts) + 1).cumsum()[:-1] for x in (signs, signs * edges)
            )
            kept[cell_row] += np.diff(slopes * lefts - offsets)
    return np.broadcast_to(kept / np.outer(np.diff(tops), np.diff(lefts)), grid)


def is_valid(entries: Words, words: Words, keys: int) -> bool:
    """Tell whether a `Writer` could have made these, in time that follows their size."""
    offsets, counts, shifts = entries.astype(np.int64).T
    sizes = word_counts(entries)
    if ((offsets < 0) | (offsets + sizes > len(words)) | (shifts < 0) | (shifts > keys)).any():
        return False
    as_runs = counts > 0
    if (words[(offsets + sizes - 1)[as_runs]] + shifts[as_runs] > keys).any():
        return False
    stored = distinct(entries[as_runs, :2])[0]
    offsets, sizes = offsets[as_runs][stored], sizes[as_runs][stored]
    if sizes.sum() > len(words) or (words[offsets] < 0).any():
        return False
    for part in pieces(sizes, PIECE_RUNS):
        places = ranges(offsets[part], sizes[part] - 1)
        if (words[places] >= words[places + 1]).any():
            return False
    return True
