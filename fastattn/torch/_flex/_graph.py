"""What a `mask_mod` or `score_mod` did when it was traced: operations on numbered values.

The first values are the function's arguments. Each other one is a tensor that it read, or a result
of a node. Numbers that it read are constants in the nodes, so a graph reads no Python object.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _private

#: The arguments that a value depends on are a set of these bits.
BATCH, HEAD, QUERY, KEY, SCORE = (1 << bit for bit in range(5))

# Operations that have no pole, and do not overflow on numbers of an ordinary size.
_BOUNDED = frozenset(
    ("add", "sub", "__rsub__", "mul", "neg", "abs", "tanh", "sigmoid", "clamp", "__getitem__")
)


@dataclass(slots=True)
class Ref:
    """Stands for a value among a node's arguments."""

    number: int


class Node(NamedTuple):
    """One call of a PyTorch function."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[int]  # the numbers of the `Ref`s in `args` and `kwargs`
    sources: list[int]  # those of them whose values count, and not only their types and shapes
    results: list[int]  # the numbers of the tensors that it returned
    has_grad: bool  # False under `no_grad`
    autocast: torch.dtype | None

    @property
    def name(self) -> str:
        """The function's name, if it is one of PyTorch's own."""
        module = getattr(self.function, "__module__", None) or "torch"
        is_own = module.partition(".")[0] == "torch" and not _private.is_custom_operator(
            self.function
        )
        return getattr(self.function, "__name__", "") if is_own else ""

    @property
    def title(self) -> str:
        """What to call it in a message."""
        is_class = self.args and isinstance(self.args[0], type)  # an `autograd.Function`
        function = self.args[0] if is_class else self.function
        return getattr(function, "__name__", type(function).__name__)

    @property
    def writes(self) -> bool:
        """Whether it changes an operand."""
        return writes(self.name, self.kwargs)

    def arguments(self, values: dict[int, Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return `args` and `kwargs`, with a tensor for each `Ref`."""
        return _fill(self.args, values), {key: _fill(x, values) for key, x in self.kwargs.items()}


@dataclass
class Graph:
    """Called under `vmap`, it does what the function did, whatever has been rebound since."""

    nodes: list[Node]
    tensors: dict[int, Tensor]  # what the function read, by number
    depends: list[int]  # for each value
    examples: list[Tensor]  # for each value, one of its type and shape
    output: int
    #: Equal for two graphs that do the same to their tensors, unless they are opaque.
    signature: list[Any]
    #: Whether a node runs the caller's code, which may read what the tracer did not see.
    is_opaque: bool
    has_numbers: bool  # among its constants

    def reads(self, argument: int) -> bool:
        """Tell whether the result may depend on an argument."""
        # Every node counts, since one may write to a view of the result.
        numbers = [self.output, *(n for node in self.nodes for n in node.results or node.operands)]
        return any(self.depends[n] & argument for n in numbers)

    @functools.cached_property
    def stays_finite(self) -> bool:
        """Whether every value and slope is finite at every pair that has a finite score."""
        for node in self.nodes:
            name = node.name
            numbers = [x for x in (*node.args, *node.kwargs.values()) if type(x) in (int, float)]
            is_bounded = name in _BOUNDED or (
                name == "div" and any(numbers) and node.args[-1] in numbers
            )
            if not is_bounded or not all(map(math.isfinite, numbers)):
                return False
        with torch.no_grad(), _private.unwatched():
            tensors = [x for x in self.tensors.values() if x.is_floating_point()]
            return all(x.dtype != torch.float16 and math.isfinite(x.sum()) for x in tensors)

    def __call__(self, *arguments: Tensor) -> Any:
        values = dict(enumerate(arguments)) | self.tensors
        for node, spent in zip(self.nodes, self._spent, strict=True):
            values.update(zip(node.results, tensors_in(_run(node, values)), strict=True))
            for number in spent:
                del values[number]
        return values[self.output]

    @functools.cached_property
    def _spent(self) -> list[list[int]]:
        """For each node, the values that no later one needs. Each may be as large as a block."""
        last = {n: i for i, node in enumerate(self.nodes) for n in node.operands + node.results}
        spent: list[list[int]] = [[] for _ in self.nodes]
        for number in last.keys() - {self.output}:
            spent[last[number]].append(number)
        return spent


def _run(node: Node, values: dict[int, Tensor]) -> Any:
    args, kwargs = node.arguments(values)
    if not node.autocast and (node.has_grad or not torch.is_grad_enabled()):
        return apply(node.function, args, kwargs)
    with contextlib.ExitStack() as modes:
        if not node.has_grad:
            modes.enter_context(torch.no_grad())
        if node.autocast:
            modes.enter_context(torch.autocast("cpu", node.autocast))
        return apply(node.function, args, kwargs)


def apply(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a PyTorch function, but make ``table[i]`` gather.

    PyTorch would ask a scalar `i` for the value that `vmap` hides.
    """
    if function is Tensor.__getitem__:
        table, index = args
        items = index if isinstance(index, (tuple, list)) else (index,)
        if all(isinstance(x, Tensor) or type(x) is int for x in items):
            indices = [torch.tensor(x, device="cpu") if type(x) is int else x for x in items]
            return torch.ops.aten.index.Tensor(table, indices)
    return function(*args, **kwargs)


def writes(name: str, kwargs: dict[str, Any]) -> bool:
    """Tell whether a call of PyTorch's function of this name changes a tensor."""
    if name in ("__setitem__", "__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"):
        return True
    return (
        (name[-1:] == "_" and name[-2:] != "__") or "out" in kwargs or bool(kwargs.get("inplace"))
    )


def _fill(x: Any, values: dict[int, Tensor]) -> Any:
    if type(x) is Ref:
        return values[x.number]
    if type(x) in (tuple, list):
        return type(x)(_fill(item, values) for item in x)
    return slice(*_fill((x.start, x.stop, x.step), values)) if type(x) is slice else x


def tensors_in(result: object) -> Iterator[Tensor]:
    """Yield the tensors that a function returned."""
    if isinstance(result, Tensor):
        yield result
    elif isinstance(result, tuple | list):
        for item in result:
            yield from tensors_in(item)
