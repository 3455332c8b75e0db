"""Turns what a `score_mod` computes for each pair into a program, and the rest into its tables.

The kernels compute everything in one float type. So a program rounds where PyTorch's type is
narrower, and checks that its integers stay small enough to be exact.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ... import _core
from .._program import INEXACT, OUT_OF_RANGE, Instruction
from . import _rules
from ._graph import BATCH, HEAD, KEY, QUERY, Graph, Node, Ref
from ._hoist import SCORE_VALUE, Hoisted, Kind, Labels, UnsupportedError
from ._rules import Code, Scalar, op

#: In `Access.axes`, an axis that the program indexes. The others have an argument or a number.
SLOT = "slot"
_ARGUMENTS = {1: ("b", BATCH), 2: ("h", HEAD), 3: ("i", QUERY), 4: ("j", KEY)}  # by value
_ROUNDINGS = {
    torch.float32: "to_float32",
    torch.float16: "to_float16",
    torch.bfloat16: "to_bfloat16",
}
_CASTS = ("to", "type_as", "type", "float", "double", "half", "bfloat16", "long", "int", "bool")
_RESHAPES = ("clone", "contiguous", "squeeze", "unsqueeze", "view", "reshape", "flatten")
_FRESH = _rules.FOR_FLOATS.keys() | _rules.FOR_BOOLS.keys() | _rules.COMPARISONS.keys()


class Access(NamedTuple):
    """One table of a program: a hoisted value, and what indexes each of that value's own axes."""

    source: Hoisted
    axes: tuple[str | int, ...]


class Lowered(NamedTuple):
    """It serves every graph with the same signature."""

    instructions: list[Instruction]
    tables: list[Access]
    dtype: torch.dtype  # in which the kernels must run it


class _NeedsFloat64Error(Exception):
    pass


def lower(graph: Graph, dtype: torch.dtype, trusts_sizes: bool) -> Lowered:
    """Return a program in `dtype`, or in float64 if it needs that. Raise `UnsupportedError`.

    One that `trusts_sizes` reads ``table[i]`` unchecked, and needs an entry there for every query.
    """
    _check_writes(graph)
    try:
        return _Lowering(graph, dtype, trusts_sizes).finish()
    except _NeedsFloat64Error:
        return _Lowering(graph, torch.float64, trusts_sizes).finish()


def _plain_name(node: Node) -> str:
    """Return `add` for `add_`."""
    return node.name[:-1] if node.writes and not node.name.endswith("__") else node.name


def _check_writes(graph: Graph) -> None:
    """An operation in place counts as one that is not, if nothing else sees what it overwrites."""
    for place, node in enumerate(graph.nodes):
        if not node.writes:
            continue
        target = node.operands[0]
        makers = [x for x in graph.nodes if target in x.results]
        readers = [x for x in graph.nodes[:place] if target in x.sources]
        if (
            not node.results
            or "out" in node.kwargs
            or target == graph.output
            or any(target in x.sources for x in graph.nodes[place + 1 :])
            or any(_plain_name(x) not in _FRESH for x in makers + readers)
        ):
            raise UnsupportedError(f"{node.name}, on a tensor that is used again")


