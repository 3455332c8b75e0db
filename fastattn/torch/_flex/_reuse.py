"""Keeps a `BlockMask`'s conversion on it, for as long as a new trace of its `mask_mod` agrees.

Its lists of blocks are one of two things. If they were made from `mask_mod`, they only save time:
once they may be out of date, `mask_mod` decides every pair, as in PyTorch's uncompiled function.
If they were made by hand, they are part of the mask, as in PyTorch's compiled function.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from ..._mask import Mask
from .. import _private
from . import _blocks
from ._blocks import Lists, Sizes
from ._evaluate import Mod
from ._graph import BATCH, HEAD, Graph
from ._snapshot import Snapshot
from ._trace import trace_mask_mod

_ATTRIBUTE = "_fastattn"  # of a BlockMask: its `_Record`
_ALL, _NONE = (sys.maxsize, sys.maxsize), (0, 0)  # values of `_Record.current`


@dataclasses.dataclass(frozen=True)
class _Record:
    """A `BlockMask` as it was last seen. Copies of it may share this."""

    mask_mod: Mod
    geometry: tuple[int, ...]  # the size of a block, and the lengths
    lists: list[Tensor]  # copies
    signature: list[Any]
    tensors: Snapshot  # that `mask_mod` read
    follows_rule: bool  # whether the lists were made from `mask_mod`
    current: tuple[int, int]  # the batch entries and heads for which they are up to date
    mask: Mask | None = None
    sizes: Sizes | None = None  # of the call for which `mask` was made

    @staticmethod
    def of(
        given: BlockMask,
        lists: Sequence[Any],
        graph: Graph,
        sizes: Sizes,
        follows_rule: bool,
        current: tuple[int, int],
    ) -> _Record:
        copies, tensors = [x.clone() for x in _present(lists)], Snapshot(graph.tensors.values())
        geometry, signature = _geometry(given, sizes), graph.signature
        return _Record(given.mask_mod, geometry, copies, signature, tensors, follows_rule, current)

    def has_lists(self, given: BlockMask, lists: Sequence[Any], sizes: Sizes) -> bool:
        """Tell whether these are the same blocks, paired with the same function."""
        now = _present(lists)
        return (
            self.mask_mod is given.mask_mod
            and (self.geometry, len(self.lists)) == (_geometry(given, sizes), len(now))
            and all(x.is_cpu and x.equal(copy) for x, copy in zip(now, self.lists, strict=True))
        )

    def has_rule(self, graph: Graph) -> bool:
        """Tell whether `mask_mod` is sure to keep the pairs that it did."""
        is_same = not graph.is_opaque and self.signature == graph.signature
        return is_same and self.tensors.equals(graph.tensors.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()  # a saved or deeply copied BlockMask leaves this behind


def trace(mask_mod: Mod) -> Graph:
    """Trace a `mask_mod` for use under `_private.unwatched`."""
    graph = trace_mask_mod(mask_mod)
    graph.tensors = {number: _unwrap(x) for number, x in graph.tensors.items()}
    return graph


def _unwrap(x: Any) -> Any:
    while x is not None and _private.transform_level(x) != -1:
        if _private.is_batched(x):
            raise NotImplementedError("vmap cannot map a block_mask, or what its mask_mod reads")
        x = torch.func.debug_unwrap(x, recurse=False)
    return x


def _geometry(given: BlockMask, sizes: Sizes) -> tuple[int, ...]:
    return *map(int, given.BLOCK_SIZE), *sizes[2:]


def _present(lists: Sequence[Any]) -> list[Tensor]:
    return [x for x in lists if x is not None]


def note_creation(created: BlockMask, graph: Graph, sizes: Sizes) -> None:
    """Remember that the lists were made from this trace."""
    record = _Record.of(created, _blocks.lists_of(created), graph, sizes, True, sizes[:2])
    setattr(created, _ATTRIBUTE, record)


def lists_made_from_rule(given: BlockMask) -> list[Tensor]:
    """Return the lists as they were last seen, if they are known to come of `mask_mod`."""
    record = getattr(given, _ATTRIBUTE, None)
    if isinstance(record, _Record) and record.mask_mod is given.mask_mod and record.current != _ALL:
        return record.lists
    return []


def as_mask(given: BlockMask, sizes: Sizes) -> Mask:
    """Convert for a call of these sizes, none of them 0, unless the last conversion still holds."""
    graph = trace(given.mask_mod)
    lists = [_unwrap(x) for x in _blocks.lists_of(given)]
    # A selective checkpoint must see the same operations in a call that converts as in its repeat.
    with _private.unwatched():
        record = _update(getattr(given, _ATTRIBUTE, None) or None, given, lists, graph, sizes)
        mask = record.mask
        if mask is None or not (sizes == record.sizes or mask.shape == _shape(graph, lists, sizes)):
            mask = _convert(record, lists, graph, sizes)
            record = dataclasses.replace(record, mask=mask, sizes=sizes)
    setattr(given, _ATTRIBUTE, record)
    return mask


def _update(
    last: _Record | None, given: BlockMask, lists: list[Any], graph: Graph, sizes: Sizes
) -> _Record:
    """Return `last` if nothing has changed since, or else a record without a conversion."""
    if last is not None and last.has_lists(given, lists, sizes):
        if last.has_rule(graph):
            return last
        follows_rule, current = last.follows_rule, _NONE if last.follows_rule else _ALL
        return _Record.of(given, lists, graph, sizes, follows_rule, current)

    block = _geometry(given, sizes)[:2]
    rows, columns = _blocks.grid(sizes, block)
    both = _read(lists, sizes, rows)
    may_have_changed = bool(graph.tensors) or graph.has_numbers or graph.is_opaque
    look_created = last is None and all(x.are_as_created(columns) for x in both)
    if look_created and may_have_changed:
        # PyTorch made these, and left no sign of what `mask_mod` read at the time.
        return _Record.of(given, lists, graph, sizes, True, _NONE)
    if graph.is_opaque or given.mask_mod is noop_mask:
        return _Record.of(given, lists, graph, sizes, False, _ALL)
    shape = _shape(graph, lists, sizes)
    agree = _blocks.agree_at_corners(graph, *both, shape, block)
    if look_created and not agree and _blocks.contradict(graph, *both, shape, block):
        return _Record.of(given, lists, graph, sizes, True, _NONE)  # it has taken another branch
    return _Record.of(given, lists, graph, sizes, agree, _ALL)


def _read(lists: list[Any], sizes: Sizes, rows: int) -> tuple[Lists, Lists]:
    return Lists.read(lists[0], lists[1], sizes, rows), Lists.read(lists[2], lists[3], sizes, rows)


def _shape(graph: Graph, lists: list[Any], sizes: Sizes) -> Sizes:
    """Return `sizes`, with 1 for an axis along which the mask cannot vary."""
    listed = [(1, 1, *counts.shape)[-3:-1] for counts in _present(lists[::2])]
    batch, heads = (
        sizes[axis] if graph.reads(argument) or any(x[axis] != 1 for x in listed) else 1
        for axis, argument in enumerate((BATCH, HEAD))
    )
    return batch, heads, *sizes[2:]


def _convert(record: _Record, lists: list[Any], graph: Graph, sizes: Sizes) -> Mask:
    block = record.geometry[0], record.geometry[1]
    partial, full = _read(lists, sizes, _blocks.grid(sizes, block)[0])
    needed = (size if graph.reads(x) else 1 for size, x in zip(sizes, (BATCH, HEAD), strict=False))
    if any(size > current for size, current in zip(needed, record.current, strict=True)):
        partial, full = map(Lists.of_dense, _blocks.classify(graph, sizes, block))
    return _blocks.convert(graph, partial, full, _shape(graph, lists, sizes), block)
