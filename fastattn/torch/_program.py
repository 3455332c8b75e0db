"""Attention with a score program, which the kernels interpret: see csrc/program/.

The operator cannot carry a program, so these calls go straight to the core: ask `can_run` first.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _core
from . import _kernel, _private, _structure
from ._bypass import are_plain, is_transformed
from ._dispatch import autocast, with_seed
from ._kernel import Options, result_type, sums_type

#: An operation's name, the numbers of its operands, and its table or its number.
Instruction = tuple[str, tuple[int, ...], float]

#: What a "check" reports, when a kept pair fails it.
OUT_OF_RANGE, DIVIDED_BY_ZERO, INEXACT = 1, 2, 4

# A table's gradient is summed apart for each head and batch entry, so that their tasks need not
# wait for each other, if it has at most this many numbers for each token.
_SMALL_TABLE = 8


class Table(NamedTuple):
    """It broadcasts to ``(B, H, L, S, slots)``, or by distance to ``(B, H, 1, L + S - 1, slots)``.

    The distance of query `i` and key `j` is at ``j - i + L - 1``.
    """

    values: Tensor
    by_distance: bool = False


class InexactError(ArithmeticError):
    """A kept pair has an integer that the type of the sums cannot hold."""


def can_run(*tensors: Tensor | None) -> bool:
    """Tell whether these are plain tensors, and nothing is recording or transforming the call."""
    if torch.compiler.is_compiling() or _private.is_jit_tracing() or is_transformed():
        return False
    return not _private.is_tracing_by_mode() and bool(are_plain(tensors))


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    instructions: Sequence[Instruction],
    tables: Sequence[Table],
    options: Options,
    order: str = "contiguous",
) -> tuple[Tensor, Tensor]:
    """Return the result and the log-sum-exp, for `(B, H, L, D)` inputs that autocast has seen."""
    if not isinstance(options.get("mask", q), Tensor):
        options = _structure.take_apart(options)
    options = with_seed(options)
    dtype = sums_type(result_type(q, k, v))
    gathered = {table for name, _, table in instructions if name == "gather"}
    values = [x.to(dtype) if n in gathered else x for n, (x, _) in enumerate(tables)]
    call = _Call(instructions, [x.by_distance for x in tables], options, order)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v, *values)):
        return _Attention.apply(call, q, k, v, *values)  # type: ignore[no-any-return, no-untyped-call]
    out = _kernel.new_result(q, k, v, options, order)
    lse = _kernel.new_sums(out)
    call.forward(q, k, v, values, out, lse, None)
    return out, lse


class _Call(NamedTuple):
    instructions: Sequence[Instruction]
    by_distance: list[bool]
    options: Options
    order: str

    def program(self, values: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> Any:
        lent = [x if x is None else _core.borrow(x) for x in gradients]
        tables = zip(map(_core.borrow, values), lent, self.by_distance, strict=True)
        return _core.Program(self.instructions, tables)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, values: Sequence[Tensor], *to: Any) -> None:
        program = self.program(values, [None] * len(values))
        _kernel.forward(q, k, v, self.options | {"program": program}, *to)
        if program.faults & INEXACT:
            raise InexactError
        if program.faults & DIVIDED_BY_ZERO:
            raise RuntimeError(
                "ZeroDivisionError: score_mod divides an integer by 0 at a kept pair"
            )
        if program.faults & OUT_OF_RANGE:
            raise IndexError("score_mod has an index that is out of bounds at a kept pair")


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor, *values: Tensor) -> Any:
        sums = _kernel.new_result(q, k, v, call.options, call.order, True)
        lse, stats = _kernel.new_sums(sums), _kernel.new_sums(sums, 2)
        call.forward(q, k, v, values, sums, lse, stats)
        ctx.names = [name for name, x in call.options.items() if isinstance(x, Tensor)]
        ctx.save_for_backward(q, k, v, sums, stats, *values, *map(call.options.get, ctx.names))
        ctx.call = call._replace(options=call.options | dict.fromkeys(ctx.names))
        ctx.set_materialize_grads(False)
        return sums.to(result_type(q, k, v)), lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        q, k, v, out, stats, *rest = ctx.saved_tensors
        count = len(ctx.call.by_distance)
        call = ctx.call._replace(
            options=ctx.call.options | dict(zip(ctx.names, rest[count:], strict=True))
        )
        d_out = out.new_zeros(()).expand_as(out) if d_out is None else d_out
        own = call, ctx.needs_input_grad[1:], out.detach(), stats

        def pull_back(*slopes: Tensor | None) -> Any:
            return _Gradients.apply(*own, *slopes, q, k, v, *rest[:count])  # type: ignore[no-untyped-call]

        return None, *_private.for_each_batched_gradient(pull_back, d_out, d_lse)


class _Gradients(torch.autograd.Function):
    """A function of its own, so that a second derivative is refused, and not taken for 0."""

    @staticmethod
    def forward(_: Any, call: _Call, wanted: Any, out: Tensor, stats: Tensor, *tensors: Any) -> Any:
        resolved: list[Any] = [x if x is None else x.resolve_neg() for x in tensors]
        d_out, d_lse, q, k, v, *values = resolved
        if not are_plain((d_out, d_lse)):
            raise NotImplementedError("a score program's backward pass needs plain CPU gradients")
        ours = [torch.empty_like(x) if w else None for x, w in zip((q, k, v), wanted, strict=False)]
        tokens = q.shape[2] + k.shape[2]
        sums = [
            _new_sums(x, out, tokens) if w else None
            for x, w in zip(values, wanted[3:], strict=True)
        ]
        options = call.options | {"program": call.program(values, sums)}
        _kernel.backward(q, k, v, options, out, stats, d_out, d_lse, [*ours, None, None, None])
        pairs = zip(sums, values, strict=True)
        return *ours, *(d if d is None else d.sum_to_size(x.shape).to(x.dtype) for d, x in pairs)

    @staticmethod
    def backward(*_: Any) -> Any:
        raise NotImplementedError("attention with a score program has no second derivative")


def _new_sums(table: Tensor, out: Tensor, tokens: int) -> Tensor:
    """Allocate what the kernels add a table's gradient to."""
    if table.shape[2:].numel() > _SMALL_TABLE * tokens:
        return out.new_empty(table.shape)
    return out.new_empty((*out.shape[:2], *table.shape[2:]), dtype=torch.float64)


def disentangled(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    c2p: Tensor | None,
    p2c: Tensor | None,
    c2p_slots: Tensor | None,
    p2c_slots: Tensor | None,
    options: Options,
    order: str = "contiguous",
) -> Tensor:
    """Compute DeBERTa's attention, which adds two terms to each scaled score.

    They are ``c2p[b, h, i, c2p_slots[d]]`` and ``p2c[b, h, j, p2c_slots[d]]``, where
    ``d = j - i + L - 1``. Either may be left out.
    """
    if torch.is_autocast_enabled("cpu"):
        q, k, v = autocast(q), autocast(k), autocast(v)
    code: list[Instruction] = [("score", (), 0)]
    tables: list[Table] = []
    for terms, slots, missing_axis in (c2p, c2p_slots, 3), (p2c, p2c_slots, 2):
        if terms is not None and slots is not None:
            n = len(code)
            code += ("load", (), len(tables)), ("gather", (n,), len(tables) + 1)
            code.append(("add", (n - 1, n + 1), 0))
            tables.append(Table(slots.float().reshape(1, 1, 1, -1, 1), by_distance=True))
            tables.append(Table(terms.unsqueeze(missing_axis)))
    return attend(q, k, v, code, tables, options, order)[0]
