"""The same calls, on the same arrays, in this build and in another checkout's."""

import functools
import importlib
import statistics
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import fastattn

from .. import targets
from ..kernels.workloads import SHAPES
from ..lib.checking import require_rms, same_bits
from ..lib.compare import compare
from ..lib.problems import DECODE, HALVES, TOLERANCE, WORKLOADS, Problem, normal
from ..lib.rows import Group, Result, Settings
from ..lib.timing import Call
from ..options import caches, calls, decoding, masks

#: Returns a row's call on a build.
Caller = Callable[[ModuleType], Call]


def _take_out_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "fastattn"]
    return {name: sys.modules.pop(name) for name in names}


@functools.cache
def _other_build(folder: Path) -> ModuleType:
    """Import it under its own name, with ours out of the way, so that no part of it finds ours."""
    ours = _take_out_modules()
    sys.path.insert(0, str(folder))
    try:
        other = importlib.import_module("fastattn")
    finally:
        sys.path.remove(str(folder))
        _take_out_modules()
        sys.modules.update(ours)
    if not Path(other.__file__).is_relative_to(folder):
        raise ImportError(f"fastattn came from {other.__file__}, and not from {folder}")
    return other


def _forward(make: Callable[[], Problem], **options: str) -> Caller:
    p = make()
    return lambda build: p.ours(build, **options).call


def _backward(make: Callable[[], Problem]) -> Caller:
    p = make()
    return lambda build: p.both_passes(p.q, build)


def _masked(name: str, backward: bool) -> Caller:
    p = masks.self_attention(masks.SPARSE_HEADS)

    def caller(build: ModuleType) -> Call:
        mask = masks.builder(name, build=build)()
        return p.both_passes(p.q, build, mask=mask) if backward else p.ours(build, mask=mask).call

    return caller


def _cached(name: str, dtype: str) -> Caller:
    p = DECODE[name].problem()
    return lambda build: partial(caches.holding(p.k, p.v, dtype, build).attend, p.q, causal=False)


def _steps(dtype: str) -> Caller:
    x = normal(1, 12, 1, 64)
    return lambda build: partial(caches.first_steps, x, dtype, build)


def _paged(name: str) -> Caller:
    return partial(decoding.paged, DECODE[name].problem(), 16, "HLD")


def _callers() -> dict[str, Callable[[], Caller]]:
    forward = {name: shape.problem for name, shape in WORKLOADS.items()}
    for name in "bert", "gpt2", *DECODE:
        problem = WORKLOADS[name].problem
        forward |= {f"{name}-{x}": partial(problem, x) for x in ("float64", *HALVES)}
        forward[f"{name}-LHD"] = partial(problem, layout="LHD")
    forward |= {name: row.problem for name, row in (SHAPES | calls.ROWS).items() if not row.without}
    forward |= {name: shape.problem for name, shape in (decoding.DENSE | decoding.NARROW).items()}
    found = {name: partial(_forward, make) for name, make in forward.items()}
    for name in "bert", "gpt2":
        found[f"{name}-backward"] = partial(_backward, forward[name])
        found[f"{name}-bfloat16-backward"] = partial(_backward, forward[f"{name}-bfloat16"])
        for x in "high", "low":
            found[f"{name}-{x}"] = partial(_forward, forward[name], precision=x)
    for name in targets.MASKS:
        found |= {name + "-backward" * x: partial(_masked, name, x) for x in (False, True)}
    for name in DECODE:
        found |= {f"{name}-cache-{x}": partial(_cached, name, x) for x in caches.TYPES}
        found[f"{name}-paged"] = partial(_paged, name)
    return found | {f"steps-{x}": partial(_steps, x) for x in ("float32", "int8")}


def _row(name: str, make: Callable[[], Caller], settings: Settings) -> Result:
    caller = make()
    pair = {"fastattn": caller(fastattn), "plain": caller(_other_build(settings.against))}
    ours, theirs = (x if isinstance(x, tuple) else (x,) for x in (f() for f in pair.values()))
    # Each build may use all the error that its arithmetic is allowed.
    most = 2 * targets.MOST_ERROR.get(name.rpartition("-")[2], TOLERANCE[ours[0].dtype.name])
    gap = max(require_rms(name, a, b, most) for a, b in zip(ours, theirs, strict=True))
    result = compare(settings, pair, targets.OTHER_BUILD)
    result.figures["time: other"] = result.raw["seconds"]["plain"]
    result.figures["bits"] = "same" if same_bits(ours, theirs) else f"DIFFER by {gap:.0e}"
    return result


def _summary(results: dict[str, Result], _: Settings) -> Result:
    mean = statistics.geometric_mean(x.figures["relative"] for x in results.values())
    same = sum(x.figures["bits"] == "same" for x in results.values())
    return Result({"relative": mean, "bits": f"{same} of {len(results)} same"})


GROUPS = {
    "builds": Group(
        "Our time over the other build's. The last line is the geometric mean.",
        {name: partial(_row, name, make) for name, make in _callers().items()},
        quick=" ".join([*WORKLOADS, "bert-backward gpt2-backward bert-low dec-gqa-cache-int8"]),
        seconds=3,
        summary=_summary,
    )
}
