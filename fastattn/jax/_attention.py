"""`fastattn.attention` for JAX's arrays and tracers."""

from __future__ import annotations

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.typing import ArrayLike

from .. import _core
from .._biases import GridBias, RelativeBias, StructuredBias
from .._mask import Mask
from .._options import ARRAY_AXES, OPTIONS
from .._types import Layout, Precision, Window
from ._callbacks import Call, Operands, attend, sums_type
from ._sharding import plan

_DEFAULTS: dict[str, Any] = {
    name: option.default for name, option in OPTIONS.items() if option.kind != "result"
}

for _kind in RelativeBias, GridBias:
    jax.tree_util.register_pytree_node(  # type: ignore[type-var]
        _kind,
        lambda bias: (bias._parts(), type(bias)),
        lambda kind, parts: kind._from_parts(*parts),
    )
# A mask is known when a function is traced, and `jit` compiles once for each.
jax.tree_util.register_static(Mask)


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    scale: ArrayLike | None = None,
    mask: ArrayLike | Mask | None = None,
    key_mask: ArrayLike | None = None,
    bias: ArrayLike | RelativeBias | GridBias | None = None,
    window: Window | None = None,
    q_offset: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: ArrayLike | None = None,
    layout: Layout = "HLD",
    precision: Precision = "highest",
    return_lse: bool = False,
    threads: int | None = None,
) -> Any:
    """Compute `fastattn.attention` on JAX's CPU arrays, under ``jit``, ``grad`` and ``vmap``.

    Gradients reach `q`, `k`, `v`, `bias`, `sinks` and `scale`, from the result and from `lse`.

    Parameters
    ----------
    q, k, v : Array
        ``(..., H, L, D)``, ``(..., Hkv, S, D)`` and ``(..., Hkv, S, Dv)``.
    scale, mask, key_mask, bias, window, q_offset, kv_lengths, alibi_slopes, sinks
        As in `fastattn.attention`. These may be traced.
    causal, softcap, dropout, layout, precision, return_lse, threads
        Likewise, but these are static.
    seed : int or random key
        Required with `dropout`, since a compiled function could not draw a new one. It may be
        traced.

    Returns
    -------
    result : Array
        ``(..., H, L, Dv)``.
    lse : Array
        Only with ``return_lse=True``: the log of each row's softmax denominator.

    Examples
    --------
    >>> import jax, jax.numpy as jnp
    >>> from fastattn.jax import attention
    >>> q = k = jnp.zeros((2, 4))
    >>> jax.grad(lambda v: attention(q, k, v, causal=True).sum())(jnp.ones((2, 1))).tolist()
    [[1.5], [0.5]]
    """
    return attend_with(dict(locals()), -np.inf)


def attend_with(given: dict[str, Any], empty_lse: float) -> Any:
    """Do what `attention` does with these arguments, but give a row without keys `empty_lse`."""
    given = _DEFAULTS | given
    layout, scale, seed = given["layout"], given["scale"], given["seed"]
    operands = {name: _as_floats(name, given.pop(name)) for name in "qkv"}
    for name in ARRAY_AXES:
        if (x := given.pop(name)) is not None:
            operands[name] = _as_floats(name, x) if name == "sinks" else _as_arrays(name, x)
    given.update(_take_traced_numbers(given, operands))
    shape, dtype = _check(given, operands)
    if given["dropout"]:
        operands["seed"] = _seed_words(seed)

    batch_axes = max(len(shape) - 3, 0)
    aligned = {name: _aligned(name, x, batch_axes, layout) for name, x in operands.items()}
    kind = dtype
    if isinstance(scale, Tracer):
        # In the type of the sums, so that half types are rounded no more than with a fixed scale.
        kind = sums_type(dtype)
        aligned["q"] = aligned["q"].astype(kind) * scale.astype(kind)
    full_shape = shape if len(shape) > 2 else _with_one_head(shape, layout)
    split = plan(aligned, full_shape, layout)
    call = Call(_static(given), full_shape, kind, empty_lse if given["return_lse"] else None, split)
    out, lse = attend(call, aligned)
    out = out.reshape(shape).astype(dtype)
    return out if lse is None else (out, lse.reshape(shape[:-1]))


