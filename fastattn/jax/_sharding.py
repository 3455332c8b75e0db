"""Calls on several devices: each computes its own batch entries and heads.

XLA cannot split a callback by itself, and `custom_partitioning` loses the callbacks of the function
that it is given. So a call whose operands lie on a mesh is wrapped in `jax.shard_map`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer
from jax.experimental.shard_alike import shard_alike
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from .._mask import Mask

#: For each axis of an array, the mesh axes that it is split over.
Axes = tuple[tuple[Any, ...], ...]


def varying_axes(tree: Any) -> frozenset[Any]:
    """Return the axes of an enclosing `shard_map` over which any of these arrays differs."""
    types = (jax.typeof(x).manual_axis_type for x in jax.tree.leaves(tree))
    return frozenset().union(*(kind.varying for kind in types))


def vary(tree: Any, axes: frozenset[Any]) -> Any:
    """Mark arrays as differing over `axes`. JAX then sums a shared array's gradient over them."""

    def cast(x: Any) -> Any:
        missing = tuple(sorted(axes - varying_axes(x), key=str))
        return jax.lax.pcast(x, missing, to="varying")

    return jax.tree.map(cast, tree) if axes else tree


def typed_like(x: Any, model: Any) -> Any:
    """Give a callback's result the explicit axes of an array that broadcasts to it.

    A callback loses those that `Split` has not handled. No function can name the one that `vmap`
    maps, but an operation on both arrays passes it on, and XLA then removes that operation.
    """
    if not (sharding := jax.typeof(model).sharding).mesh.explicit_axes:
        return x
    x = jax.sharding.reshard(x, sharding)  # type: ignore[no-untyped-call]
    return jnp.where(model == 0, x, x)


class Split(NamedTuple):
    """How a call is spread over a mesh."""

    mesh: AbstractMesh
    layout: str
    work: Axes  # of the batch axes and then the heads
    result: Axes  # as q is split, which may be by tokens too

    def parts(self, axes: Iterable[Any]) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def of_result(self) -> Axes:
        """Return `work` in the order of the result's axes."""
        *batch, heads = self.work
        return (*batch, (), heads, ()) if self.layout == "LHD" else (*batch, heads, (), ())

    def of_operand(self, name: str, shape: tuple[int, ...]) -> Axes:
        places = _places(name, len(shape), len(self.work) - 1, self.layout)
        split = {i: axes for i, axes in zip(places, self.work, strict=False) if shape[i] > 1}
        return tuple(split.get(i, ()) for i in range(len(shape)))

    def local_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(n // self.parts(axes) for n, axes in zip(shape, self.of_result(), strict=True))

    def run(self, function: Callable[[Any], Any], operands: dict[str, Any]) -> Any:
        """Call `function` on each device's part. It returns the result and the lse, or None."""
        placed, specs = {}, {}
        for name, tree in operands.items():
            arrays, structure = jax.tree.flatten(tree)
            splits = [self.of_operand(name, x.shape) for x in arrays]
            placed[name] = jax.tree.unflatten(structure, list(map(self._move, arrays, splits)))
            specs[name] = jax.tree.unflatten(structure, list(map(_spec, splits)))
        out_specs = _spec(self.of_result()[:-1])
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=(specs,), out_specs=out_specs)
        out, lse = jax.tree.map(lambda x: self._move(x, self.result[: x.ndim]), mapped(placed))
        if self.mesh.auto_axes and out.shape == operands["q"].shape:
            out, _ = shard_alike(out, operands["q"])  # type: ignore[no-untyped-call]
        return out, lse

    def _move(self, x: Any, split: Axes) -> Any:
        """Explicit axes are part of an array's type. XLA moves data along the others by itself."""
        if not (explicit := self.mesh.explicit_axes):
            return x
        typed = tuple(tuple(axis for axis in axes if axis in explicit) for axes in split)
        return jax.sharding.reshard(x, NamedSharding(self.mesh, _spec(typed)))  # type: ignore[no-untyped-call]


def plan(operands: dict[str, Any], shape: tuple[int, ...], layout: str) -> Split | None:
    """Decide how to split a call whose result has this shape. None means that there is no mesh."""
    if jax.device_count() == 1:
        return None
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(operands))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes or mesh.auto_axes), None)
    if mesh is None or jax.sharding.get_abstract_mesh().manual_axes:  # the caller has split it
        return None
    batch_axes = len(shape) - 3
    places = _places("q", len(shape), batch_axes, layout)
    sizes = _common_sizes(operands, [shape[i] for i in places], layout)
    work: list[tuple[Any, ...]] = [()] * len(places)

    def assign(axis: Any, candidates: Iterable[int]) -> None:
        for i in candidates:
            if sizes[i] % mesh.shape[axis] == 0 and not any(axis in axes for axes in work):
                work[i] += (axis,)
                sizes[i] //= mesh.shape[axis]

    for name in "qkv":
        given = _split_of(operands[name])
        for i, place in enumerate(places):
            for axis in given[place]:
                assign(axis, [i])
    # Only XLA knows how a traced array lies along automatic axes. Meshes usually have the batch
    # first and the heads second. If the guess is wrong, XLA exchanges parts, and gathers nothing.
    if any(isinstance(operands[name], Tracer) for name in "qkv"):
        for axis in mesh.auto_axes:
            if mesh.shape[axis] > 1:
                assign(axis, sorted(range(len(work)), key=lambda i: len(work[i])))

    split = Split(mesh, layout, tuple(work), ())
    q = operands["q"]
    is_like_q = q.shape[:-1] == shape[:-1] and any(_split_of(q))
    return split._replace(result=(*_split_of(q)[:-1], ()) if is_like_q else split.of_result())


def _places(name: str, ndim: int, batch_axes: int, layout: str) -> list[int]:
    """Return where an operand has the batch axes, and then the heads if it has any."""
    if name in ("seed", "window"):
        return []
    if name == "key_mask" or ndim == batch_axes:
        return [*range(batch_axes)]
    return [*range(batch_axes), batch_axes + (name in ("q", "k", "v") and layout == "LHD")]


def _common_sizes(operands: dict[str, Any], sizes: list[int], layout: str) -> list[int]:
    """Return the most parts into which each batch axis, and the heads, can be cut."""
    if "seed" in operands or 0 in sizes:
        return [1] * len(sizes)  # the pattern of dropout depends on an entry's place in the call
    for name, tree in operands.items():
        for x in jax.tree.leaves(tree):
            for i, place in enumerate(_places(name, x.ndim, len(sizes) - 1, layout)):
                if x.shape[place] > 1:
                    sizes[i] = math.gcd(sizes[i], x.shape[place])
    if isinstance(mask := operands.get("mask"), Mask):  # it is static, so every device gets all
        for i, size in enumerate(mask.shape[:-2], len(sizes) - len(mask.shape[:-2])):
            if size > 1:
                sizes[i] = 1
    return sizes


def _split_of(x: Any) -> Axes:
    sharding = jax.typeof(x).sharding if isinstance(x, Tracer) else x.sharding
    spec = tuple(sharding.spec) if isinstance(sharding, NamedSharding) else ()
    padded = spec + (None,) * (x.ndim - len(spec))
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in padded)


def _spec(split: Axes) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in split))  # type: ignore[no-untyped-call]
