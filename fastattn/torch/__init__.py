"""Attention on PyTorch's CPU tensors, with autograd. Needs the ``torch`` extra."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "fastattn.torch needs PyTorch: install fastattn[torch], "
        'with pip install ".[torch]" in the source folder',
        name="torch",
    ) from _error

from ._attention import attention, attention_varlen
from ._flex import create_block_mask, flex_attention
from ._merge import merge_states
from ._patch import patch
from ._ring import ring_attention
from ._sdpa import scaled_dot_product_attention

__all__ = [
    "attention",
    "attention_varlen",
    "create_block_mask",
    "flex_attention",
    "merge_states",
    "patch",
    "ring_attention",
    "scaled_dot_product_attention",
]
