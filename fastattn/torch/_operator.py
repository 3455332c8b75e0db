"""The custom operators, through which `torch.compile`, tracers and modes see the kernels."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import _core
from .._mask import Mask
from . import _autograd, _kernel, _plain, _vmap
from ._bypass import PLAIN_TYPES, has_tangent, is_exporting_onnx
from ._kernel import Options
from ._private import below_autograd, hide_from_compiler
from ._schema import (
    BACKWARD,
    DENSE_MASK,
    FORWARD,
    INFERENCE,
    LIBRARY,
    TRAINING,
    flatten,
    of_backward,
    of_forward,
)

_Results = tuple[Tensor, Tensor, Tensor]


def call(q: Tensor, k: Tensor, v: Tensor, options: Options, order: str) -> _Results:
    """Return the result and the log-sum-exp, by way of the dispatcher, and a tensor to ignore."""
    return FORWARD(q, k, v, *flatten(options, order, INFERENCE))  # type: ignore[no-any-return]


def _new_results(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str, mode: str | None
) -> _Results:
    out = _kernel.new_result(q, k, v, options, order, mode == TRAINING)
    return out, _kernel.new_sums(out), _kernel.new_sums(out, 0 if mode == INFERENCE else 2)


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> _Results:
    options, (order, mode) = of_forward(rest)
    out, lse, stats = _new_results(q, k, v, options, order, mode)
    _kernel.forward(q, k, v, options, out, lse, None if mode == INFERENCE else stats)
    return out, lse, stats


def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> _Results:
    options, (order, mode) = of_forward(rest)
    _core.check_options({name: x for name, x in options.items() if type(x) in (str, float)})
    return _new_results(q, k, v, options, order, mode)


def _forward_with_autograd(keys: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    """Only here is it known whether gradients are needed: one saved graph may run either way."""
    options, (order, mode) = of_forward(rest)
    if mode == INFERENCE and is_exporting_onnx():
        out, lse = _plain.for_onnx(q, k, v, options)
        return out, lse, _kernel.new_sums(out, 0)
    if any(isinstance(x, Tensor) and has_tangent(x) for x in (q, k, v, *options.values())):
        raise NotImplementedError("an input has a tangent, and fastattn has no forward-mode AD")
    if not _autograd.is_needed(q, k, v, options):
        return below_autograd(FORWARD, keys, q, k, v, *rest)

    def run(q: Tensor, k: Tensor, v: Tensor, options: Options, order: str, _: bool) -> Any:
        return below_autograd(FORWARD, keys, q, k, v, *flatten(options, order, TRAINING))

    return _autograd.record(run, q, k, v, options, order, 3, rounded=mode != TRAINING)


def _new_gradients(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Any, ...]:
    options, (out, *_, wanted, _) = of_backward(rest)
    inputs: list[Any] = [q, k, v, options.get("bias"), options.get("sinks")]
    if "by_column" in options:
        size = options["bias"].numel() + options["by_column"].numel()
        inputs[3] = out.new_empty(size, dtype=_kernel.sums_type(out.dtype))
    pairs = zip(inputs, wanted, strict=True)
    return tuple(torch.empty_like(x) if is_wanted else None for x, is_wanted in pairs)


def _backward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Any, ...]:
    options, (out, stats, d_out, d_lse, wanted, _) = of_backward(rest)
    results = _new_gradients(q, k, v, *rest)
    gradients = [*results, None]
    if "by_column" in options and wanted[3]:
        gradients[3], gradients[5] = _autograd.split_grid(results[3], options)
    _kernel.backward(q, k, v, options, out, stats, d_out, d_lse, gradients)
    return results


def _backward_with_autograd(keys: Any, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    options, (out, _, d_out, d_lse, _, twice) = of_backward(rest)
    others = options.get("sinks"), options.get("by_column"), out, d_lse
    inputs = q, k, v, options.get("bias"), d_out, *others

    def run() -> Any:
        return below_autograd(BACKWARD, keys, q, k, v, *rest)

    if not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)):
        return run()
    return _autograd.record_gradients((run, options, twice), *inputs)


def _pairs(q: Tensor, k: Tensor, options: Options, out: Tensor) -> int:
    """Count the pairs of a query and a key as PyTorch does: hidden ones too."""
    rows = math.prod(out.shape[:-1])
    if "cu_seqlens_q" not in options:
        return rows * k.shape[-3 if options.get("layout") == "LHD" and k.ndim > 2 else -2]
    queries, keys = options["cu_seqlens_q"], options["cu_seqlens_k"]
    if all(type(x) in PLAIN_TYPES and x.is_cpu for x in (queries, keys)):
        return q.shape[1] * int((queries.long().diff() * keys.long().diff()).sum())
    return rows * k.shape[0]  # the most that they could be


@register_flop_formula(torch.ops.fastattn.attention, get_raw=True)
def _forward_flops(q: Tensor, k: Tensor, v: Tensor, *rest: Any, out_val: Any, **_: Any) -> int:
    return 2 * _pairs(q, k, of_forward(rest)[0], out_val[0]) * (q.shape[-1] + v.shape[-1])


@register_flop_formula(torch.ops.fastattn.attention_backward, get_raw=True)
def _backward_flops(q: Tensor, k: Tensor, v: Tensor, *rest: Any, **_: Any) -> int:
    options, (out, *_others) = of_backward(rest)
    return 2 * _pairs(q, k, options, out) * (3 * q.shape[-1] + 2 * v.shape[-1])


def _dense_mask(rows: Tensor, words: Tensor, keys: int) -> Tensor:
    return torch.from_numpy(Mask._from_parts(rows, words, (*rows.shape[:-1], keys)).to_dense())


def _dense_mask_shape(rows: Tensor, words: Tensor, keys: int) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], keys), dtype=torch.bool)


def _register(operator: Any, kernel: Any, shapes: Any, with_autograd: Any, mapped: Any) -> None:
    LIBRARY.impl(operator, hide_from_compiler(kernel), "CPU")
    LIBRARY.impl(operator, hide_from_compiler(with_autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, shapes, lib=LIBRARY)
    LIBRARY.impl(operator, _vmap.as_kernel(operator, mapped), "FuncTorchBatched")


_register(FORWARD, _forward, _forward_shapes, _forward_with_autograd, _vmap.forward)
_register(BACKWARD, _backward, _new_gradients, _backward_with_autograd, _vmap.backward)
LIBRARY.impl(DENSE_MASK, hide_from_compiler(_dense_mask), "CPU")
torch.library.register_fake(DENSE_MASK, _dense_mask_shape, lib=LIBRARY)
