"""fastattn as an attention implementation of Transformers. Needs the ``transformers`` extra."""

try:
    import torch as _torch  # noqa: F401
    import transformers as _transformers  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name not in ("torch", "transformers"):
        raise
    raise ModuleNotFoundError(
        "fastattn.transformers needs PyTorch and Transformers: install fastattn[transformers], "
        'with pip install ".[transformers]" in the source folder',
        name=_error.name,
    ) from _error

from ._cache.cache import FastattnCache
from ._enable import enable
from ._register import register

__all__ = ["FastattnCache", "enable", "register"]
