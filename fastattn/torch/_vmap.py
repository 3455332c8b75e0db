"""The operators under `torch.vmap`: the mapped axis becomes one more batch axis of one call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .._options import ARRAY_AXES
from ._bypass import is_tensor
from ._kernel import LEARNED, Options
from ._private import add_batch_dim, below_vmap, unwrap_batched, vmap_level_and_size
from ._schema import BACKWARD, FORWARD, flatten, of_backward, of_forward

# How many axes each option has after the batch axes.
_TAILS = ARRAY_AXES | dict.fromkeys(("by_column", "mask_rows", "mask_starts", "mask_ends"), 3)


def as_kernel(operator: Any, rule: Callable[[Sequence[_Input]], Any]) -> Callable[..., Any]:
    """Do what `torch.library.register_vmap` does, which takes 0.3 ms to walk these arguments."""

    def kernel(*arguments: Any) -> Any:
        level, count = vmap_level_and_size()
        bare = [unwrap_batched(x, level) if is_tensor(x) else (x, None) for x in arguments]
        inputs = [_Input(x, axis, count) for x, axis in bare]
        with below_vmap():
            if not any(x.is_mapped for x in inputs):
                return operator(*arguments)
            results, axes = rule(inputs)
        pairs = zip(results, axes, strict=True)
        return tuple(x if x is None else add_batch_dim(x, i, level) for x, i in pairs)

    return kernel


def forward(inputs: Sequence[_Input]) -> Any:
    """Return the forward operator's results, and the mapped axis of each."""
    q, k, v, *rest = inputs
    options, own = of_forward([x if is_tensor(x.value) else x.value for x in rest])
    seed = options.get("seed")
    # With one seed for all, each entry must drop what it would alone.
    if (seed and not seed.is_mapped) or not _can_fold(q, k, v, options):
        return _one_by_one(FORWARD, inputs)
    if seed:
        options["seed"] = seed.value[0]
    if "cu_seqlens_q" in options:
        packed = [x.among_heads(2) for x in (q, k, v)]
        results = FORWARD(*packed, *flatten(_fold_packed(options, q.shape[1]), *own))
        return tuple(x.unflatten(1, (q.count, q.shape[1])) for x in results), (1, 1, 1)

    call = _Call(q, k, v, options)
    operands = call.operand(q, True), call.operand(k, False), call.operand(v, False)
    results = FORWARD(*operands, *flatten(call.options(), *own))
    return tuple(x.squeeze(call.head_axis) if call.is_headless else x for x in results), (0, 0, 0)


def backward(inputs: Sequence[_Input]) -> Any:
    """Return the backward operator's results, and the mapped axis of each."""
    q, k, v, *rest = inputs
    options, own = of_backward([x if is_tensor(x.value) else x.value for x in rest])
    if any(name in options for name in ("seed", "by_column", "cu_seqlens_q")):
        return _one_by_one(BACKWARD, inputs)

    # Each entry has gradients of its own, also for the inputs that all share.
    call = _Call(q, k, v, options)
    *by_row, wanted, twice = own
    by_row = [x and x.for_each() for x in by_row]
    if call.is_headless:
        by_row = [x if x is None else x.unsqueeze(call.head_axis) for x in by_row]
    operands = [call.operand(x, True) for x in (q, k, v)]
    results = BACKWARD(*operands, *flatten(call.options(LEARNED), *by_row, wanted, twice))
    sources: tuple[Any, ...] = q, k, v, options.get("bias"), options.get("sinks")
    pairs = zip(results, sources, strict=True)
    return _mapped([d if d is None else d.reshape(x.count, *x.shape) for d, x in pairs])


class _Input:
    """An argument, with its mapped axis first if it has one."""

    def __init__(self, value: Any, axis: Any, count: int) -> None:
        self.is_mapped = axis is not None
        self.value = value.movedim(axis, 0) if axis else value
        self.count = count

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one entry."""
        return tuple(self.value.shape[self.is_mapped :])

    def for_each(self, rank: int = 0) -> Tensor:
        """Return the entries along a first axis, each with at least `rank` axes."""
        x: Tensor = self.value if self.is_mapped else self.value.expand(self.count, *self.shape)
        missing = rank + 1 - x.ndim
        return x[(slice(None), *[None] * missing)] if missing > 0 else x

    def among_heads(self, from_end: int) -> Tensor:
        """Return the entries as further heads."""
        return self.for_each().movedim(0, -from_end - 1).flatten(-from_end - 1, -from_end)


class _Call:
    """Gives the inputs of a call that is not packed one more batch axis."""

    def __init__(self, q: _Input, k: _Input, v: _Input, options: Options) -> None:
        rank = max(len(x.shape) for x in (q, k, v))
        self.given = options
        self.batch_axes = max(rank - 3, 0)
        self.is_headless = rank == 2
        self.head_axis = 2 if options.get("layout") == "LHD" else 1  # where there is no batch

    def operand(self, x: _Input, for_each: bool) -> Tensor:
        if not (x.is_mapped or for_each):
            return x.value  # type: ignore[no-any-return]
        if len(x.shape) == 2:
            x = _Input(x.for_each().unsqueeze(self.head_axis), 0, x.count)
        return x.for_each(self.batch_axes + 3)

    def options(self, for_each: Collection[str] = ()) -> Options:
        options = {}
        for name, x in self.given.items():
            if isinstance(x, _Input) and name in _TAILS and (x.is_mapped or name in for_each):
                options[name] = x.for_each(self.batch_axes + _tail(name, self.given))
            else:
                options[name] = x.value if isinstance(x, _Input) else x
        return options


def _tail(name: str, options: Options) -> int:
    return 2 if name == "bias" and options.get("relative") else _TAILS[name]


def _can_fold(q: _Input, k: _Input, v: _Input, options: Options) -> bool:
    """False also for bad shapes that one more axis would hide: alone, an entry is refused."""
    ranks = [len(x.shape) for x in (q, k, v)]
    tensors = {name: x for name, x in options.items() if isinstance(x, _Input) and name != "seed"}
    if "cu_seqlens_q" in options:
        by_head = [tensors.pop(name) for name in ("sinks", "alibi_slopes") if name in tensors]
        return (
            ranks == [3, 3, 3]
            and all(x.shape[-1:] in ((), (1,), q.shape[1:2]) for x in by_head)
            and not any(x.is_mapped for x in tensors.values())
        )
    batch_axes = max(*ranks, 3) - 3
    return min(ranks) >= 2 and all(
        len(x.shape) <= batch_axes + _tail(name, options)
        for name, x in tensors.items()
        if name in _TAILS
    )


def _fold_packed(given: Options, heads: int) -> Options:
    options = {name: x.value if isinstance(x, _Input) else x for name, x in given.items()}
    for name in given.keys() & ("sinks", "alibi_slopes"):
        each = given[name].for_each(1)
        options[name] = _Input(each.expand(*each.shape[:-1], heads), 0, len(each)).among_heads(1)
    return options


def _one_by_one(operator: Any, inputs: Sequence[_Input]) -> Any:
    entries = [
        operator(*[x.value[entry] if x.is_mapped else x.value for x in inputs])
        for entry in range(inputs[0].count)
    ]
    return _mapped([x[0] if x[0] is None else torch.stack(x) for x in zip(*entries, strict=True)])


def _mapped(results: Sequence[Tensor | None]) -> Any:
    return tuple(results), tuple(None if x is None else 0 for x in results)