def as_array(name: str, x: Any) -> Array:
    try:
        array = jnp.asarray(x)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array of numbers: {error}") from None
    # Without its 64-bit mode, JAX drops the high bits of NumPy's integers.
    is_integer = isinstance(x, np.ndarray | np.generic) and x.dtype.kind in "iu"
    if is_integer and (x.astype(array.dtype) != x).any():
        raise ValueError(f"{name} holds a number that does not fit in {array.dtype}")
    return array


def _as_floats(name: str, x: Any) -> Array:
    array = as_array(name, x)
    return array.astype(float) if jnp.issubdtype(array.dtype, jnp.integer) else array


def _as_arrays(name: str, x: Any) -> Any:
    if isinstance(x, StructuredBias):
        return type(x)._from_parts(*(as_array(name, part) for part in x._parts()))
    return x if isinstance(x, Mask) else as_array(name, x)


def _take_traced_numbers(given: dict[str, Any], operands: Operands) -> dict[str, Any]:
    """Return what stands for the options that are single numbers, where those are traced."""
    known: dict[str, Any] = {}
    if isinstance(scale := given["scale"], Tracer):
        if scale.shape or jnp.iscomplexobj(scale):
            raise TypeError(f"scale must be one real number, not {scale.aval}")
        known["scale"] = 1.0
    if isinstance(given["seed"], Array):
        known["seed"] = 0
    window = given["window"]
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(window)):
        widest = np.iinfo(np.int32).max
        sides = as_array("window", [widest if side is None else side for side in window])
        operands["window"], known["window"] = sides, None
    return known


def _check(given: dict[str, Any], operands: Operands) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """Let the extension check the call, with zeros for whatever is traced."""

    def stand_in(x: Array) -> Any:
        # Only integers can be wrong in their values. To read others would wait for XLA.
        known = not isinstance(x, Tracer) and jnp.issubdtype(x.dtype, jnp.integer)
        return np.asarray(x) if known else np.broadcast_to(np.zeros((), x.dtype), x.shape)

    options = given | jax.tree.map(stand_in, operands)
    _core.check_options({"return_lse": given["return_lse"]})
    return _core.outline(options.pop("q"), options.pop("k"), options.pop("v"), options)


def _seed_words(seed: Any) -> Array:
    """Return one integer, or the high and low halves of one."""
    if seed is None:
        raise ValueError("dropout needs a seed, such as a key from jax.random")
    if not isinstance(seed, Array):
        return jnp.asarray(np.array(divmod(operator.index(seed), 2**32), np.uint32))
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) and not seed.shape:
        return jax.random.bits(seed, (2,), jnp.uint32)
    is_raw_key = seed.shape == (2,) and seed.dtype == jnp.uint32
    if not is_raw_key and (seed.shape or not jnp.issubdtype(seed.dtype, jnp.integer)):
        raise TypeError(f"seed must be one integer or one key, not {seed.dtype}{list(seed.shape)}")
    return seed


def _with_one_head(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    return (shape[0], 1, shape[1]) if layout == "LHD" else (1, *shape)


def _aligned(name: str, x: Any, batch_axes: int, layout: str) -> Any:
    """Give an operand all the batch axes, with a size of 1 for those that it lacks."""
    if name in ("q", "k", "v"):
        x, tail = x.reshape(_with_one_head(x.shape, layout)) if x.ndim == 2 else x, 3
    elif name in ARRAY_AXES:
        tail = 2 if isinstance(x, RelativeBias) else ARRAY_AXES[name]
    else:
        return x
    return jax.tree.map(lambda a: a.reshape((1,) * (batch_axes + tail - a.ndim) + a.shape), x)


def _static(given: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    """Return the checked options as plain values, which `jit` can compare."""

    def sides(window: Any) -> tuple[int | None, ...]:
        return tuple(None if side is None else operator.index(side) for side in window)

    plain: dict[str, Any] = {"flag": bool, "real": float, "word": str, "window": sides}
    plain["integer"] = operator.index
    return tuple(
        (name, plain[OPTIONS[name].kind](x))
        for name, x in given.items()
        if x is not None and name not in ("seed", "return_lse")
    )
