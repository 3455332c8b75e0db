"""Finds the values of a `score_mod` that are linear in number, and has PyTorch make their tables.

Beside the batch entry and the head, such a value depends only on the query, only on the key, or
only on their distance. Any operator may make it, and autograd gives its gradient.
"""

from __future__ import annotations

import dataclasses
import enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._mask import Mask
from .. import _private
from ._blocks import Sizes
from ._evaluate import without_autocast
from ._graph import BATCH, HEAD, KEY, QUERY, Graph, Node, Ref
from ._reach import reached

#: The numbers of a `score_mod`'s arguments, among its graph's values.
SCORE_VALUE, BATCH_VALUE, HEAD_VALUE, QUERY_VALUE, KEY_VALUE = range(5)

_EXACT_TYPES = (torch.int32, torch.int64, torch.float32, torch.float64)  # for any index


class UnsupportedError(Exception):
    """The kernels cannot run a function. The message names what it has."""


class Kind(enum.Enum):
    """What a value varies with, in one head of one batch entry."""

    FIXED, BY_QUERY, BY_KEY, BY_DISTANCE, BY_PAIR = range(5)


class Hoisted(NamedTuple):
    """How to make one value's table. It holds nothing of the trace in which it was found."""

    number: int
    kind: Kind
    depends: int
    nodes: tuple[int, ...]  # the places of those that lead to it
    blanks: tuple[int, ...]  # values of which they take only the type and the shape
    leaves: tuple[int, ...]  # the tensors that they read


