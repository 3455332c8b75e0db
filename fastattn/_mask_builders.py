"""Checks the arguments of `Mask`'s constructors, and turns them into stored lines."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _core
from ._arrays import as_integer, describe
from ._mask_lines import (
    MOST,
    PIECE_PAIRS,
    PIECE_RUNS,
    WORD_BITS,
    Bools,
    Integers,
    Runs,
    Words,
    Writer,
    distinct,
    pieces,
    read_dense,
    read_runs,
    run_costs,
)

Shape = tuple[int, ...]
#: The entries, whose axes but the last broadcast to ``shape[:-1]``; the words; and the shape.
Parts = tuple[Words, Words, Shape]
Rule = Callable[[Integers, Integers, Integers, Integers], Any]


def as_array(name: str, x: object) -> NDArray[Any]:
    array: NDArray[Any] = _core.read(name, x).numpy()
    return array


def as_size(name: str, x: object, least: int = 0) -> int:
    size = as_integer(name, x)
    if not least <= size <= MOST:
        raise ValueError(f"{name} must be from {least} to 2**31 - 1, not {size}")
    return size


def as_sizes(name: str, x: object, count: int | None, least: int = 1) -> Shape:
    """Read one number, or one for each of `count` axes."""
    x = x.tolist() if isinstance(x, np.ndarray) else x
    if not isinstance(x, Sequence) or isinstance(x, str | bytes):
        return (as_size(name, x, least),) * (count or 1)
    if len(x) != count if count else not x:
        wanted = count or "one for each axis"
        raise ValueError(f"{name} has {len(x)} numbers, but must be one number or {wanted}")
    return tuple(as_size(name, item, least) for item in x)


def _bools(name: str, x: object, axes: int = 0) -> Bools:
    array = as_array(name, x)
    if array.dtype != bool and array.size:
        raise TypeError(f"{name} is {array.dtype}, but must be bool")
    if array.ndim < axes:
        raise ValueError(f"{name} has shape {array.shape}, but must have {axes} or more axes")
    return array.astype(bool, copy=False)


def _integers(name: str, x: object) -> NDArray[Any]:
    array = as_array(name, x)
    if array.dtype.kind not in "iu" and array.size:
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    return array


def _broadcast(names: str, a: Shape, b: Shape, axes: slice = slice(None)) -> Shape:
    try:
        return np.broadcast_shapes(a[axes], b[axes])
    except ValueError:
        raise ValueError(f"{names} have shapes {a} and {b}, which do not broadcast") from None


def _unrepeated(x: NDArray[Any]) -> NDArray[Any]:
    """Shrink to size 1 the axes that are broadcast, but for the last."""
    return x[(*(slice(None) if stride else slice(1) for stride in x.strides[:-1]), ...)]


def _in_pieces(x: NDArray[Any], budget: int) -> Iterator[NDArray[Any]]:
    """Yield the lines along the last axis, as matrices of about `budget` elements."""
    lines, step = math.prod(x.shape[:-1]), max(budget // (x.shape[-1] + WORD_BITS), 1)
    x = x[None]
    for first in range(0, lines, step):
        yield x[np.unravel_index(np.arange(first, min(first + step, lines)), x.shape[:-1])]


def _gather(entries: Sequence[Words], shape: Shape) -> Words:
    return np.concatenate([np.zeros((0, 3), np.int32), *entries]).reshape(*shape, 3)


def from_runs(starts: object, ends: object, S: object) -> Parts:
    keys = as_size("S", S)
    given = _integers("starts", starts), _integers("ends", ends)
    shape = _broadcast("starts and ends", given[0].shape, given[1].shape)
    if len(shape) < 2:
        raise ValueError(f"starts and ends broadcast to {shape}, but must to (..., L, R)")
    firsts, lasts = np.broadcast_arrays(*(_unrepeated(np.broadcast_to(x, shape)) for x in given))

    def places(x: NDArray[Any]) -> Integers:
        x = np.minimum(x, np.uint64(keys)) if x.dtype == np.uint64 else x
        within: Integers = x.astype(np.int64).clip(0, keys)
        within += np.arange(len(x), dtype=np.int64)[:, None] * (keys + 1)
        return within.ravel()

    writer = Writer()
    entries = [
        writer.add_runs(Runs.merged(places(a), places(b), len(a), keys))
        for a, b in zip(*(_in_pieces(x, 4 * PIECE_RUNS) for x in (firsts, lasts)), strict=True)
    ]
    return _gather(entries, firsts.shape[:-1]), writer.words(), (*shape[:-1], keys)


def from_dense(array: object) -> Parts:
    dense = _bools("array", array, 1)
    as_size("the last axis of array", dense.shape[-1])
    lines, writer = _unrepeated(dense), Writer()
    entries = [writer.add_dense(piece) for piece in _in_pieces(lines, PIECE_PAIRS)]
    return _gather(entries, lines.shape[:-1]), writer.words(), dense.shape


def from_blocks(blocks: object, block_size: object, L: object, S: object) -> Parts:
    kept = _bools("blocks", blocks, 2)
    height, width = as_sizes("block_size", block_size, 2)
    queries, keys = as_size("L", L), as_size("S", S)
    grid = -(-queries // height), -(-keys // width)
    if kept.shape[-2:] != grid:
        raise ValueError(
            f"blocks has shape {kept.shape}, but must end in {grid} to cover {queries} by {keys} "
            f"with blocks of {height} by {width}"
        )

    def widen(places: Integers) -> Integers:
        line, block = np.divmod(places, grid[1] + 1)
        widened: Integers = line * (keys + 1) + np.minimum(block * width, keys)
        return widened

    lines, writer, entries = _unrepeated(kept), Writer(), []
    for piece in _in_pieces(lines, 4 * PIECE_RUNS):
        runs = Runs.of_dense(piece)
        entries.append(
            writer.add_runs(Runs(widen(runs.starts), widen(runs.ends), len(piece), keys))
        )
    rows = _gather(entries, lines.shape[:-1])
    if rows.shape[-2] > 1:
        rows = rows.take(np.arange(queries) // height, axis=-2)
    return rows, writer.words(), (*kept.shape[:-2], queries, keys)


def _evaluate(rule: Rule, batch: int, heads: int, queries: range, keys: range) -> Bools:
    """Return the rule's answers, whose batch and head axes have size 1 if it ignores them."""
    axes = range(batch), range(heads), queries, keys
    shape = tuple(len(axis) for axis in axes)
    indices = np.ix_(*(np.arange(axis.start, axis.stop, dtype=np.int64) for axis in axes))
    kept = _bools("the result of rule", rule(*indices))
    sizes = (1,) * (4 - kept.ndim) + kept.shape
    if len(sizes) > 4 or any(size not in (1, n) for size, n in zip(sizes, shape, strict=True)):
        raise ValueError(
            f"rule returned shape {kept.shape}, but must broadcast to that of its indices, {shape}"
        )
    return np.broadcast_to(kept, sizes[:2] + shape[2:])


