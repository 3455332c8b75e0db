"""What in PyTorch is watching a call. If nothing is, the call may bypass the dispatcher.

The dispatcher costs more than a small attention does. Inside a model these lines run on cold
caches, where each call into PyTorch takes microseconds and the obvious ones (`is_compiling`,
`_dispatch_keys`) ten or more.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from typing import ParamSpec, TypeGuard, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from .. import _core
from ._private import (
    COMPILER_MODULE,
    are_all_transforms_vmap,
    are_func_transforms_active,
    disable_compiler_lazily,
    dispatch_mode_count,
    is_forward_ad_active,
    is_function_mode_enabled,
    is_jit_tracing,
    is_profiling,
)

_P = ParamSpec("_P")
_R = TypeVar("_R")

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
SCALAR_TYPES = frozenset((bool, int, float, str, tuple, type(None)))


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return are_func_transforms_active() or is_forward_ad_active()


def is_only_mapped() -> bool:
    """Whether every transform at work is `vmap`."""
    return not (is_dynamo_compiling() or is_forward_ad_active()) and are_all_transforms_vmap()


def has_tangent(x: Tensor) -> bool:
    """Whether forward-mode differentiation has reached `x`."""
    return is_forward_ad_active() and forward_ad.unpack_dual(x).tangent is not None  # type: ignore[no-untyped-call]


def is_exporting_onnx() -> bool:
    """Whether the call is bound for a graph that can hold only PyTorch's own operators."""
    return (
        not is_dynamo_compiling() and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()
    )


def is_watched() -> bool:
    """Whether a compiler, a mode, a tracer, a transform or the profiler has to see every call."""
    return bool(
        is_dynamo_compiling()
        or dispatch_mode_count()
        or is_function_mode_enabled()
        or is_jit_tracing()
        or is_profiling()
        or are_func_transforms_active()
        or is_forward_ad_active()
    )


#: Whether the tensors among some values are dense, on the CPU, and hold their values in memory.
are_plain = functools.partial(_core.are_plain, PLAIN_TYPES)


def may_bypass(values: Iterable[object]) -> bool:
    """Whether nothing in PyTorch has to see a call with these tensors and other arguments."""
    return not is_watched() and are_plain(values)


def is_tensor(x: object) -> TypeGuard[Tensor]:
    """Tell as `isinstance` does, which takes long to say no."""
    return type(x) not in SCALAR_TYPES and isinstance(x, Tensor)


def outside_graphs(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Make `torch.compile` break its graph once at a function, and run all of it eagerly."""
    disabled = disable_compiler_lazily(function)

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        # The compiler skips a frame without tensors, as this may be, and still traces the next.
        may_trace = is_dynamo_compiling() or COMPILER_MODULE in sys.modules
        return (disabled if may_trace else function)(*arguments, **keywords)

    return call
