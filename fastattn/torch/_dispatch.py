"""Sends a call straight to the kernels when nothing in PyTorch has to see it.

The dispatcher costs several times what one token's attention does.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad

from . import _kernel, _operator
from ._kernel import FLOATS, Options

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# Any dispatch key beyond these means that the tensor's memory does not simply hold its values:
# another device, a sparse or nested layout, a negated view, a wrapper.
_UNUSUAL_KEYS = ~(
    _C.DispatchKeySet(_C.DispatchKey.CPU)
    | _C.DispatchKeySet(_C.DispatchKey.ADInplaceOrView)
    | _C.DispatchKeySet(_C.DispatchKey.AutogradCPU)
    | _C.DispatchKeySet(_C.DispatchKey.AutocastCPU)
).raw_repr()


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str, return_lse: bool = False
) -> Any:
    """Return attention in the memory `order` of `new_result`, with its lse if that is asked for.

    q, k and v are tensors, and each option has the type that the operator's schema gives it.
    """
    if torch.is_autocast_enabled("cpu"):
        q, k, v = autocast(q), autocast(k), autocast(v)
    if not (q.dtype in FLOATS and k.dtype in FLOATS and v.dtype in FLOATS):
        q, k, v = _as_float("q", q), _as_float("k", k), _as_float("v", v)
    lse: Tensor | None
    if _is_observed() or "dropout" in options or not _are_plain(q, k, v, *options.values()):
        for name, value in {"q": q, "k": k, "v": v, **options}.items():
            if isinstance(value, Tensor):
                _check_tensor(name, value, q)
        out, lse, _ = _operator.call(q, k, v, options, order)
    else:
        out = _kernel.new_result(q, k, v, options, order)
        lse = _kernel.new_sums(out) if return_lse else None
        _kernel.forward(q, k, v, options, out, lse, None)
    return (out, lse) if return_lse else out


def autocast(x: Tensor) -> Tensor:
    """Cast as CPU autocast casts an argument of PyTorch's own attention."""
    if x.is_cpu and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype("cpu"))
    return x


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _is_observed() -> bool:
    return bool(
        torch.compiler.is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._is_tracing()  # type: ignore[attr-defined]
        or is_transformed()
    )


def _are_plain(*values: object) -> bool:
    for x in values:
        if isinstance(x, Tensor) and (
            type(x) not in PLAIN_TYPES
            or _C._dispatch_keys(x).raw_repr() & _UNUSUAL_KEYS
            or (x.requires_grad and torch.is_grad_enabled())
        ):
            return False
    return True


def _as_float(name: str, x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return x
    if x.is_floating_point() or x.is_complex() or x.is_quantized:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {x.dtype}")
    return x.double()


def _check_tensor(name: str, x: Tensor, q: Tensor) -> None:
    if type(x) not in PLAIN_TYPES and any(c.__name__ == "CausalBias" for c in type(x).__mro__):
        raise TypeError(
            f"{name} is a CausalBias, which holds no values: pass causal=True instead, "
            "with q_offset=0 for the upper-left variant"
        )
    # On the meta device only shapes are worked out, which makes sense only if q is there too.
    if not (x.is_cpu or (x.is_meta and q.is_meta)):
        raise TypeError(f"{name} is on {x.device} and must be on the CPU: pass {name}.cpu()")
    if x.is_nested:
        raise TypeError(f"{name} is nested and must be dense: pack it for attention_varlen")
    if x.layout != torch.strided:
        raise TypeError(f"{name} is {x.layout} and must be dense: pass {name}.to_dense()")
    if name == "alibi_slopes" and x.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires a gradient, which only q, k, v, bias and sinks get: "
            "pass alibi_slopes.detach(), or learn the slopes through bias"
        )
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, and fastattn has no forward-mode AD")
