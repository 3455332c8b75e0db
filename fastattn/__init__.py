"""Exact softmax attention for CPUs, in linear memory."""

try:
    from ._core import attention as _built  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != f"{__name__}._core":
        raise
    raise ImportError(
        f"{__path__[0]} is a source folder whose extension is not built. Run `pip install -e .` "
        "in the checkout, or leave the checkout to use an installed fastattn."
    ) from None

from . import reference
from ._additive import additive_attention, additive_attention_weights
from ._attention import attention
from ._biases import GridBias, RelativeBias
from ._cache import KVCache
from ._mask import Mask
from ._merge import merge_states
from ._paged import attention_paged
from ._settings import get_num_threads, set_num_threads, show_config
from ._varlen import attention_varlen
from ._version import __version__
from ._vjp import attention_vjp
from ._weights import attention_weights

__all__ = [
    "GridBias",
    "KVCache",
    "Mask",
    "RelativeBias",
    "__version__",
    "additive_attention",
    "additive_attention_weights",
    "attention",
    "attention_paged",
    "attention_varlen",
    "attention_vjp",
    "attention_weights",
    "get_num_threads",
    "merge_states",
    "reference",
    "set_num_threads",
    "show_config",
]
