"""The one way in: casts and checks the tensors, and picks the cheapest route that is right."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._core import shape_by_token
from . import _autograd, _kernel, _operator, _plain, _structure
from ._bypass import (
    PLAIN_TYPES,
    are_plain,
    has_tangent,
    is_exporting_onnx,
    is_transformed,
    is_watched,
)
from ._kernel import FLOATS, Options
from ._private import is_any_autocast_enabled, is_grad_tracking, is_in_function_forward

# The options that `attend` passes on unchanged, when they are numbers or plain tensors.
_AS_GIVEN = frozenset(
    ("scale", "causal", "window", "q_offset", "softcap", "key_mask", "mask", "bias", "sinks")
)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)
_READABLE = (*FLOATS, torch.bool, *_INTEGERS, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str, return_lse: bool = False
) -> Any:
    """Return attention in the memory `order` of `new_result`, with its lse if that is asked for.

    q, k and v are tensors, and each option has the type that the operator's schema gives it.
    mask and bias may also be the objects that `_structure` takes apart.
    """
    if is_any_autocast_enabled() and torch.is_autocast_enabled("cpu"):
        q, k, v = autocast(q), autocast(k), autocast(v)
    if not (q.dtype in FLOATS and k.dtype in FLOATS and v.dtype in FLOATS):
        q, k, v = _as_float("q", q), _as_float("k", k), _as_float("v", v)
    if "alibi_slopes" in options:
        _check_constant(options["alibi_slopes"])
    if ("mask" in options and not isinstance(options["mask"], Tensor)) or (
        "bias" in options and not isinstance(options["bias"], Tensor)
    ):
        options = _structure.take_apart(options)
    if "dropout" in options or "seed" in options:
        options = with_seed(options)
    if is_watched() or not are_plain((q, k, v, *options.values())):
        check_tensors(q, k, v, options)
        if is_exporting_onnx():
            out, lse = _plain.for_onnx(q, k, v, options)
        else:
            out, lse, _ = _operator.call(q, k, v, options, order)
        return (out, lse) if return_lse else out
    return attend_directly(q, k, v, options, order, return_lse)


def attend_by_token(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor:
    """Return attention on ``(B, H, L, D)`` tensors as a contiguous ``(B, L, H, Dv)``.

    Between a model's matrix products the caches are cold, and each view or question that PyTorch is
    spared saves microseconds. So inference writes straight into a result of that shape.
    """
    if (
        not (is_watched() or torch.is_grad_enabled() or is_any_autocast_enabled())
        and _AS_GIVEN.issuperset(options)
        and (shape := shape_by_token(PLAIN_TYPES, q, k, v, options))
    ):
        out = q.new_empty(size=shape)
        _kernel.forward_by_token(q, k, v, options, out)
        return out
    return attend(q, k, v, options, "tokens_first").transpose(1, 2).contiguous()  # type: ignore[no-any-return]


def attend_directly(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str, return_lse: bool = False
) -> Any:
    """Do what the operator does, in less time, for plain tensors that nothing watches."""
    if _autograd.is_needed(q, k, v, options):
        run = _kernel.forward_for_training
        return _autograd.record(run, q, k, v, options, order, 1 + return_lse)
    if "precision" in options and is_in_function_forward():
        # This may be a reentrant checkpoint, whose second run needs gradients and so is exact.
        options = options | {"precision": "highest"}
    out = _kernel.new_result(q, k, v, options, order)
    lse = _kernel.new_sums(out) if return_lse else None
    _kernel.forward(q, k, v, options, out, lse, None)
    return (out, lse) if return_lse else out


def autocast(x: Tensor) -> Tensor:
    """Cast as CPU autocast casts an argument of PyTorch's own attention."""
    if x.is_cpu and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype("cpu"))
    return x


def with_seed(options: Options) -> Options:
    """Return options that have a seed if they have dropout, and only then."""
    if "dropout" in options:
        return {**options, "seed": _seed(options.get("seed"))}
    return {name: x for name, x in options.items() if name != "seed"}


def _seed(given: int | None) -> Tensor:
    """Return the seed as a tensor, so that a compiled graph can draw a new one in each call."""
    if given is None:
        return torch.randint(2**62, (), device="cpu")
    return torch.tensor(given - 2**64 if given >= 2**63 else given, device="cpu")


def _as_float(name: str, x: Tensor) -> Tensor:
    if x.dtype in FLOATS:
        return x
    if x.is_floating_point() or x.is_complex() or x.is_quantized:
        raise TypeError(f"{name} must be float32, float64, float16 or bfloat16, not {x.dtype}")
    return x.double()


def _check_constant(slopes: Tensor) -> None:
    if slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "alibi_slopes requires a gradient, which only q, k, v, bias and sinks get: "
            "pass alibi_slopes.detach(), or learn the slopes through bias"
        )


def check_tensors(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """Refuse, by name, any tensor that the kernels cannot read or differentiate."""
    for name, value in {"q": q, "k": k, "v": v, **options}.items():
        if isinstance(value, Tensor):
            _check_tensor(name, value, q)


def is_causal_bias(x: object) -> bool:
    """Tell by its name, since importing that class would import the compiler."""
    return type(x) not in PLAIN_TYPES and any(c.__name__ == "CausalBias" for c in type(x).__mro__)


def _check_tensor(name: str, x: Tensor, q: Tensor) -> None:
    if is_causal_bias(x):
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
    if x.dtype not in _READABLE:
        raise TypeError(
            f"{name} is {x.dtype}, but must hold bools, integers or floats of 16 bits up"
        )
    if has_tangent(x):
        raise NotImplementedError(f"{name} has a tangent, and fastattn has no forward-mode AD")
    if is_transformed() and x.requires_grad and is_grad_tracking(x):
        raise NotImplementedError(
            f"{name} requires a gradient inside a torch.func transform, which fastattn does not "
            "support: use torch.autograd"
        )
