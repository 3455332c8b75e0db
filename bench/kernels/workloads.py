"""The workloads in each type and layout, their backward pass, and shapes that fill no tile."""

import statistics
from functools import partial

import numpy as np

from .. import targets
from ..lib.checking import exact_passes, require_close
from ..lib.compare import ProblemRow, compare
from ..lib.problems import (
    HALVES,
    LONG,
    TOLERANCE,
    WORKLOADS,
    Array,
    Problem,
    Shape,
    Work,
    normal,
    placed,
)
from ..lib.roofline import UNITS, at_peak
from ..lib.rows import Group, Result, Settings

LIBRARIES = ("torch", "ort", "openvino")
BACKWARD_WORK = 3.5  # times the forward pass's: two products forward and five backward


def workload(
    name: str, dtype: str = "float32", cache: str | None = None, layout: str = "HLD"
) -> ProblemRow:
    shape, target = WORKLOADS[name], targets.of_workload(name, dtype, cache, layout)
    problem = partial(shape.problem, dtype, cache, layout)
    if "relative" not in target:
        return ProblemRow(problem, target)
    return ProblemRow(problem, target, shape.problem, "float32" if layout == "HLD" else "HLD")


def _each(suffix: str = "", **variant: str) -> dict[str, ProblemRow]:
    return {name + suffix: workload(name, **variant) for name in WORKLOADS}


def _mean(results: dict[str, Result], _: Settings) -> Result | None:
    speed_ups = [x.figures["speed-up"] for x in results.values() if "speed-up" in x.figures]
    if len(speed_ups) < len(WORKLOADS):
        return None
    return Result({"speed-up": statistics.geometric_mean(speed_ups)}, targets.MEAN)


def check_passes(problem: Problem, d_out: Array, results: dict[str, list[Array]]) -> None:
    """Compare every number of each one's result, dq, dk and dv with float64."""
    for head in np.ndindex(d_out.shape[:2]):
        arrays = [x[head] for x in (problem.q, problem.k, problem.v, d_out)]
        exact = exact_passes(arrays, problem.causal)
        for who, given in results.items():
            for x, want in zip(given, exact, strict=True):
                require_close(who, x[head], want, TOLERANCE[d_out.dtype.name])


def _backward(name: str, dtype: str, settings: Settings) -> Result:
    problem = WORKLOADS[name].problem(dtype)
    d_out = placed(normal(*problem.q.shape).astype(problem.q.dtype))
    calls = {"fastattn": problem.both_passes(d_out)}
    results = {"fastattn": calls["fastattn"]()}
    if "torch" in settings.baselines:
        from ..lib.baselines import torch

        theirs = torch.both_passes([problem.q, problem.k, problem.v, d_out], problem.causal)
        calls["PyTorch: sdpa"], results["PyTorch"] = theirs, list(map(torch.array, theirs()))
    check_passes(problem, d_out, results)
    forward = problem.work()
    work = forward._replace(operations=BACKWARD_WORK * forward.operations)
    if dtype == "float32":
        return compare(settings, calls, targets.BACKWARD[name], work)
    calls["plain"] = WORKLOADS[name].problem().both_passes(placed(d_out.astype(np.float32)))
    return compare(settings, calls, targets.of_bfloat16(name, backward=True), work, "float32")


def _bfloat16_decoding(rows: int, settings: Settings) -> Result:
    shape, target = Shape(1, 8 * rows, 8, 1, 32768, 128), targets.of_bfloat16_decoding()
    result = ProblemRow(partial(shape.problem, "bfloat16"), target, shape.problem, "float32")(
        settings
    )
    result.figures["roofline: bandwidth"] = result.raw["seconds"]["read"] / result.figures["time"]
    return result


def _peak(unit: str, settings: Settings) -> Result:
    work = Work(1e9, 0, unit)
    (seconds,) = settings.times({unit: at_peak(work, settings.threads)}).values()
    return Result({"GFLOP/s": work.operations / seconds / 1e9 / settings.threads})


