"""Decides when a call may bypass the dispatcher, which costs more than a small attention does.

Inside a model these lines run on cold caches, where each call into PyTorch takes microseconds and
the obvious ones (`is_compiling`, `_dispatch_keys`) ten or more.
"""

from __future__ import annotations

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def may_bypass(values: tuple[object, ...]) -> bool:
    """Whether nothing in PyTorch has to see a call, and its tensors' memory holds their values.

    A sparse or nested tensor passes, and raises when it is exported.
    """
    if (
        is_dynamo_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._is_tracing()
        or is_transformed()
    ):
        return False
    for x in values:
        if isinstance(x, Tensor) and (
            type(x) not in PLAIN_TYPES or not x.is_cpu or x.is_neg() or x._is_zerotensor()
        ):
            return False
    return True