def from_rule(rule: Rule, L: object, S: object, batch: object, heads: object) -> Parts:
    if not callable(rule):
        raise TypeError(f"rule must be a function of (b, h, i, j), not {describe(rule)}")
    shape = as_size("batch", batch), as_size("heads", heads), as_size("L", L), as_size("S", S)
    queries, keys = shape[2:]
    rows, writer = np.zeros((1, 1, queries, 3), np.int32), Writer()
    matrices = shape[0] * shape[1]  # until the rule is seen to ignore an axis
    first = 0
    while first < queries and matrices and keys:
        end = min(first + max(PIECE_PAIRS // (matrices * (keys + WORD_BITS)), 1), queries)
        step = max(PIECE_PAIRS // matrices, 1)
        answers = [
            _evaluate(rule, *shape[:2], range(first, end), range(key, min(key + step, keys)))
            for key in range(0, keys, step)
        ]
        leading = np.broadcast_shapes(rows.shape[:2], *(x.shape[:2] for x in answers))
        dense = np.concatenate([np.broadcast_to(x, leading + x.shape[2:]) for x in answers], -1)
        if leading != rows.shape[:2]:
            rows = np.broadcast_to(rows, (*leading, queries, 3)).copy()
        entries = [writer.add_dense(piece) for piece in _in_pieces(dense, PIECE_PAIRS)]
        rows[:, :, first:end] = _gather(entries, dense.shape[:-1])
        first, matrices = end, math.prod(leading)
    return rows, writer.words(), shape


def _ids(name: str, x: object) -> NDArray[Any]:
    ids = _integers(name, x)
    if not ids.ndim:
        raise ValueError(f"{name} has shape (), but must be (..., tokens)")
    as_size(f"the last axis of {name}", ids.shape[-1])
    return ids


def documents(ids: object, key_ids: object) -> Parts:
    of_queries = _ids("ids", ids)
    of_keys = of_queries if key_ids is None else _ids("key_ids", key_ids)
    leading = _broadcast("ids and key_ids", of_queries.shape, of_keys.shape, slice(-1))
    queries, keys = of_queries.shape[-1], of_keys.shape[-1]
    shape = (*leading, 1, queries, keys)
    if not math.prod(shape):
        return np.zeros((1,) * (len(shape) - 1) + (3,), np.int32), np.zeros(0, np.int32), shape
    of_queries, of_keys = _unrepeated(of_queries), _unrepeated(of_keys)
    if np.result_type(of_queries, of_keys).kind == "f":  # uint64 beside a signed type
        of_queries, of_keys = _core.integers("ids", of_queries), _core.integers("key_ids", of_keys)

    # One line is stored for each document: an id within one sequence of keys.
    is_first = np.ones(of_keys.shape, bool)
    is_first[..., 1:] = of_keys[..., 1:] != of_keys[..., :-1]
    places = np.flatnonzero(is_first)
    lengths = np.diff(places, append=is_first.size)
    names, ranks = np.unique(of_keys[is_first], return_inverse=True)
    codes, lines = np.unique(places // keys * len(names) + ranks, return_inverse=True)
    starts = lines * (keys + 1) + places % keys
    writer = Writer()
    entries = writer.add_runs(Runs.merged(starts, starts + lengths, len(codes), keys))

    ranks = np.searchsorted(names, of_queries).clip(max=len(names) - 1)
    sequences = np.arange(is_first.size // keys, dtype=np.int64).reshape(*of_keys.shape[:-1], 1)
    wanted = sequences * len(names) + ranks
    lines = np.searchsorted(codes, wanted).clip(max=len(codes) - 1)
    rows = entries[lines]
    rows[(codes[lines] != wanted) | (names[ranks] != of_queries)] = 0
    return rows[..., None, :, :], writer.words(), shape


def neighborhood(shape: object, size: object, dilation: object) -> Parts:
    grid = as_sizes("shape", shape, None)
    sizes, steps = as_sizes("size", size, len(grid)), as_sizes("dilation", dilation, len(grid))
    tokens = as_size("the product of shape", math.prod(grid))
    for length, count, step in zip(grid, sizes, steps, strict=True):
        if count % 2 == 0:
            raise ValueError(f"size must be odd, not {count}")
        if count * step > length:
            raise ValueError(
                f"size times dilation is {count} * {step}, but must fit in the axis of {length}"
            )

    # Every query has the same window, shifted to its own corner.
    window = corners = np.zeros(1, np.int64)
    for length, count, step in zip(grid, sizes, steps, strict=True):
        rank, phase = np.divmod(np.arange(length), step)
        last = (length - 1 - phase) // step - (count - 1)
        corner = np.clip(rank - count // 2, 0, last) * step + phase
        corners = (corners[:, None] * length + corner).ravel()
        window = (window[:, None] * length + np.arange(count) * step).ravel()
    writer = Writer()
    rows = writer.add_runs(Runs.merged(window, window + 1, 1, tokens)).repeat(tokens, axis=0)
    rows[:, 2] = corners
    return rows, writer.words(), (tokens, tokens)


def _over_keys(parts: Parts, keys: int) -> tuple[Words, Words]:
    """Broadcast a key axis of size 1."""
    rows, words, shape = parts
    if shape[-1] == keys:
        return rows, words
    stretched = np.zeros_like(rows)
    stretched[..., 1] = read_dense(rows.reshape(-1, 3), words, 1).reshape(rows.shape[:-1]) & bool(
        keys
    )
    return stretched, np.array([0, keys], np.int32)


def combine(operator: Callable[..., Any], *operands: Parts) -> Parts:
    """Apply ``&``, ``|`` or ``~``, once for each distinct combination of lines."""
    shape = _broadcast("the masks", operands[0][2], operands[-1][2])
    keys = shape[-1]
    tables, words = zip(*(_over_keys(parts, keys) for parts in operands), strict=True)
    together = np.concatenate(np.broadcast_arrays(*tables), axis=-1)
    flat = together.reshape(-1, together.shape[-1])
    firsts, numbers = distinct(flat)
    lines = flat[firsts].reshape(len(firsts), len(operands), 3)
    costs = run_costs(lines).sum(axis=1)
    writer, entries = Writer(), []
    for part in pieces(costs, 4 * PIECE_RUNS):
        stored = [(lines[part, i], words[i], keys) for i in range(len(operands))]
        if costs[part].mean() * 8 > keys:  # so many runs that a pass over the pairs is quicker
            entries.append(writer.add_dense(operator(*(read_dense(*x) for x in stored))))
        else:
            entries.append(writer.add_runs(operator(*(read_runs(*x) for x in stored))))
    rows = _gather(entries, (len(firsts),))[numbers].reshape(*together.shape[:-1], 3)
    return rows, writer.words(), shape
