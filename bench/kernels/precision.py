"""The lower precisions against our exact kernels, the baselines and their unit's peak."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import targets
from ..lib.checking import Checker, require_rms, rms_error
from ..lib.compare import baseline_forms
from ..lib.problems import HALVES, LONG, WORKLOADS, Form, Problem, Shape, dtype_named, placed
from ..lib.roofline import at_peak
from ..lib.rows import Group, Result, Settings
from ..lib.timing import Call
from . import sweep

CEILINGS = {name: targets.MOST_ERROR[name] for name in ("high", "low")}
ROUNDING = {"float16": 2**-11, "bfloat16": 2**-8}  # of a result in that type
TRIAL = Shape(1, 2, 2, 512, 512, 64)  # on which a baseline's half types must beat its float32
HALF_GAIN = 0.9  # of the time, at most; some libraries only widen them, and take the same


def _result(form: Form) -> Any:
    return form.read(form.call())


def _forms(problem: Problem, baseline: str, threads: int) -> dict[str, Form]:
    """Return the forms that do not refuse a problem."""

    def runs(form: Form) -> None:
        form.call()

    return baseline_forms(problem, Settings(threads, 0, 0, [baseline]), runs)[0]


@functools.cache
def _fast_types(baseline: str, threads: int) -> list[str]:
    """Return float32, and any half type in which a baseline is faster. Most are far slower."""

    def seconds(dtype: str) -> float:
        calls = {
            name: x.call for name, x in _forms(TRIAL.problem(dtype), baseline, threads).items()
        }
        return min(Settings(threads, 0, 2).times(calls).values(), default=np.inf)

    plain = seconds("float32")
    return ["float32", *(dtype for dtype in HALVES if seconds(dtype) < HALF_GAIN * plain)]


def _rivals(problem: Problem, settings: Settings) -> dict[str, Form]:
    found = {}
    for baseline in settings.baselines:
        for dtype in _fast_types(baseline, settings.threads):
            arrays = {x: placed(getattr(problem, x).astype(dtype_named(dtype))) for x in "qkv"}
            forms = _forms(dataclasses.replace(problem, **arrays), baseline, settings.threads)
            found |= {f"{label}, {dtype}": form for label, form in forms.items()}
    return found


def lower_precisions(
    make: Callable[[], Problem],
    settings: Settings,
    *,
    is_long: bool = False,
    random: Callable[[], Problem] | None = None,
) -> list[Result]:
    """`random` gives standard normal numbers in the same shape, where the problem has others."""
    problem, twin = make(), random and random()
    exact = Checker(problem, problem.ours()).ours
    rivals = _rivals(problem, settings)
    errors = {label: rms_error(_result(form), exact) for label, form in rivals.items()}
    calls: dict[str, Call] = {x: rivals[x].call for x in rivals if errors[x] <= CEILINGS["low"]}
    calls["exact"] = problem.ours().call
    for name, ceiling in CEILINGS.items():
        form, most = problem.ours(precision=name), ceiling + ROUNDING.get(problem.q.dtype.name, 0)
        calls[name], errors[name] = form.call, require_rms(name, _result(form), exact, most)
        if errors[name]:
            work = problem.work(name)
            if (name, work.unit) == ("high", "bfloat16-tiles"):  # which takes three products
                work = work._replace(operations=3 * work.operations)
            calls[f"{name} peak"] = at_peak(work, settings.threads)
        if twin:
            calls[f"{name} random"] = twin.ours(precision=name).call
    times = settings.times(calls, baselines=rivals.keys() & calls.keys())

    def result(name: str) -> Result:
        seconds, least = times[name], targets.least_gain(name) if is_long else 1
        figures = {"time": seconds, "time: exact": times["exact"], "gain": times["exact"] / seconds}
        figures["error"] = errors[name] or "exact"
        target = (
            {"gain": least} if least > 1 else {"gain": 1 / targets.NOISE} if errors[name] else {}
        )
        if f"{name} peak" in times:
            figures["roofline"] = times[f"{name} peak"] / seconds
        if twin:
            figures |= {"relative": seconds / times[f"{name} random"], "against": "random"}
            target |= targets.REAL_TENSORS
        if fit := [label for label in rivals if errors[label] <= CEILINGS[name]]:
            best = min(fit, key=times.__getitem__)
            figures |= {"speed-up": times[best] / seconds, "baseline": best}
        return Result(figures, target, name, raw={"seconds": times})

    return [result(name) for name in CEILINGS]


def _in_sweep(make: Callable[[], Problem], settings: Settings) -> list[Result]:
    return lower_precisions(make, dataclasses.replace(settings, baselines=()))


GROUPS = {
    "precision": Group(
        "The gain is over our exact call. A baseline may use any type that keeps the ceiling.",
        {
            name: functools.partial(lower_precisions, shape.problem, is_long=name in LONG)
            for name, shape in WORKLOADS.items()
        }
        | {
            f"{name}-{dtype}": functools.partial(
                lower_precisions, functools.partial(shape.problem, dtype)
            )
            for name, shape in LONG.items()
            for dtype in HALVES
        }
        | {
            f"sweep-{x}": functools.partial(_in_sweep, row.problem) for x, row in sweep.ROWS.items()
        },
        usual=" ".join(WORKLOADS),
        quick="bert gpt2",
        seconds=4,
        baselines=("torch", "ort", "openvino"),
    )
}
