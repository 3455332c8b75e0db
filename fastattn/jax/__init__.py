"""Attention on JAX's CPU arrays, under ``jit``, ``grad`` and ``vmap``. Needs the ``jax`` extra."""

try:
    import jax as _jax  # noqa: F401
except ModuleNotFoundError as _error:
    if _error.name != "jax":
        raise
    raise ModuleNotFoundError(
        'fastattn.jax needs JAX: install fastattn[jax], with pip install ".[jax]" in the source '
        "folder",
        name="jax",
    ) from _error

from ._attention import attention
from ._nn import dot_product_attention

__all__ = ["attention", "dot_product_attention"]
