"""The gradients of attention. Calls by way of the dispatcher and calls that bypass it share them.

Both routes thus save the same tensors, and a checkpoint may repeat a call by the other.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, empty_like

from . import _kernel, _plain, _schema
from ._bypass import are_plain, has_tangent, is_tensor, is_watched
from ._kernel import FUSED, LEARNED, UNFUSED, Options
from ._private import bare_apply

#: Has the arguments and results of `_kernel.forward_for_training`.
Run = Callable[..., tuple[Tensor, Tensor | None, Tensor]]

# What PyTorch's own attention has no further use for, and so lets a program change before the
# backward pass, or make under `inference_mode`. The drop-in has to copy it.
_COPIED = {FUSED: ("mask",), UNFUSED: ("mask", "bias")}


def is_needed(q: Tensor, k: Tensor, v: Tensor, options: Options) -> bool:
    """Whether a call has to be recorded for a backward pass."""
    if not torch.is_grad_enabled():
        return False
    if q.requires_grad or k.requires_grad or v.requires_grad:
        return True
    for name in options:  # noqa: SIM110 (a generator takes longer)
        if name in LEARNED and options[name].requires_grad:
            return True
    return False


def record(
    run: Run,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    order: str,
    count: int,
    rounded: bool = True,
) -> Any:
    """Return the result, or the first `count` of it, lse and stats, as part of autograd's graph."""
    if order == UNFUSED:
        q, k, v = _copy(q), _copy(k), _copy(v)
    for name in _COPIED.get(order, ()):
        if name in options:
            options = {**options, name: _copy(options[name])}
    learned = map(options.get, LEARNED) if "bias" in options or "sinks" in options else ()
    call = run, options, order, count, rounded
    return _apply(call, q, k, v, *learned)


def _copy(x: Tensor) -> Tensor:
    """Copy, without expanding the broadcast axes unless each element needs its own gradient."""
    if x.requires_grad or 0 not in x.stride():
        return x.clone(memory_format=torch.contiguous_format)
    return unbroadcast(x).clone().expand(x.shape)


def unbroadcast(x: Tensor) -> Tensor:
    """Return a view of `x` in which every axis that is broadcast has size 1."""
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]


class Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Any, q: Tensor, k: Tensor, v: Tensor, *learned: Any) -> Any:
        run, options, order, count, rounded = call
        sums, lse, stats = run(q, k, v, options, order, count > 1)
        # The backward pass takes differences with the result, in which rounding it would show.
        out = sums
        if order == UNFUSED or (rounded and q.itemsize == 2):
            out = sums.to(_kernel.result_type(q, k, v) if rounded else sums.dtype, copy=True)

        if options and (names := sorted([name for name, x in options.items() if is_tensor(x)])):
            ctx.save_for_backward(q, k, v, sums, stats, *[options[name] for name in names])
            ctx.call = {**options, **dict.fromkeys(names)}, names, order
        else:
            ctx.save_for_backward(q, k, v, sums, stats)
            ctx.call = options, (), order
        if count == 1:
            return out
        ctx.set_materialize_grads(False)
        if count == 2:
            return out, lse
        ctx.mark_non_differentiable(stats)
        return out, lse, stats

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None = None, _: Any = None) -> Any:
        saved = ctx.saved_tensors
        q, k, v, out, stats = saved[:5]
        options, names, order = ctx.call
        if names:
            options = {**options, **dict(zip(names, saved[5:], strict=True))}
        if d_out is None:
            d_out = out.new_zeros(()).expand_as(out)
        wanted = ctx.needs_input_grad[1:]

        # With gradients enabled, the operator records the node for a second derivative.
        if not (torch.is_grad_enabled() or is_watched()) and are_plain((d_out, d_lse, *saved)):
            gradients: list[Tensor | None] = [None] * 6
            for i, x in enumerate((q, k, v, *map(options.get, LEARNED)) if names else (q, k, v)):
                if x is not None and wanted[i]:
                    gradients[i] = empty_like(x)
            _kernel.backward(q, k, v, options, out, stats, d_out, d_lse, gradients)
        elif has_tangent(d_out) or (d_lse is not None and has_tangent(d_lse)):
            _refuse_unless(order in _COPIED)
            gradients = _plain.gradients(q, k, v, options, d_out, wanted)
        else:
            own = out, stats, d_out, d_lse, wanted, order in _COPIED
            gradients = _by_operator(q, k, v, options, *own)
        return None, *gradients[: len(wanted)]


# No call that gets here is under `torch.func`.
_apply = bare_apply(Attention)


def _by_operator(q: Tensor, k: Tensor, v: Tensor, options: Options, *own: Any) -> list[Any]:
    out, stats, d_out, d_lse, wanted, twice = own
    of_q, of_k, of_v, of_bias, of_sinks, of_columns = (*wanted, False, False, False)[:6]
    five = [of_q, of_k, of_v, of_bias or of_columns, of_sinks]
    arguments = _schema.flatten(options, out.detach(), stats, d_out, d_lse, five, twice)
    gradients: list[Any] = [*_schema.BACKWARD(q, k, v, *arguments), None]
    if "by_column" in options and five[3]:
        gradients[3], gradients[5] = split_grid(gradients[3], options)
    return gradients


def split_grid(flat: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Return the two gradients of a `GridBias`, which the operator holds in one tensor."""
    by_row, by_column = options["bias"], options["by_column"]
    cut = by_row.numel()
    return flat[:cut].view(by_row.shape), flat[cut:].view(by_column.shape)


class AttentionGradients(torch.autograd.Function):
    """The backward pass as part of a graph. Only its own backward pass builds L x S arrays."""

    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: Tensor | None) -> Any:
        """The inputs are q, k, v, bias and d_out, and then any others that may need gradients."""
        run, options, ctx.twice = call
        ctx.save_for_backward(*inputs[:5], options.get("mask"), options.get("seed"))
        ctx.scalars = {name: x for name, x in options.items() if not isinstance(x, Tensor)}
        ctx.set_materialize_grads(False)
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *d_gradients: Tensor | None) -> Any:
        _refuse_unless(ctx.twice)
        *inputs, mask, seed = ctx.saved_tensors
        needed = ctx.needs_input_grad[1:]
        goes_on = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views tell the inputs apart where one tensor is several of them.
            q, k, v, bias, d_out = inputs = [x if x is None else x.view_as(x) for x in inputs]
            tensors = {"bias": bias, "mask": mask, "seed": seed}
            options = ctx.scalars | {name: x for name, x in tensors.items() if x is not None}
            wanted = [x is not None for x in d_gradients[:4]]
            first = _plain.gradients(q, k, v, options, d_out, wanted)
            second = _plain.pull_back(first, d_gradients, inputs, needed, goes_on)
        return None, *second, *[None] * (len(needed) - len(second))


record_gradients = bare_apply(AttentionGradients)


def _refuse_unless(twice: bool) -> None:
    if not twice:
        raise NotImplementedError(
            "fastattn.torch.attention has no second derivative. In a Transformers model, use "
            'attn_implementation="eager"; elsewhere, fastattn.torch.scaled_dot_product_attention'
        )
