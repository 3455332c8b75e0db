"""Runs a `mask_mod` or `score_mod` once, on stand-ins for one pair, and records what it does.

An operation on a stand-in, or on what came of one, is a node. Any other simply runs, as part of the
caller's program, and its result is a tensor or a number that the function read.

The stand-ins are batched, as under `vmap`. So PyTorch refuses what would make the trace depend on
their values, such as ``if i > j``, and a value that was made unseen can be told from a constant.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _private
from ._evaluate import Mod, one_value, without_autocast
from ._graph import BATCH, HEAD, KEY, QUERY, SCORE, Graph, Node, Ref, apply, tensors_in, writes

_NUMBERS = frozenset((bool, int, float, complex))
_IMMUTABLE = (str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
# Their first operand gives only a type and a shape.
_FACTORIES = frozenset(
    ("new_zeros", "new_ones", "new_full", "new_tensor", "zeros_like", "ones_like", "full_like")
)


# Running an operation under `vmap` takes longer than recording it, and only its result's type is
# needed. So that is remembered, by operation, constants, and the operands' types and shapes.
_SCALAR_RESULTS: dict[tuple[Any, ...], torch.dtype] = {}
_MOST_REMEMBERED = 4096


def trace_mask_mod(mask_mod: Mod) -> Graph:
    """Return the graph of ``mask_mod(b, h, q_idx, kv_idx)``."""
    with torch.no_grad():
        return _trace("mask_mod", mask_mod, {})


def trace_score_mod(score_mod: Mod, dtype: torch.dtype, device: torch.device) -> Graph:
    """Return the graph of ``score_mod(score, b, h, q_idx, kv_idx)``, for such scores."""
    return _trace("score_mod", score_mod, {SCORE: _zero(dtype, device)})


@functools.cache
def _zero(dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    with _private.unwatched(), torch.inference_mode(False):
        return torch.zeros(1, dtype=dtype, device=device)


def _trace(name: str, mod: Mod, first: dict[int, Tensor]) -> Graph:
    arguments = first | dict.fromkeys((BATCH, HEAD, QUERY, KEY), _zero(torch.int64))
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
        return _as_one_node(mod, list(arguments), [*stand_ins, result])
    parts = (
        tracer.nodes,
        tracer.tensors,
        tracer.depends,
        tracer.values,
        output,
        [*tracer.signature, output],
    )
    return Graph(*parts, tracer.is_opaque, tracer.has_numbers)


def _as_one_node(mod: Mod, depends: list[int], examples: list[Tensor]) -> Graph:
    """Serve a function that does some of its work unseen, as in TorchScript or a nested `vmap`."""
    count = len(depends)
    operands = list(range(count))
    node = Node(mod, tuple(map(Ref, operands)), {}, operands, operands, [count], True, None)
    return Graph([node], {}, [*depends, sum(depends)], examples, count, [], True, True)


class _Tracer(TorchFunctionMode):
    """Collects the parts of a `Graph`."""

    def __init__(self, stand_ins: list[Tensor], depends: list[int], level: int) -> None:
        self.nodes: list[Node] = []
        self.tensors: dict[int, Tensor] = {}
        self.depends = depends
        self.signature: list[Any] = []
        self.is_opaque = self.has_numbers = self.has_gap = False
        self._level = level
        self.values = list(stand_ins)  # by number. Holding them keeps their ids apart.
        self._numbers = {id(x): number for number, x in enumerate(stand_ins)}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if not (self._varies(args) or self._varies(kwargs.values())):
            if writes(name, kwargs):
                self._copy_before_write(kwargs.get("out", args[:1]))
            return func(*args, **kwargs)
        if name == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute  # such as `dtype`
        return self._record(func, name, args, kwargs)

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        operands: list[int] = []
        outline = [func, autocast, torch.get_default_dtype(), *kwargs]
        frozen = self._freeze(args, operands, outline)
        named = {key: self._freeze(x, operands, outline) for key, x in kwargs.items()}
        sources = operands[:1] if name in ("to", "type_as") else operands[name in _FACTORIES :]
        node = Node(func, frozen, named, operands, sources, [], torch.is_grad_enabled(), autocast)
        key = tuple(outline)
        self.signature += key, tuple(operands)

        if not self.is_opaque and (dtype := _SCALAR_RESULTS.get(key)):
            result = _private.add_batch_dim(_zero(dtype), 0, self._level)
            tensors = [result]
        else:
            result = self._run(node)
            tensors = list(tensors_in(result))
            if result is not None and not self._varies(tensors):
                return func(*args, **kwargs)  # only a type or shape counts, as in `table.to(score)`
            self.has_gap |= not all(self._varies([x]) for x in tensors)
            if type(result) is Tensor and result.is_cpu and not (result.ndim or self.is_opaque):
                if len(_SCALAR_RESULTS) >= _MOST_REMEMBERED:
                    _SCALAR_RESULTS.clear()
                _SCALAR_RESULTS[key] = result.dtype

        depends = 0
        for number in sources:
            depends |= self.depends[number]
        for x in tensors:
            node.results.append(self._add(x, depends))
        self.nodes.append(node)
        return result

    def _run(self, node: Node) -> Any:
        """Return a result of the right types and shapes. Its values mean nothing."""
        self.is_opaque |= _private.is_custom_operator(node.function)
        errors = []
        # A checkpoint must not see these operations, which its repeat may skip.
        with torch.no_grad(), _private.without_dispatch_modes():
            # The stand-ins' pair may be hidden, and index out of range or divide by zero there.
            for fill in torch.clone, torch.zeros_like, torch.ones_like:
                values = {n: fill(self.values[n]) for n in node.operands if n not in self.tensors}
                try:
                    return apply(node.function, *node.arguments(self.tensors | values))
                except (IndexError, RuntimeError) as error:
                    errors.append(error)
        raise errors[0]

    def _varies(self, items: Any) -> bool:
        for x in items:
            if isinstance(x, (tuple, list)):
                if self._varies(x):
                    return True
            elif isinstance(x, Tensor) and _private.transform_level(x) >= self._level:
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
        number = self._numbers[id(x)] = len(self.values)
        self.values.append(x)
        self.depends.append(depends)
        return number

    def _freeze(self, x: Any, operands: list[int], outline: list[Any]) -> Any:
        """Return an argument as a node holds it, and describe it in `outline`."""
        kind = type(x)
        if kind in _NUMBERS:
            self.has_numbers = True
        elif isinstance(x, (tuple, list)):
            outline += kind, len(x)
            items = [self._freeze(item, operands, outline) for item in x]
            return items if kind is list else tuple(items)
        elif isinstance(x, Tensor):
            operands.append(number := self.number(x))
            outline += x.dtype, x.shape, x.is_cpu, number in self.tensors
            return Ref(number)
        elif kind is slice:
            outline.append(slice)
            return slice(*self._freeze((x.start, x.stop, x.step), operands, outline))
        elif isinstance(x, np.generic):
            self.has_numbers = True
        elif not isinstance(x, _IMMUTABLE):
            self.is_opaque = True  # an `autograd.Function` is such an argument
            return x.copy() if kind is np.ndarray else x
        outline.append(repr(x))  # `==` would take 1 for 1.0, and no NaN for another
        return x

    def _copy_before_write(self, targets: object) -> None:
        """Keep what the nodes have read of a tensor that the function goes on to change."""
        for target in tensors_in(targets):
            for number, x in self.tensors.items():
                if _private.share_memory(x, target):
                    self.tensors[number] = x.clone()
                    self._numbers.pop(id(x), None)
