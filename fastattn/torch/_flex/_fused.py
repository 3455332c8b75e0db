"""Attention with a `score_mod` inside the kernels: as built-in options, or else as a program."""

from __future__ import annotations

import logging
import math
from typing import Any

import torch
from torch import Tensor

from ..._biases import RelativeBias
from ..._mask import Mask
from .. import _private, _program
from .._dispatch import attend
from .._kernel import Options, result_type, sums_type
from .._program import InexactError, Instruction, Table
from ._blocks import Sizes
from ._graph import Graph
from ._hoist import Hoisted, Kind, UnsupportedError, make_table
from ._lower import SLOT, Access, Lowered, lower

_LOG = logging.getLogger("fastattn")
_LOWERED: dict[tuple[Any, ...], Lowered | str] = {}  # by signature. A string says why not.
_MOST_REMEMBERED = 256
_REPORTED: set[str] = set()


class _ShortTableError(Exception):
    """A table has fewer entries than there are queries, say. Kept pairs may yet stay within it."""


def attend_fused(
    q: Tensor, k: Tensor, v: Tensor, graph: Graph, mask: Mask | None, scale: float, order: str
) -> tuple[Tensor, Tensor] | None:
    """Return the result and the log-sum-exp, or None if the function has to run in PyTorch."""
    if not _program.can_run(q, k, v, *graph.tensors.values()):
        return None
    dtype, trusts_sizes = sums_type(result_type(q, k, v)), True
    try:
        while True:
            lowered = _lower(graph, dtype, trusts_sizes)
            try:
                return _attend(q, k, v, lowered, graph, mask, scale, order)
            except _ShortTableError:
                trusts_sizes = False
            except InexactError:
                if lowered.dtype is torch.float64:
                    raise UnsupportedError("integers that overflow, or exceed 2**52") from None
                dtype = torch.float64
    except UnsupportedError as error:
        if str(error) not in _REPORTED:
            _REPORTED.add(str(error))
            _LOG.warning(
                "score_mod runs in PyTorch, several times slower, because it has %s", error
            )
        return None


def _lower(graph: Graph, dtype: torch.dtype, trusts_sizes: bool) -> Lowered:
    output = graph.examples[graph.output]
    modes = torch.is_grad_enabled(), *(node.has_grad for node in graph.nodes)
    key = dtype, trusts_sizes, output.dtype, output.shape, *modes, *graph.signature
    lowered = None if graph.is_opaque else _LOWERED.get(key)
    if lowered is None:
        try:
            with _private.unwatched():
                lowered = lower(graph, dtype, trusts_sizes)
        except UnsupportedError as error:
            lowered = str(error)
        if len(_LOWERED) >= _MOST_REMEMBERED:
            _LOWERED.clear()
        if not graph.is_opaque:
            _LOWERED[key] = lowered
    if isinstance(lowered, str):
        raise UnsupportedError(lowered)
    return lowered


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lowered: Lowered,
    graph: Graph,
    mask: Mask | None,
    scale: float,
    order: str,
) -> tuple[Tensor, Tensor]:
    sizes = q.shape[0], q.shape[1], q.shape[2], k.shape[2]
    made: dict[Hoisted, Tensor] = {}
    for source, _ in lowered.tables:
        if source not in made:
            made[source] = make_table(source, graph, sizes, mask)
            if made[source].is_inference() and torch.is_grad_enabled():
                made[source] = made[source].clone()  # which autograd can save
    tables = [_arrange(made[x.source], x, sizes) for x in lowered.tables]
    options: Options = {"scale": scale} if mask is None else {"scale": scale, "mask": mask}
    built_in = _as_options(lowered.instructions, tables, scale, sizes)
    if built_in is not None:
        return attend(q, k, v, options | built_in, order, True)  # type: ignore[no-any-return]
    if lowered.dtype is torch.float64:
        q, k, v = q.double(), k.double(), v.double()
    return _program.attend(q, k, v, lowered.instructions, tables, options, order)


def _arrange(values: Tensor, access: Access, sizes: Sizes) -> Table:
    """Bring a hoisted value's axes into a table's order. Only merging several slots may copy."""
    kind = access.source.kind
    if not access.axes:
        values = values[..., None, None] if kind is Kind.BY_QUERY else values[:, :, None, :, None]
        return Table(values, kind is Kind.BY_DISTANCE)
    labels: list[str | int] = ["b", "h", "i" if kind is Kind.BY_QUERY else "j", *access.axes]
    # Of two axes with one label, the hoisted value's own has size 1, and is dropped.
    index: list[Any] = [0 if x in access.axes else slice(None) for x in labels[:3]]
    for label, size in zip(access.axes, values.shape[3:], strict=True):
        needed = dict(zip("bhij", sizes, strict=True)).get(str(label), size)
        if size < needed:
            raise _ShortTableError
        index.append(label if isinstance(label, int) else slice(needed))
    values = values[tuple(index)]
    labels = [x for x, part in zip(labels, index, strict=True) if isinstance(part, slice)]
    places = sorted(range(len(labels)), key=lambda n: ("b", "h", "i", "j", SLOT).index(labels[n]))
    shape = [values.shape[labels.index(x)] if x in labels else 1 for x in "bhij"]
    return Table(values.permute(places).reshape(*shape, -1), kind is Kind.BY_DISTANCE)


def _as_options(
    code: list[Instruction], tables: list[Table], scale: float, sizes: Sizes
) -> Options | None:
    """Recognise ``cap * tanh(factor * score) + table``, with any of its parts left out."""
    if any(name == "check" for name, _, _ in code):
        return None
    place, table, sign = len(code) - 1, None, 1
    name, operands, _ = code[place]
    if name in ("add", "subtract"):
        for this, other in (operands, operands[::-1])[: 2 if name == "add" else 1]:
            if code[other][0] == "load":
                place, table, sign = this, tables[int(code[other][2])], 1 if name == "add" else -1
                break
    place, factor = _without_factors(code, place)
    options: Options = {}
    if code[place][0] == "tanh" and 1e-6 < factor < 1e6:
        options["softcap"] = factor
        place, inner = _without_factors(code, code[place][1][0])
        factor *= inner
    if code[place][0] != "score" or not 1e-20 < abs(factor * scale) < 1e20:
        return None
    options["scale"] = factor * scale
    if table is None:
        return options

    values = table.values[..., 0]
    if sign < 0 or not values.is_floating_point():
        if min(values.shape[2:]) > 1:
            return None  # that would copy a whole matrix
        values = (values if values.is_floating_point() else values.double()) * sign
    if not table.by_distance:
        return options | {"bias": values}
    # A relative table has an odd width, and its middle is at the query's position.
    odd = torch.nn.functional.pad(values[:, :, 0], (0, 1 - values.shape[3] % 2))
    return options | {"bias": RelativeBias(odd), "q_offset": odd.shape[2] // 2 - (sizes[2] - 1)}


def _without_factors(code: list[Instruction], place: int) -> tuple[int, float]:
    """Return what the value at `place` is a constant multiple of, and that constant."""
    factor = 1.0
    while code[place][0] in ("multiply", "divide"):
        name, (x, y), _ = code[place]
        if code[y][0] != "constant" or not 0 < abs(code[y][2]) < math.inf:
            break
        place, factor = x, factor * code[y][2] if name == "multiply" else factor / code[y][2]
    return place, factor
