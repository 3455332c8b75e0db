"""FlashAttention 2's functions, on CPU tensors of any float type. Needs the ``torch`` extra."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "torch":
        raise
    raise ModuleNotFoundError(
        "fastattn.flash_attn needs PyTorch: install fastattn[torch], "
        'with pip install ".[torch]" in the source folder',
        name="torch",
    ) from _error

from . import _passes
from . import bert_padding as bert_padding
from . import layers as layers
from ._batched import flash_attn_func, flash_attn_kvpacked_func, flash_attn_qkvpacked_func
from ._install import VERSION, install
from ._kvcache import flash_attn_with_kvcache
from ._varlen import (
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

__version__ = VERSION
_flash_attn_forward = _wrapped_flash_attn_forward = _passes.forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes.backward

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "install",
]
