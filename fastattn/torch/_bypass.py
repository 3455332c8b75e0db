"""What in PyTorch is watching a call. If nothing is, the call may bypass the dispatcher.

The dispatcher costs more than a small attention does. Inside a model these lines run on cold
caches, where each call into PyTorch takes microseconds and the obvious ones (`is_compiling`,
`_dispatch_keys`) ten or more.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeGuard, TypeVar

import torch
from torch import _C, Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._C._autograd import _profiler_enabled
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

_P = ParamSpec("_P")
_R = TypeVar("_R")

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
SCALAR_TYPES = frozenset((bool, int, float, str, tuple, type(None)))


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_only_mapped() -> bool:
    """Whether every transform at work is `vmap`."""
    if is_dynamo_compiling() or forward_ad._current_level >= 0:
        return False
    levels = _C._functorch.get_interpreter_stack() or ()
    return all(level.key() == _C._functorch.TransformType.Vmap for level in levels)


def has_tangent(x: Tensor) -> bool:
    """Whether forward-mode differentiation has reached `x`."""
    return forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]


def is_exporting_onnx() -> bool:
    """Whether the call is bound for a graph that can hold only PyTorch's own operators."""
    return (
        not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    )


def is_watched() -> bool:
    """Whether a compiler, a mode, a tracer, a transform or the profiler has to see every call."""
    return bool(
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _is_torch_function_mode_enabled()
        or _is_tracing()
        or _profiler_enabled()
        or _are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def are_plain(tensors: Iterable[Any]) -> bool:
    """Whether these are CPU tensors whose memory holds their values.

    A sparse or nested tensor passes, and raises when it is exported.
    """
    for x in tensors:
        if type(x) not in PLAIN_TYPES or not x.is_cpu or x.is_neg() or x._is_zerotensor():
            return False
    return True


def may_bypass(values: Iterable[object]) -> bool:
    """Whether nothing in PyTorch has to see a call with these tensors and other arguments."""
    return not is_watched() and are_plain([x for x in values if is_tensor(x)])


def is_tensor(x: object) -> TypeGuard[Tensor]:
    """Tell as `isinstance` does, which takes long to say no."""
    return type(x) not in SCALAR_TYPES and isinstance(x, Tensor)


def hide_from_compiler(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Keep `torch.compile` from tracing a kernel that the dispatcher calls in an eager stretch.

    `torch.compiler.disable` would import the compiler, which takes seconds.
    """
    frames: Any = _C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(kernel.__code__, frames._FrameExecStrategy(skip, skip))
    return kernel


def outside_graphs(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `torch.compile` break its graph once at a function, and run all of it eagerly."""
    disabled = _disable_dynamo(function)  # imports the compiler when it is called

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        # The compiler skips a frame without tensors, as this may be, and still traces the next.
        may_trace = is_dynamo_compiling() or "torch._dynamo" in sys.modules
        return (disabled if may_trace else function)(*arguments, **keywords)

    return call