class _Lowering:
    """A value of the graph becomes a list of `Scalar`s: one, or those of a vector."""

    def __init__(self, graph: Graph, dtype: torch.dtype, trusts_sizes: bool) -> None:
        self._arguments = _ARGUMENTS if trusts_sizes else {}
        self._graph, self._dtype, self._labels = graph, dtype, Labels(graph)
        self._code = Code()
        self._tables: dict[Access, int] = {}
        self._values: dict[int, list[Scalar]] = {}
        self._exact_up_to = 2**23 if dtype is torch.float32 else 2**52

    def finish(self) -> Lowered:
        # In order, so that a long function needs no deep recursion.
        needed = {self._graph.output}
        for node in reversed(self._graph.nodes):
            if not needed.isdisjoint(node.results):
                needed.update(node.sources)
        for number in sorted(needed):
            if self._labels.kinds[number] is Kind.BY_PAIR and not self._graph.examples[number].ndim:
                self._scalars(number)
        (result,) = self._scalars(self._graph.output)
        if result.place != len(self._code.instructions) - 1:
            one = self._code.scalar(1)  # a program's result is its last value
            self._code.instructions.append(("multiply", (result.place, one.place), 0))
        self._check_length()
        return Lowered(self._code.instructions, list(self._tables), self._dtype)

    def _check_length(self) -> None:
        if len(self._code.instructions) > _core.MOST_INSTRUCTIONS:
            raise UnsupportedError(f"more than {_core.MOST_INSTRUCTIONS} operations for each pair")

    def _maker(self, number: int) -> Node | None:
        place = self._labels.makers.get(number)
        return None if place is None else self._graph.nodes[place]

    def _scalars(self, number: int) -> list[Scalar]:
        if number not in self._values:
            self._values[number] = self._lower(number)
            self._check_length()
        return self._values[number]

    def _lower(self, number: int) -> list[Scalar]:
        example, node = self._graph.examples[number], self._maker(number)
        name = node.name if node else "a tensor"
        if number == SCORE_VALUE:
            return [self._code.emit("score")]
        if example.dtype not in _rules.BY_TYPE or example.numel() > _core.MOST_INSTRUCTIONS:
            raise UnsupportedError(f"{name}, of {example.dtype} and shape {tuple(example.shape)}")
        if example.numel() != max(example.shape, default=1) or example.shape[:-1].numel() != 1:
            raise UnsupportedError(f"{name}, with a matrix for each pair")
        is_hoisted = self._labels.kinds[number] is not Kind.BY_PAIR
        if node is None or is_hoisted or _indices_of(node):
            source, indices = self._chain(number)
            if is_hoisted and not self._needs_no_gather(source, indices):
                source, indices = number, []
            places = np.ndindex(*example.shape)
            return [self._read(source, [*indices, *((x, True) for x in at)]) for at in places]
        try:
            results = self._apply(node, example)
        except (TypeError, KeyError, ValueError, OverflowError, ZeroDivisionError):
            raise UnsupportedError(node.title) from None
        if len(node.results) != 1 or len(results) != example.numel() or node.autocast:
            raise UnsupportedError(node.title)
        return [op("detach", x) for x in results] if self._detaches(node) else results

    def _detaches(self, node: Node) -> bool:
        return torch.is_grad_enabled() and (node.name == "detach" or not node.has_grad)

    # Tables

    def _chain(self, number: int) -> tuple[int, list[tuple[Any, bool]]]:
        """Follow ``table[b][i, j]`` to the table. Return each index, and if it may be negative."""
        node = self._maker(number)
        found = None if node is None or self._detaches(node) else _indices_of(node)
        if found and all(type(x) is int or self._is_index(x) for x in found[1]):
            source, indices = self._chain(found[0].number)
            wraps = node is not None and node.name == "__getitem__"
            return source, [*indices, *((x, wraps) for x in found[1])]
        if self._labels.kinds[number] is Kind.BY_PAIR:
            raise UnsupportedError("indexing, other than of a table by integers")
        return number, []

    def _needs_no_gather(self, source: int, indices: list[tuple[Any, bool]]) -> bool:
        """Tell whether a program can read a caller's tensor in place, as for ``gate[h, j]``."""
        numbers = [x.number for x, _ in indices if type(x) is Ref]
        are_arguments = len(self._arguments.keys() & numbers) == len(numbers)
        return are_arguments and source in self._graph.tensors

    def _is_index(self, x: Any) -> bool:
        example = self._graph.examples[x.number] if type(x) is Ref else None
        return (
            example is not None and not example.ndim and example.dtype in (torch.int64, torch.int32)
        )

    def _read(self, number: int, indices: list[tuple[Any, bool]]) -> Scalar:
        source = self._labels.hoist(number)
        axes: list[str | int] = []
        taken, slot, slots = source.depends, None, 1
        for (index, wraps), size in zip(indices, self._graph.examples[number].shape, strict=True):
            argument, bit = self._arguments.get(getattr(index, "number", 0), ("", 0))
            if type(index) is int and -size <= index < size:
                axes.append(index)
            elif bit and not taken & bit:
                axes.append(argument)
                taken |= bit
            else:
                x = (
                    self._code.scalar(index)
                    if type(index) is int
                    else self._scalars(index.number)[0]
                )
                x = op("check", x, -size if wraps else 0, size - 1, detail=OUT_OF_RANGE)
                x = op("wrap", x, size) if wraps else x
                slot, slots = x if slot is None else slot * size + x, slots * size
                axes.append(SLOT)
        if not 1 <= slots <= _core.MOST_SLOTS:
            raise UnsupportedError(f"a gather from {slots} numbers")
        table = self._tables.setdefault(Access(source, tuple(axes)), len(self._tables))
        return (
            self._code.emit("load", detail=table)
            if slot is None
            else op("gather", slot, detail=table)
        )

    # Operations

    def _apply(self, node: Node, example: Tensor) -> list[Scalar]:
        name, dtype = _plain_name(node), example.dtype
        if name in (*_CASTS, *_RESHAPES, "detach") and len(node.sources) == 1:
            if name == "view" and dtype != self._graph.examples[node.sources[0]].dtype:
                raise TypeError
            return self._cast(node.sources[0], dtype)
        if name in ("sum", "mean", "dot", "inner", "matmul", "__matmul__") and example.numel() == 1:
            vectors = [self._cast(n, dtype) for n in node.sources]
            terms = [functools.reduce(Scalar.__mul__, x) for x in zip(*vectors, strict=True)]
            total = functools.reduce(Scalar.__add__, terms)
            if not dtype.is_floating_point:
                raise TypeError
            return [self._round(total / len(terms) if name == "mean" else total, dtype)]

        args, rule = node.args, _rules.COMPARISONS.get(name)
        if node.function is Tensor.where:
            args = (*args[1:2], args[0], *args[2:])
        if rule is None:
            rule = _rules.BY_TYPE[dtype][name]
        if node.writes or name in _rules.COMPARISONS:
            dtype = self._common_type(node)
        if node.writes and name in _rules.COMPARISONS:
            raise TypeError
        operands = {n: self._operand(n, dtype) for n in node.sources}
        results = []
        for element in range(example.numel()):

            def fill(x: Any, element: int = element) -> Any:
                if type(x) is Ref:
                    return operands[x.number][element % len(operands[x.number])]
                return self._constant(x, dtype, name in _rules.COMPARISONS)

            x = rule(*map(fill, args), **{key: fill(x) for key, x in node.kwargs.items()})
            results.append(
                x if example.dtype is torch.bool else self._round(x, example.dtype, name)
            )
        return results

    def _common_type(self, node: Node) -> torch.dtype:
        types = [self._graph.examples[n].dtype for n in node.sources]
        blank = torch.empty(1, dtype=functools.reduce(torch.promote_types, types), device="cpu")
        numbers = [
            x for x in (*node.args, *node.kwargs.values()) if isinstance(x, int | float | np.number)
        ]
        return torch.result_type(blank, np.asarray(numbers[0]).item()) if numbers else blank.dtype

    def _constant(self, x: Any, dtype: torch.dtype, is_compared: bool) -> Any:
        x = x.item() if isinstance(x, np.generic) else x
        if type(x) is int and not dtype.is_floating_point:
            low, high = self._range_of(dtype)
            if not low <= x <= high:
                raise _NeedsFloat64Error if self._dtype is torch.float32 else ValueError
        if type(x) is float and is_compared:
            return torch.tensor(x, dtype=torch.float64, device="cpu").to(dtype).item()
        return x

    def _operand(self, number: int, dtype: torch.dtype) -> list[Scalar]:
        scalars = self._cast(number, dtype)
        if dtype.is_floating_point or self._graph.examples[number].dtype is torch.bool:
            return scalars
        return scalars if dtype is torch.bool else [self._exact(x, dtype) for x in scalars]

    def _cast(self, number: int, dtype: torch.dtype) -> list[Scalar]:
        scalars, old = self._scalars(number), self._graph.examples[number].dtype
        if torch.float64 in (old, dtype) and self._dtype is not torch.float64:
            raise _NeedsFloat64Error
        if old in (dtype, torch.bool):
            return scalars
        if dtype is torch.bool:
            return [op("not_equal", x, 0) for x in scalars]
        if dtype.is_floating_point:
            is_wider = old.is_floating_point and dtype.itemsize > old.itemsize
            return scalars if is_wider else [self._round(x, dtype) for x in scalars]
        whole = [op("truncate", x) for x in scalars] if old.is_floating_point else scalars
        return [self._exact(x, dtype) for x in whole]

    def _round(self, x: Scalar, dtype: torch.dtype, name: str = "") -> Scalar:
        if dtype.is_floating_point:
            return x if dtype is self._dtype else op(_ROUNDINGS[dtype], x)
        # A sum of exact integers is rounded once at most, and whatever needs more checks it.
        is_safe = dtype is torch.int64 and name not in (
            "mul",
            "multiply",
            "square",
            "pow",
            "__pow__",
        )
        return x if is_safe else self._exact(x, dtype)

    def _range_of(self, dtype: torch.dtype) -> tuple[int, int]:
        if dtype is torch.bool:
            return 0, 1
        limits = torch.iinfo(dtype)
        return max(limits.min, -self._exact_up_to), min(limits.max, self._exact_up_to)

    def _exact(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        low, high = self._range_of(dtype)
        name, _, fault = self._code.instructions[x.place]
        if (name, fault, dtype) == ("check", INEXACT, torch.int64):
            return x
        return op("check", x, low, high, detail=INEXACT)


def _indices_of(node: Node) -> tuple[Ref, list[Any]] | None:
    """Return the table and the indices of a node that looks something up."""
    if node.name == "__getitem__":
        table, index = node.args
        return table, list(index) if type(index) is tuple else [index]
    if node.name == "embedding" and node.function is torch.nn.functional.embedding:
        options = (node.kwargs.get(x) for x in ("padding_idx", "max_norm"))
        is_plain = all(x is None for x in options) and len(node.args) == 2
        if is_plain and not (node.kwargs.get("scale_grad_by_freq") or node.kwargs.get("sparse")):
            return node.args[1], [node.args[0]]
    return None