SHAPES = {
    "D=40": ProblemRow(Shape(2, 8, 8, 1024, 1024, 40).problem, targets.AWKWARD_SIZE),
    "D=72": ProblemRow(Shape(2, 8, 8, 729, 729, 72).problem, targets.AWKWARD_SIZE),
    "D=88": ProblemRow(Shape(2, 16, 16, 257, 257, 88).problem, targets.AWKWARD_SIZE),
    "keys=77": ProblemRow(Shape(2, 8, 8, 4096, 77, 64).problem, targets.AWKWARD_SIZE),
    "keys=77-D=40": ProblemRow(Shape(2, 8, 8, 4096, 77, 40).problem, targets.AWKWARD_SIZE),
    "keys=32": ProblemRow(Shape(2, 8, 8, 4096, 32, 64).problem, targets.AWKWARD_SIZE),
    "tokens=49": ProblemRow(Shape(256, 3, 3, 49, 49, 32).problem, targets.SHORT_SEQUENCES),
    "tokens=32": ProblemRow(Shape(64, 12, 12, 32, 32, 64).problem, targets.SHORT_SEQUENCES),
    "tokens=20": ProblemRow(Shape(128, 12, 12, 20, 20, 32).problem, targets.SHORT_SEQUENCES),
    # One row past a power of two, as in a ViT with a class token.
    **{
        f"L={L}": ProblemRow(Shape(1, 4, 4, L, L, 64).problem, targets.AHEAD)
        for L in (17, 129, 257)
    },
    **{
        f"dec-D={D}": ProblemRow(Shape(1, 8, 8, 1, 8192, D).problem, targets.LEVEL)
        for D in (8, 16, 59)
    },
}

GROUPS = {
    "peaks": Group(
        "The rate of each unit that multiplies, for each thread.",
        {unit: partial(_peak, unit) for unit in UNITS},
        quick="*",
        seconds=0.5,
    ),
    "float32": Group(
        "The workloads. The last line is the geometric mean.",
        _each(),
        quick="*",
        seconds=4,
        baselines=(*LIBRARIES, "numpy"),
        summary=_mean,
    ),
    "float64": Group("In float64.", _each(dtype="float64"), "bert gpt2", baselines=["torch"]),
    "float16": Group(
        "In float16. In the rows named *-cache, only K and V are.",
        _each(dtype="float16") | _each("-cache", cache="float16"),
        usual="bert gpt2 minilm dec-mha-cache dec-gqa-cache",
        baselines=LIBRARIES,
    ),
    "bfloat16": Group(
        "In bfloat16, also with backward. In the rows named *-cache, only K and V are.",
        _each(dtype="bfloat16")
        | {f"{name}-backward": partial(_backward, name, "bfloat16") for name in targets.BACKWARD}
        | _each("-cache", cache="bfloat16"),
        usual=" ".join([*LONG, "minilm *-backward dec-mha-cache dec-gqa-cache"]),
        quick="bert gpt2 llama *-backward dec-gqa-cache",
        baselines=LIBRARIES,
    ),
    "bfloat16-decoding": Group(
        "That many rows for each of 8 KV heads of 32,768 x 128.",
        {f"rows-{rows}": partial(_bfloat16_decoding, rows) for rows in (16, 32, 64)},
        quick="rows-16 rows-32",
    ),
    "LHD": Group(
        "With tokens before heads in memory.",
        _each(layout="LHD")
        | {
            name: row for x in HALVES for name, row in _each(f"-{x}", dtype=x, layout="LHD").items()
        },
        usual="bert whisper gpt2 llama minilm vit",
        baselines=("torch", "ort"),
    ),
    "backward": Group(
        "A forward and a backward pass, counted as 3.5 times the forward operations.",
        {name: partial(_backward, name, "float32") for name in targets.BACKWARD},
        quick="gpt2",
        seconds=8,
        baselines=["torch"],
    ),
    "shapes": Group(
        "Shapes that fill no whole register block.", SHAPES, quick="L=* dec-*", baselines=LIBRARIES
    ),
}
