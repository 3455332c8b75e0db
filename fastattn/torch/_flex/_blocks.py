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
from torch.nn.attention.flex_attention import BlockMask

from ..._mask import Mask
from ..._mask_lines import PIECE_PAIRS, Bools, Integers, Runs, Writer, pieces, ranges
from ._evaluate import Mod, kept_pairs
from ._graph import BATCH, HEAD, Graph

_RUN_PAIRS = 32  # a run's temporary arrays take as much memory as this many pairs' do

Sizes = tuple[int, int, int, int]  # batch, heads, queries, keys


def _evaluate(mask_mod: Mod, *indices: NDArray[Any]) -> Bools:
    tensors = (torch.from_numpy(np.array(x, np.int64)) for x in indices)
    kept: Bools = kept_pairs(mask_mod, *tensors).numpy()
    return kept


def grid(sizes: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    """Return the numbers of rows and columns of blocks."""
    return -(-sizes[-2] // block[0]), -(-sizes[-1] // block[1])


def classify(mask_mod: Graph, sizes: Sizes, block: tuple[int, int]) -> tuple[Bools, Bools]:
    """Return for each block whether it is partial, and whether it is full.

    The batch and head axes have size 1 where `mask_mod` does not read them.
    """
    L, S = sizes[2:]
    reads = mask_mod.reads(BATCH), mask_mod.reads(HEAD)
    leading = [n if is_read else min(n, 1) for n, is_read in zip(sizes, reads, strict=False)]
    b, h = np.indices(leading).reshape(2, -1)
    some = np.zeros((len(b), *grid(sizes, block)), bool)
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
    shape = *leading, *some.shape[1:]
    return (some & ~every).reshape(shape), every.reshape(shape)


class Lists(NamedTuple):
    """For each row of blocks, ``columns[b, h, row, :counts[b, h, row]]``."""

    counts: NDArray[Any]
    columns: NDArray[Any]

    @classmethod
    def read(cls, counts: Tensor | None, columns: Tensor | None, sizes: Sizes, rows: int) -> Lists:
        if counts is None or columns is None:
            return cls(np.zeros((1, 1, rows), np.int64), np.zeros((1, 1, rows, 0), np.int64))
        counts, columns = as_4d(counts, columns, sizes, rows)
        return cls(counts.numpy().clip(0, columns.shape[-1]), columns.numpy())

    @classmethod
    def of_dense(cls, is_listed: Bools) -> Lists:
        """List blocks as `create_block_mask` does: those that count in order, then the others."""
        return cls(is_listed.sum(-1), np.argsort(~is_listed, axis=-1, kind="stable"))

    def are_as_created(self, columns: int) -> bool:
        """Tell whether these have the form that `of_dense` gives."""
        if self.columns.shape[-1] != columns:
            return False
        return np.array_equal(self.columns, Lists.of_dense(self.to_dense()).columns)

    def to_dense(self) -> Bools:
        """Undo `of_dense`."""
        columns = self.columns.shape[-1]
        is_counted = np.arange(columns) < self.counts[..., None]
        is_listed = np.zeros(is_counted.shape, bool)
        np.put_along_axis(is_listed, self.columns.clip(0, columns - 1), is_counted, -1)
        return is_listed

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


def as_4d(counts: Tensor, columns: Tensor, sizes: Sizes, rows: int) -> tuple[Tensor, Tensor]:
    """Check one list of a `BlockMask`, and drop the batch entries and heads that the call lacks."""
    shape = (1,) * (3 - counts.ndim) + tuple(counts.shape)
    if not (counts.is_cpu and columns.is_cpu):
        raise TypeError(f'block_mask is on {columns.device}: pass block_mask.to("cpu")')
    if (
        columns.shape[:-1] != counts.shape
        or len(shape) != 3
        or (shape[0] != 1 and shape[0] < sizes[0])
        or (shape[1] != 1 and shape[1] < sizes[1])
        or shape[2] < rows
    ):
        raise ValueError(
            f"block_mask lists blocks for the shape {tuple(columns.shape[:-1])}, but the call has "
            f"{sizes[0]} batch entries, {sizes[1]} heads and {rows} rows of blocks"
        )
    used = slice(sizes[0]), slice(sizes[1])
    return counts.reshape(shape)[used], columns.reshape(*shape, columns.shape[-1])[used]


def convert(mask_mod: Mod, partial: Lists, full: Lists, sizes: Sizes, block: Any) -> Mask:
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


def agree_at_corners(mask_mod: Mod, partial: Lists, full: Lists, sizes: Sizes, block: Any) -> bool:
    """Tell, from the first pair of each block, whether the lists add nothing to `mask_mod`."""
    rows, columns = grid(sizes, block)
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


def contradict(mask_mod: Graph, partial: Lists, full: Lists, sizes: Sizes, block: Any) -> bool:
    """Tell whether lists in the form of `of_dense` are no mere selection of `mask_mod`'s blocks."""
    whole = ..., slice(sizes[2] // block[0]), slice(sizes[3] // block[1])  # no overhanging block
    is_partial, is_full = (x[whole] for x in classify(mask_mod, sizes, block))
    listed_partial, listed_full = (x.to_dense()[whole] for x in (partial, full))
    if (listed_full & ~is_full).any() or (listed_partial & ~is_partial & ~is_full).any():
        return True
    # Lists made by hand may call a full block partial, but seldom list no other kind.
    return bool(listed_partial.any() and not (listed_partial & is_partial).any())


def lists_of(given: BlockMask) -> tuple[Any, ...]:
    """Return the counts and columns of the partial blocks, then those of the full ones or Nones."""
    return given.kv_num_blocks, given.kv_indices, given.full_kv_num_blocks, given.full_kv_indices
