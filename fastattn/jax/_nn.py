"""The drop-in for ``jax.nn.dot_product_attention``."""

from __future__ import annotations

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from .._arrays import as_integer
from ._attention import as_array, attend_with

# The score that JAX gives a hidden key, and so the residual of a row that sees none.
_HIDDEN = -0.7 * float(np.finfo(np.float32).max)


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: Literal["xla", "cudnn"] | None = None,
    return_residual: bool = False,
) -> Any:
    """Compute what ``jax.nn.dot_product_attention`` does, without its L x S arrays.

    A row that sees no key gives 0, where JAX gives the mean of the values.

    Parameters
    ----------
    query, key, value : Array
        ``(B, L, H, D)``, and twice ``(B, S, Hkv, D)``, of one type. B may be left out.
    bias, mask : Array, optional
        They broadcast to ``(B, H, L, S)``. True keeps a key.
    scale, is_causal, query_seq_lengths, key_value_seq_lengths, local_window_size, return_residual
        As in JAX. Query ``i`` has position ``i``.
    implementation : {None, "xla"}
        Both mean our kernels. "cudnn" is refused, as JAX refuses it on a CPU.

    Returns
    -------
    result : Array
        With the shape and type of `query`.
    residual : Array
        Only with ``return_residual=True``: the ``(B, L, H)`` log-sum-exp, without a gradient.

    Examples
    --------
    >>> import jax, jax.numpy as jnp
    >>> from fastattn.jax import dot_product_attention
    >>> x = jax.random.normal(jax.random.key(0), (1, 5, 2, 8))
    >>> ours = jax.jit(dot_product_attention, static_argnames="is_causal")(x, x, x, is_causal=True)
    >>> bool(jnp.allclose(ours, jax.nn.dot_product_attention(x, x, x, is_causal=True), atol=1e-5))
    True
    """
    if implementation not in (None, "xla"):
        raise ValueError(f"implementation must be None or 'xla' on a CPU, not {implementation!r}")
    shape = as_array("query", query).shape
    q, k, v = _operands(query=query, key=key, value=value)
    batch, queries, keys = len(q), q.shape[1], k.shape[1]
    if bias is not None:
        added = as_array("bias", bias)
        bias = added if jnp.issubdtype(added.dtype, jnp.inexact) else added.astype(float)
    if mask is not None and (kind := as_array("mask", mask).dtype) != np.bool_:
        raise ValueError(f"mask is {kind}, but must be bool")
    lengths = _lengths("key_value_seq_lengths", key_value_seq_lengths, batch, keys)
    options: dict[str, Any] = {"causal": bool(is_causal), "q_offset": 0, "kv_lengths": lengths}
    if local_window_size is not None:
        options = _band(local_window_size, bool(is_causal), lengths, queries, keys)

    options |= {"q": q, "k": k, "v": v, "bias": bias, "mask": mask, "scale": scale}
    options |= {"layout": "LHD", "return_lse": bool(return_residual)}
    result = attend_with(options, _HIDDEN)
    out, lse = result if return_residual else (result, None)
    if (real := _lengths("query_seq_lengths", query_seq_lengths, batch, queries)) is not None:
        is_real = jnp.arange(queries)[None, :, None] < real[:, None, None]
        out = jnp.where(is_real[..., None], out, 0)
        lse = None if lse is None else jnp.where(is_real, lse, _HIDDEN)
    if lse is None:
        return out.reshape(shape)
    return out.reshape(shape), jax.lax.stop_gradient(lse.astype(out.dtype).reshape(shape[:-1]))


def _operands(**given: ArrayLike) -> list[Array]:
    """Return query, key and value with four axes, refusing what JAX refuses."""
    arrays = {name: as_array(name, x) for name, x in given.items()}
    for name, x in arrays.items():
        if x.ndim > 4:
            raise ValueError(f"{name} has shape {x.shape}, but must be (B, tokens, heads, D)")
        if x.dtype != arrays["key"].dtype:
            raise ValueError(f"{name} is {x.dtype}, but must be {arrays['key'].dtype}, as key is")
    q, k, v = (x.reshape((1,) * (4 - x.ndim) + x.shape) for x in arrays.values())
    if v.shape != k.shape:
        raise ValueError(f"value has shape {v.shape}, but must have the shape of key, {k.shape}")
    if q.shape[::3] != k.shape[::3]:
        raise ValueError(
            f"query has shape {q.shape} and key has shape {k.shape}, but their first and last "
            "axes must be equal"
        )
    return [q, k, v]


def _lengths(name: str, given: ArrayLike | None, batch: int, most: int) -> Array | None:
    if given is None:
        return None
    lengths = as_array(name, given)
    if lengths.shape != (batch,) or not jnp.issubdtype(lengths.dtype, jnp.integer):
        raise ValueError(
            f"{name} is {lengths.dtype}{list(lengths.shape)}, but must be {batch} integers"
        )
    return jnp.clip(lengths.astype(int), 0, most)


def _band(size: Any, causal: bool, lengths: Any, queries: int, keys: int) -> dict[str, Any]:
    """JAX's sides may be negative, so the band is placed by its last key, `right` past a query."""
    sides = size if isinstance(size, tuple | list) or np.ndim(size) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be one integer or two, not {size!r}")
    traced = any(isinstance(side, Tracer) for side in sides)
    numbers: Any = jnp if traced else np
    reach = queries + keys
    left, right = (
        jnp.clip(side, -reach, reach)
        if isinstance(side, Tracer)
        else max(-reach, min(as_integer("local_window_size", side), reach))
        for side in sides
    )
    right = numbers.minimum(right, 0) if causal else right
    width = left + right
    if traced or width < 0:
        lengths = jnp.where(width < 0, 0, keys if lengths is None else lengths)
    return {"window": (numbers.maximum(width, 0), 0), "q_offset": right, "kv_lengths": lengths}
