"""Runs a `mask_mod` or `score_mod` once, on stand-ins for one pair, and records what it does.

An operation on a stand-in, or on what came of one, is a node. Any other simply runs, as part of the
caller's program, and its result is a tensor or a number that the function read.

The stand-ins are batched, as under `vmap`. So PyTorch refuses what would make the trace depend on
their values, such as ``if i > j``, and a value that was made unseen can be told from a constant.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _private
from ._evaluate import Mod, apply, one_value, without_autocast
from ._graph import BATCH, HEAD, KEY, QUERY, SCORE, Graph, Node, Ref, tensors_in

_NUMBERS = frozenset((bool, int, float, complex))
_IMMUTABLE = (str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
# Their first operand gives only a type and a shape.
_FACTORIES = frozenset(
    ("new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like", "full_like")
)
_WRITERS = frozenset(("__setitem__", "__iand__", "__ior__", "__ixor__"))  # and names like `add_`


def trace_mask_mod(mask_mod: Mod) -> Graph:
    """Return the graph of ``mask_mod(b, h, q_idx, kv_idx)``."""
    with torch.no_grad():
        return _trace("mask_mod", mask_mod, {})


def trace_score_mod(score_mod: Mod, dtype: torch.dtype, device: torch.device) -> Graph:
    """Return the graph of ``score_mod(score, b, h, q_idx, kv_idx)``, for such scores."""
    return _trace("score_mod", score_mod, {SCORE: torch.zeros(1, dtype=dtype, device=device)})


def _trace(name: str, mod: Mod, first: dict[int, Tensor]) -> Graph:
    zero = torch.zeros(1, dtype=torch.int64, device="cpu")
    arguments = first | {BATCH: zero, HEAD: zero, QUERY: zero, KEY: zero}
    level = _private.enter_vmap(1, "error")
    try:
        stand_ins = [_private.add_batch_dim(x, 0, level) for x in arguments.values()]
        tracer = _Tracer(stand_ins, list(arguments), level)
        with without_autocast(), tracer:
            result = mod(*stand_ins)
        output = tracer.number(one_value(name, result))
    finally:
        _private.exit_vmap()
    if tracer.has_gap:
        return _as_one_node(mod, list(arguments))
    tracer.signature.append(output)
    parts = tracer.nodes, tracer.tensors, tracer.depends, output, tracer.signature
    return Graph(*parts, tracer.is_opaque, tracer.has_numbers)


def _as_one_node(mod: Mod, depends: list[int]) -> Graph:
    """Serve a function that does some of its work unseen, as in TorchScript or a nested `vmap`."""
    count = len(depends)
    operands = list(range(count))
    node = Node(mod, tuple(map(Ref, operands)), {}, operands, [count], True, None)
    return Graph([node], {}, [*depends, sum(depends)], count, [], True, True)


class _Tracer(TorchFunctionMode):
    """Collects the parts of a `Graph`."""

    def __init__(self, stand_ins: list[Tensor], depends: list[int], level: int) -> None:
        self.nodes: list[Node] = []
        self.tensors: dict[int, Tensor] = {}
        self.depends = depends
        self.signature: list[Any] = []
        self.is_opaque = self.has_numbers = self.has_gap = False
        self._level = level
        self._values = list(stand_ins)  # by number. Holding them keeps their ids apart.
        self._numbers = {id(x): number for number, x in enumerate(stand_ins)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not (self._varies(args) or (kwargs and self._varies(tuple(kwargs.values())))):
            if name in _WRITERS or (name[-1:] == "_" and name[-2:] != "__") or "out" in kwargs:
                self._copy_before_write(kwargs.get("out", args[:1]))
            return func(*args, **kwargs)
        if name == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute  # such as `dtype`

        operands: list[int] = []
        node = Node(
            func,
            self._freeze(args, operands),
            {key: self._freeze(x, operands) for key, x in kwargs.items()},
            operands,
            [],
            torch.is_grad_enabled(),
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
        )
        try:
            result = apply(func, args, kwargs)
        except (IndexError, RuntimeError) as error:
            result = self._run_on_other_values(node, error)
        self._record(node, name, result)
        return result

    def _varies(self, items: Any) -> bool:
        for x in items:
            if isinstance(x, Tensor):
                if _private.transform_level(x) >= self._level:
                    return True
            elif isinstance(x, tuple | list) and self._varies(x):
                return True
        return False

    def number(self, x: Tensor) -> int:
        """Return the number of a value, which is new if it is a tensor that the function read."""
        number = self._numbers.get(id(x))
        if number is None:
            self.has_gap |= _private.transform_level(x) >= self._level
            number = self._add(x, 0)
            self.tensors[number] = x
        return number

    def _add(self, x: Tensor, depends: int) -> int:
        number = self._numbers[id(x)] = len(self._values)
        self._values.append(x)
        self.depends.append(depends)
        return number

    def _freeze(self, x: Any, operands: list[int]) -> Any:
        """Return an argument as a node holds it, and add it to the signature."""
        kind = type(x)
        if isinstance(x, Tensor):
            operands.append(number := self.number(x))
            self.signature.append(number)
            return Ref(number)
        if kind in (tuple, list, torch.Size):
            self.signature += kind, len(x)
            items = [self._freeze(item, operands) for item in x]
            return items if kind is list else tuple(items)
        if kind is slice:
            self.signature.append(slice)
            return slice(*self._freeze((x.start, x.stop, x.step), operands))
        if kind in _NUMBERS or isinstance(x, np.generic):
            self.has_numbers = True
        elif not isinstance(x, _IMMUTABLE):
            self.is_opaque = True  # an `autograd.Function` is such an argument
            return x.copy() if kind is np.ndarray else x
        self.signature.append(repr(x))  # `==` would take 1 for 1.0, and no NaN for another
        return x

    def _run_on_other_values(self, node: Node, error: Exception) -> Any:
        """The stand-ins' pair may be hidden, and index out of range or divide by zero there."""
        for fill in torch.zeros_like, torch.ones_like:
            values = {n: fill(self._values[n]) for n in node.operands if n not in self.tensors}
            try:
                return apply(node.function, *node.arguments(self.tensors | values))
            except (IndexError, RuntimeError):
                continue
        raise error

    def _record(self, node: Node, name: str, result: object) -> None:
        depends = 0
        for number in node.operands[name in _FACTORIES :]:
            depends |= self.depends[number]
        for x in (result,) if type(result) is Tensor else tensors_in(result):
            node.results.append(self._add(x, depends))
        self.signature += node.function, node.autocast, *node.kwargs, getattr(result, "dtype", None)
        if node.results or result is None:  # and not a fact such as `dim()`
            self.nodes.append(node)
            self.is_opaque |= _private.is_custom_operator(node.function)

    def _copy_before_write(self, targets: object) -> None:
        """Keep what the nodes have read of a tensor that the function goes on to change."""
        for target in tensors_in(targets):
            for number, x in self.tensors.items():
                if _private.share_memory(x, target):
                    self.tensors[number] = x.clone()
                    self._numbers.pop(id(x), None)