class Labels:
    """The kind of each value of a graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.makers = {n: place for place, node in enumerate(graph.nodes) for n in node.results}
        self.kinds = dict.fromkeys((*graph.tensors, BATCH_VALUE, HEAD_VALUE), Kind.FIXED)
        self.kinds |= {
            SCORE_VALUE: Kind.BY_PAIR,
            QUERY_VALUE: Kind.BY_QUERY,
            KEY_VALUE: Kind.BY_KEY,
        }
        # Of a whole number that is x * i + y * j plus something fixed: (x, y).
        self._slopes = {QUERY_VALUE: (1, 0), KEY_VALUE: (0, 1)}
        for node in graph.nodes:
            kinds = {self.kinds[n] for n in node.sources} - {Kind.FIXED}
            kind = Kind.BY_PAIR if len(kinds) > 1 else kinds.pop() if kinds else Kind.FIXED
            if slopes := self._find_slopes(node):
                self._slopes[node.results[0]] = slopes
                if kind is Kind.BY_PAIR and slopes[0] == -slopes[1]:
                    kind = Kind.BY_DISTANCE
            self.kinds |= dict.fromkeys(node.results, kind)

    def _slopes_of(self, x: Any) -> tuple[int, int] | None:
        if type(x) is not Ref:
            return (0, 0) if type(x) is int else None
        if self.kinds[x.number] is Kind.FIXED:
            return None if self._graph.examples[x.number].is_floating_point() else (0, 0)
        return self._slopes.get(x.number)

    def _find_slopes(self, node: Node) -> tuple[int, int] | None:
        results = [self._graph.examples[n] for n in node.results]
        if len(results) != 1 or results[0].ndim or results[0].dtype not in _EXACT_TYPES:
            return None
        a = self._slopes_of(node.args[0]) if node.args else None
        if a is None or node.name in ("to", "type_as", "int", "long", "float", "double"):
            return a
        if node.name == "neg":
            return -a[0], -a[1]
        b = self._slopes_of(node.args[1]) if len(node.args) == 2 and not node.kwargs else None
        if b is not None and node.name in ("add", "sub", "__rsub__"):
            x, y = {"add": (1, 1), "sub": (1, -1), "__rsub__": (-1, 1)}[node.name]
            return x * a[0] + y * b[0], x * a[1] + y * b[1]
        return None

    def hoist(self, number: int) -> Hoisted:
        """Return how to make the table of a value that does not vary by pair."""
        needed, places = {number}, []
        for place, node in reversed(list(enumerate(self._graph.nodes))):
            if not needed.isdisjoint(node.results):
                needed.update(node.sources)
                places.append(place)
        blanks = {n for place in places for n in self._graph.nodes[place].operands} - needed
        leaves = needed & self._graph.tensors.keys()
        parts = tuple(reversed(places)), tuple(blanks), tuple(leaves)
        return Hoisted(number, self.kinds[number], self._graph.depends[number], *parts)


def make_table(value: Hoisted, graph: Graph, sizes: Sizes, mask: Mask | None) -> Tensor:
    """Return ``(B, H, entries, ...)``, with 1 for each of those axes that the value does not need.

    It is right wherever a kept pair reads it. At the other entries the function may be undefined.
    """
    if value.number in graph.tensors:
        return graph.tensors[value.number][None, None, None]
    B, H, L, S = sizes
    entries = {Kind.BY_QUERY: L, Kind.BY_KEY: S, Kind.BY_DISTANCE: L + S - 1}.get(value.kind, 1)
    shape = B if value.depends & BATCH else 1, H if value.depends & HEAD else 1, entries
    matrix, entry = np.arange(shape[0] * shape[1]), np.arange(entries)
    if mask is None:
        return _evaluate(value, graph, shape, L, matrix, entry)
    learns = graph.is_opaque or any(graph.tensors[n].requires_grad for n in value.leaves)
    if not (learns and torch.is_grad_enabled()):  # then a NaN that no pair reads does no harm
        try:
            return _evaluate(value, graph, shape, L, matrix, entry)
        except (IndexError, RuntimeError):
            pass

    # An entry that is reached stands in for each one that is not.
    by_query, by_key, by_distance = reached(mask, L, S)
    found: Any = {Kind.BY_KEY: by_key, Kind.BY_DISTANCE: by_distance}.get(value.kind, by_query)
    found = found.any(tuple(axis for axis in range(3) if shape[axis] == 1), keepdims=True)
    if not found.any():
        raise UnsupportedError("a mask that keeps no pair")
    if not found.all():
        is_reached = np.broadcast_to(found, shape).reshape(-1, entries)
        has_any = is_reached.any(1)
        matrix = np.where(has_any, matrix, has_any.argmax())
        is_reached = is_reached[:1] if found.shape[:2] == (1, 1) else is_reached[matrix]
        entry = np.where(is_reached, entry, is_reached.argmax(1)[:, None])
        entry = entry[0] if len(entry) == 1 else entry
    return _evaluate(value, graph, shape, L, matrix, entry)


def _evaluate(
    value: Hoisted, graph: Graph, shape: tuple[int, int, int], L: int, matrix: Any, entry: Any
) -> Tensor:
    """`entry` is ``(entries,)``, or has a row for each of `matrix`, which counts ``(B, H)``."""
    indices = {BATCH: matrix // shape[1], HEAD: matrix % shape[1], QUERY: entry, KEY: entry}
    if value.kind is Kind.BY_DISTANCE:  # any pair at that distance will do
        indices |= {QUERY: np.maximum(L - 1 - entry, 0), KEY: np.maximum(entry - (L - 1), 0)}
    with (
        without_autocast(),
        _private.vmap_level(len(matrix)) as outer,
        _private.vmap_level(shape[2]) as inner,
    ):
        arguments: list[Any] = [None] * 5
        for number, (bit, x) in enumerate(indices.items(), BATCH_VALUE):
            if value.depends & bit:
                index = torch.from_numpy(x.astype(np.int64))
                if bit in (BATCH, HEAD) or x.ndim == 2:
                    index = _private.add_batch_dim(index, 0, outer)
                if bit in (QUERY, KEY):
                    index = _private.add_batch_dim(index, 0, inner)
                arguments[number] = index
        tensors = dict(graph.tensors)
        for number in value.blanks:
            example = graph.examples[number]
            blank = torch.zeros((), dtype=example.dtype, device="cpu")
            blank = blank.expand(len(matrix), shape[2], *example.shape)
            tensors[number] = _private.add_batch_dim(
                _private.add_batch_dim(blank, 0, outer), 0, inner
            )
        nodes = [graph.nodes[place] for place in value.nodes]
        part = dataclasses.replace(graph, nodes=nodes, tensors=tensors, output=value.number)
        table = _private.remove_batch_dim(part(*arguments), inner, shape[2], 0)
        table = _private.remove_batch_dim(table, outer, len(matrix), 0)
    return torch.unflatten(table, 0, shape[:2])
