"""PyTorch's `BlockMask`: how to build one in bounded memory, and how to turn one into a `Mask`.

For each row of blocks, it lists the full blocks, in which every pair is kept, and the partial ones,
in which its `mask_mod` decides.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from .._mask import Mask
from .._mask_lines import PIECE_PAIRS, WORD_BITS, Bools, Integers, Runs, Writer, pieces, ranges
from ._flex_captured import Captured, Contents
from ._flex_rules import Mod, axes_read, kept_pairs

_ATTRIBUTE = "_fastattn"  # of a BlockMask: its last conversion
_RUN_PAIRS = 32  # a run's temporary arrays take as much memory as this many pairs' do
_TRACED_PAIRS = 1 << 26  # in one step of a traced graph, whose loops are unrolled

Sizes = tuple[int, int, int, int]  # batch, heads, queries, keys


def _evaluate(mask_mod: Mod, *indices: NDArray[Any]) -> Bools:
    tensors = (torch.from_numpy(np.array(x, np.int64)) for x in indices)
    kept: Bools = kept_pairs(mask_mod, *tensors).numpy()
    return kept


def _grid(sizes: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    return -(-sizes[-2] // block[0]), -(-sizes[-1] // block[1])


def classify(mask_mod: Mod, sizes: Sizes, block: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return for each block whether `mask_mod` keeps any pair, and whether it keeps all."""
    L, S = sizes[2:]
    reads = axes_read(mask_mod) if all(sizes) else (False, False)
    leading = [n if is_read else min(n, 1) for n, is_read in zip(sizes, reads, strict=False)]
    b, h = np.indices(leading).reshape(2, -1)
    some = np.zeros((len(b), *_grid(sizes, block)), bool)
    every = np.ones_like(some)
    height = max(PIECE_PAIRS // max(S, 1), 1)
    matrices = max(height // max(L, 1), 1)
    keys, corners = np.arange(S), np.arange(0, S, block[1])
    for matrix, query in itertools.product(
        range(0, len(b), matrices), range(0, L * bool(S), height)
    ):
        part, queries = slice(matrix, matrix + matrices), np.arange(query, min(query + height, L))
        i, j = (np.broadcast_to(x, (len(b[part]), len(x))) for x in (queries, keys))
        kept = _evaluate(mask_mod, b[part], h[part], i, j)
        for row in range(query // block[0], queries[-1] // block[0] + 1):
            strip = kept[:, max(row * block[0] - query, 0) : (row + 1) * block[0] - query]
            some[part, row] |= np.logical_or.reduceat(strip.any(axis=1), corners, axis=1)
            every[part, row] &= np.logical_and.reduceat(strip.all(axis=1), corners, axis=1)
    # PyTorch's kernels read all of a full block, so one that overhangs is never full.
    every[:, L // block[0] :] = every[:, :, S // block[1] :] = False
    any_kept, all_kept = (
        torch.from_numpy(x).reshape(*leading, *x.shape[1:]).expand(*sizes[:2], -1, -1)
        for x in (some, every)
    )
    return any_kept, all_kept


class _Lists(NamedTuple):
    """For each row of blocks, ``columns[b, h, row, :counts[b, h, row]]``."""

    counts: NDArray[Any]
    columns: NDArray[Any]

    @classmethod
    def read(cls, counts: Tensor | None, columns: Tensor | None, sizes: Sizes, rows: int) -> _Lists:
        if counts is None or columns is None:
            return cls(np.zeros((1, 1, rows), np.int64), np.zeros((1, 1, rows, 0), np.int64))
        counts, columns = _as_4d(counts, columns, sizes, rows)
        return cls(counts.numpy().clip(0, columns.shape[-1]), columns.numpy())

    def lengths(self, b: Integers, h: Integers, row: Integers) -> Integers:
        counts: Integers = self.counts[b % len(self.counts), h % self.counts.shape[1], row]
        return counts.astype(np.int64)

    def blocks(self, b: Integers, h: Integers, row: Integers) -> tuple[Integers, Integers]:
        """For each block in these rows, return which of them it is in, and its column."""
        counts = self.lengths(b, h, row)
        n = np.repeat(np.arange(len(row)), counts)
        where = b[n] % len(self.counts), h[n] % self.counts.shape[1], row[n]
        columns = self.columns[(*where, ranges(0 * counts, counts))].astype(np.int64)
        if (columns < 0).any():
            raise ValueError("block_mask lists a block with a negative number")
        return n, columns


def _as_4d(counts: Tensor, columns: Tensor, sizes: Sizes, rows: int) -> tuple[Tensor, Tensor]:
    shape = (1,) * (3 - counts.ndim) + tuple(counts.shape)
    if not (counts.is_cpu and columns.is_cpu):
        raise TypeError(f'block_mask is on {columns.device}: pass block_mask.to("cpu")')
    if (
        columns.shape[:-1] != counts.shape
        or len(shape) != 3
        or shape[0] not in (1, sizes[0])
        or shape[1] not in (1, sizes[1])
        or shape[2] < rows
    ):
        raise ValueError(
            f"block_mask lists blocks for the shape {tuple(columns.shape[:-1])}, but the call has "
            f"{sizes[0]} batch entries, {sizes[1]} heads and {rows} rows of blocks"
        )
    return counts.reshape(shape), columns.reshape(*shape, columns.shape[-1])


def _convert(mask_mod: Mod, partial: _Lists, full: _Lists, sizes: Sizes, block: Any) -> Mask:
    """Work through strips, each a few queries of one row of blocks, in pieces of bounded size."""
    L, S = sizes[2:]
    tall, wide = min(block[0], L), min(block[1], S)
    height = min(tall, max(PIECE_PAIRS // (wide * max(partial.counts.max(), 1)), 1))
    tops = np.flatnonzero(np.arange(L) % tall % height == 0)
    b, h, strip = np.indices((*sizes[:2], len(tops))).reshape(3, -1)
    top, heights = tops[strip], np.diff(tops, append=L)[strip]
    row = top // tall
    costs = height * (
        wide * partial.lengths(b, h, row) + _RUN_PAIRS * (full.lengths(b, h, row) + 1)
    )

    writer, entries = Writer(), []
    for part in pieces(costs, PIECE_PAIRS):
        lines = int(heights[part].sum())
        first_lines = np.cumsum(heights[part]) - heights[part]

        # Full blocks are merged within each strip, and then repeated for its lines.
        n, columns = full.blocks(b[part], h[part], row[part])
        lefts, rights = (n * (S + 1) + np.minimum(x * wide, S) for x in (columns, columns + 1))
        merged = Runs.merged(lefts, rights, len(first_lines), S)
        n, lefts = np.divmod(merged.starts, S + 1)
        repeats = heights[part][n]
        starts = ranges(first_lines[n], repeats) * (S + 1) + lefts.repeat(repeats)
        ends = starts + (merged.ends - merged.starts).repeat(repeats)

        n, columns = partial.blocks(b[part], h[part], row[part])
        if len(n):
            down, j = np.arange(height), columns[:, None] * wide + np.arange(wide)
            i = np.minimum(top[part][n, None] + down, L - 1)
            kept = _evaluate(mask_mod, b[part][n], h[part][n], i, np.minimum(j, S - 1))
            kept = kept & (down < heights[part][n, None])[..., None] & (j < S)[:, None]
            found = Runs.of_dense(kept.reshape(-1, wide))
            owner, rest = np.divmod(found.starts, height * (wide + 1))
            line, key = np.divmod(rest, wide + 1)
            places = (first_lines[n[owner]] + line) * (S + 1) + columns[owner] * wide + key
            starts = np.concatenate([starts, places])
            ends = np.concatenate([ends, places + found.ends - found.starts])
        entries.append(writer.add_runs(Runs.merged(starts, ends, lines, S)))
    return Mask._from_parts(np.concatenate(entries).reshape(*sizes[:3], 3), writer.words(), sizes)


def _only_summarise(mask_mod: Mod, partial: _Lists, full: _Lists, sizes: Sizes, block: Any) -> bool:
    """Tell, from the first pair of each block, whether the lists add nothing to `mask_mod`."""
    rows, columns = _grid(sizes, block)
    b, h, row = np.indices((*sizes[:2], rows)).reshape(3, -1)
    for part in pieces(np.full(len(row), columns), PIECE_PAIRS):
        where = b[part], h[part], row[part]
        j = np.broadcast_to(np.arange(columns) * block[1], (len(where[0]), columns))
        kept = _evaluate(mask_mod, *where[:2], where[2][:, None] * block[0], j)[:, 0].copy()
        for lists in full, partial:
            n, column = lists.blocks(*where)
            inside = n[column < columns], column[column < columns]
            if lists is full and not kept[inside].all():
                return False
            kept[inside] = False
        if kept.any():
            return False
    return True


class _Conversion:
    """A BlockMask as a `Mask`, and all that it was made from."""

    def __init__(self, given: BlockMask, sizes: Sizes, last: _Conversion | None) -> None:
        self._sizes, self._parts = sizes, _parts_of(given)
        mask_mod, block, *tensors = self._parts
        self._lists = [Contents(x) for x in tensors if x is not None]
        self._captured = Captured(mask_mod, lambda: axes_read(mask_mod))
        rows, columns = _grid(sizes, block)
        partial, full = (_Lists.read(tensors[i], tensors[i + 1], sizes, rows) for i in (0, 2))
        self._reads = reads = (False, False) if mask_mod is noop_mask else axes_read(mask_mod)
        batch, heads = (
            sizes[axis] if reads[axis] else max(x.counts.shape[axis] for x in (partial, full))
            for axis in (0, 1)
        )
        shape = batch, heads, *sizes[2:]

        # Lists that were made from the rule go stale when what it reads changes. The rule then
        # decides everywhere, as it does in PyTorch's uncompiled flex_attention.
        self._is_stale: bool = last is not None and last._leaves_stale(given, sizes)
        self._only_summarise = self._is_stale or _only_summarise(
            mask_mod, partial, full, shape, block
        )
        if self._is_stale:
            full = _Lists.read(None, None, sizes, rows)
            every = np.broadcast_to(np.arange(columns), (1, 1, rows, columns))
            partial = _Lists(np.full((1, 1, rows), columns), every)
        self.mask = _convert(mask_mod, partial, full, shape, block)
        self._captured.forget_changes()

    def _has_blocks_of(self, given: BlockMask, sizes: Sizes) -> bool:
        pairs = zip(self._parts, _parts_of(given), strict=True)
        is_same = all(a is b for a, b in pairs) and sizes[2:] == self._sizes[2:]
        return is_same and all(x.are_unchanged() for x in self._lists)

    def _leaves_stale(self, given: BlockMask, sizes: Sizes) -> bool:
        has_moved = self._is_stale or not self._captured.is_unchanged()
        return has_moved and self._only_summarise and self._has_blocks_of(given, sizes)

    def serves(self, given: BlockMask, sizes: Sizes) -> bool:
        axes = zip(sizes, self.mask.shape, self._reads, strict=False)
        fits = all(size == held or (held == 1 and not is_read) for size, held, is_read in axes)
        return fits and self._has_blocks_of(given, sizes) and self._captured.is_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a saved or copied BlockMask leaves this behind


def _parts_of(given: BlockMask) -> tuple[Any, ...]:
    partial = given.kv_num_blocks, given.kv_indices
    full = given.full_kv_num_blocks, given.full_kv_indices
    return given.mask_mod, given.BLOCK_SIZE, *partial, *full


def as_mask(given: BlockMask, sizes: Sizes) -> Mask:
    """Convert for a call of these sizes, none of them 0, unless the last conversion still holds."""
    last = getattr(given, _ATTRIBUTE, None) or None
    if last is None or not last.serves(given, sizes):
        last = _Conversion(given, sizes, last)
        setattr(given, _ATTRIBUTE, last)
    return last.mask


def _listed(counts: Tensor, columns: Tensor, sizes: Sizes, grid: tuple[int, int]) -> Tensor:
    counts, columns = _as_4d(counts, columns, sizes, grid[0])
    is_used = torch.arange(columns.shape[-1]) < counts[..., None]
    places = torch.where(is_used, columns.long().clamp(0, grid[1]), grid[1])
    return is_used.new_zeros(*counts.shape, grid[1] + 1).scatter(-1, places, True)


def as_traced_mask(given: BlockMask, sizes: Sizes) -> Mask:
    """Convert with tensor operations of fixed shapes alone, to a bit for each pair."""
    B, H, L, S = sizes
    mask_mod, block, *tensors = _parts_of(given)
    grid = _grid(sizes, block)
    partial = _listed(tensors[0], tensors[1], sizes, grid)
    full = None if tensors[2] is None else _listed(tensors[2], tensors[3], sizes, grid)
    width = -(-S // WORD_BITS)
    keys = torch.arange(width * WORD_BITS).clamp(max=S - 1)
    matrices = torch.arange(B * H)
    step = max(_TRACED_PAIRS // (B * H * S), 1)
    words = []
    for first in range(0, L, step):
        queries = torch.arange(first, min(first + step, L))
        i, j = queries.expand(B * H, -1), keys.expand(B * H, -1)
        kept = kept_pairs(mask_mod, matrices // H, matrices % H, i, j).reshape(
            B, H, len(queries), -1
        )
        row, column = queries[:, None] // block[0], keys // block[1]
        kept = kept & partial[:, :, row, column]
        if full is not None:
            kept = kept | full[:, :, row, column]
        bits = kept.reshape(B, H, -1, width, WORD_BITS).int() << torch.arange(WORD_BITS).int()
        words.append(bits.sum(-1, dtype=torch.int32))
    offsets = torch.arange(B * H * L, dtype=torch.int32).reshape(B, H, L) * width
    rows = torch.stack([offsets, torch.full_like(offsets, -width), torch.zeros_like(offsets)], -1)
    return Mask._from_parts(rows, torch.cat(words, 2).flatten(), sizes)
