"""Runs the extension on XLA's own buffers, and tells JAX how to differentiate and map that.

Every operand has the same number of batch axes here. `vmap` puts one more in front of each, of
size 1 where it is not mapped, so a mapped call is one call of the kernels.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.experimental.buffer_callback import buffer_callback

from .. import _core
from .._biases import StructuredBias
from .._options import DIFFERENTIABLE
from ._sharding import Split, typed_like, vary, varying_axes

#: q, k, v and the options that are arrays, by name. A `Mask` or a bias object is a tree of arrays.
Operands = dict[str, Any]

_shaped: Callable[[tuple[int, ...], Any], Any] = jax.ShapeDtypeStruct

# The kernels take one value of these for a whole call, so `vmap` makes a call for each entry.
ONE_FOR_A_CALL = ("seed", "window")


class Call(NamedTuple):
    """What is known of a call when it is traced."""

    options: tuple[tuple[str, Any], ...]
    shape: tuple[int, ...]  # of the result
    dtype: np.dtype[Any]
    #: The log-sum-exp of a row that sees no key, or None if no log-sum-exp is wanted. The callback
    #: writes it, so that `jax.debug_infs` meets no infinity that the caller did not ask for.
    empty_lse: float | None
    split: Split | None

    @property
    def sums(self) -> np.dtype[Any]:
        return sums_type(self.dtype)


def sums_type(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the type in which the kernels add up a result of this type."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


@functools.partial(jax.jit, static_argnums=0)
def attend(call: Call, operands: Operands) -> Any:
    """Return the result, and the log-sum-exp or None."""
    if call.split is None:
        return _attend_on_one_device(call, operands)
    local = call._replace(shape=call.split.local_shape(call.shape))
    return call.split.run(functools.partial(_attend_on_one_device, local), operands)


def _attend_on_one_device(call: Call, operands: Operands) -> Any:
    return _attend(call, vary(operands, varying_axes(operands)))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(call: Call, operands: Operands) -> tuple[Array, Array]:
    out, lse, _ = _forward(call, operands, for_backward=False)
    return out, lse


def _attend_and_save(call: Call, primals: Operands) -> tuple[tuple[Array, Array], Any]:
    operands = jax.tree.map(lambda x: x.value, primals)
    varied = [name for name in primals if any(x.perturbed for x in jax.tree.leaves(primals[name]))]
    if "alibi_slopes" in varied:
        raise TypeError("alibi_slopes has no gradient: pass jax.lax.stop_gradient(alibi_slopes)")
    out, lse, stats = _forward(call, operands, for_backward=True)
    # Only arrays can be saved, but the keys of a dict are kept too.
    wanted = dict.fromkeys(name for name in varied if name in DIFFERENTIABLE)
    return (out.astype(call.dtype), lse), (operands, out, stats, wanted)


def _pull_back(call: Call, saved: Any, cotangents: tuple[Any, Any]) -> tuple[Operands]:
    operands, out, stats, wanted = saved
    d_out, d_lse = (None if isinstance(x, SymbolicZero) else x for x in cotangents)
    rows = out, stats, jnp.zeros_like(out) if d_out is None else d_out, d_lse
    shapes = {
        name: jax.tree.map(lambda x: _shaped(x.shape, x.dtype), operands[name]) for name in wanted
    }
    gradients = _through_xla(_run_backward, call, shapes, operands, rows) if shapes else {}
    gradients = jax.tree.map(typed_like, gradients, {name: operands[name] for name in wanted})
    return (dict.fromkeys(operands) | gradients,)


_attend.defvjp(_attend_and_save, _pull_back, symbolic_zeros=True)


def _forward(call: Call, operands: Operands, *, for_backward: bool) -> Any:
    rows = call.shape[:-1]
    shapes = (
        # Gradients from a result that was rounded to a half type are several times less accurate.
        _shaped(call.shape, call.sums if for_backward else call.dtype),
        None if call.empty_lse is None else _shaped(rows, call.sums),
        _shaped((*rows, 2), call.sums) if for_backward else None,
    )
    out, lse, stats = _through_xla(_run_forward, call, shapes, operands, ())
    by_row = operands["q"].sum(-1)  # only its type is used
    return (
        typed_like(out, by_row[..., None]),
        lse if lse is None else typed_like(lse, by_row),
        stats,
    )


def _through_xla(
    run: Callable[..., None], call: Call, shapes: Any, operands: Operands, rows: Any
) -> Any:
    def callback(_context: Any, *buffers: Any) -> None:
        run(call, *jax.tree.map(np.asarray, buffers))

    in_turn = any(name in operands for name in ONE_FOR_A_CALL)
    method = "sequential" if in_turn else "expand_dims"
    kernel = buffer_callback(callback, shapes, vmap_method=method)
    final = jax.custom_jvp(lambda operands, rows: kernel(operands, rows))
    final.defjvp(_refuse_derivative)
    return vary(final(operands, rows), varying_axes(operands))


def _refuse_derivative(*_: Any) -> NoReturn:
    raise NotImplementedError(
        "fastattn.jax has no second derivative: use jax.nn.dot_product_attention for that"
    )


def _run_forward(call: Call, results: Any, operands: Operands, _: Any) -> None:
    mapped = results[0].shape[: results[0].ndim - len(call.shape)]
    _core.forward(*_arguments(call, operands, mapped), *results)
    if call.empty_lse not in (None, -np.inf):
        results[1][results[1] == -np.inf] = call.empty_lse


def _run_backward(call: Call, gradients: Operands, operands: Operands, rows: Any) -> None:
    mapped = jax.tree.leaves(gradients)[0].shape[: rows[0].ndim - len(call.shape)]
    rows = jax.tree.map(lambda x: _spread(x, mapped), rows)
    results = [gradients.get(name) for name in DIFFERENTIABLE]
    results = [x._parts() if isinstance(x, StructuredBias) else x for x in results]
    _core.backward(*_arguments(call, operands, mapped), *rows, *results)


def _spread(x: Any, mapped: tuple[int, ...]) -> Any:
    """Give an array the full size of each axis that `vmap` added, as a view."""
    return np.broadcast_to(x, mapped + x.shape[len(mapped) :]) if mapped else x


def _arguments(call: Call, operands: Operands, mapped: tuple[int, ...]) -> tuple[Any, ...]:
    """Return q, k, v and the options, as the extension takes them."""
    options = dict(call.options)
    for name, x in operands.items():
        if name == "seed":
            options[name] = int(x) if x.ndim == 0 else int(x[0]) << 32 | int(x[1])
        elif name == "window":
            options[name] = x.tolist()
        elif name in DIFFERENTIABLE:
            # Each mapped entry has its own gradient, even of an input that they all share.
            options[name] = jax.tree.map(lambda part: _spread(part, mapped), x)
        else:
            options[name] = x
    return options.pop("q"), options.pop("k"), options.pop("v"), options
