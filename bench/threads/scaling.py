"""How speed grows with threads: timed up to this machine's count, and simulated beyond it."""

import functools
import heapq
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np

from fastattn import _core

from ..lib.baselines import builders
from ..lib.checking import Checker, Wrong, same_bits
from ..lib.compare import judged
from ..lib.problems import DECODE, LONG, SHORT, WORKLOADS, Shape
from ..lib.roofline import roofline
from ..lib.rows import Group, Result, Settings
from ..lib.timing import Call

SHAPES = WORKLOADS | {
    "one-head": Shape(1, 1, 1, 8192, 8192, 64, causal=True),
    "dec-one-kv-head": Shape(1, 8, 1, 1, 131072, 128),
}


def thread_counts(most: int) -> list[int]:
    return [2**i for i in range((most - 1).bit_length())] + [most]


def _torch_on(threads: int, call: Call) -> Call:
    import torch

    def on_threads() -> Any:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        return call()

    return on_threads


def _row(shape: Shape, backward: bool, settings: Settings) -> list[Result]:
    problem, counts = shape.problem(), thread_counts(settings.threads)
    Checker(problem, problem.ours())
    theirs, work = None, None if backward else problem.work()
    if "torch" in settings.baselines:
        from ..lib.baselines.torch import both_passes

        theirs = builders("torch", problem, settings.threads)["sdpa"]().call
        if backward:
            theirs = both_passes([problem.q, problem.k, problem.v, problem.q], problem.causal)
    calls: dict[int, dict[str, Call]] = {}
    for n in counts:
        ours = (
            problem.both_passes(problem.q, threads=n) if backward else problem.ours(threads=n).call
        )
        calls[n] = {"fastattn": ours, **(roofline(work, n) if work else {})}
        # The last turn is on the most threads, so PyTorch is left as it was.
        calls[n] |= {"PyTorch: sdpa": _torch_on(n, theirs)} if theirs else {}
    first = calls[1]["fastattn"]()
    if not all(same_bits(calls[n]["fastattn"](), first) for n in counts[1:]):
        raise Wrong("the bits depend on the number of threads")
    times = settings.times({f"{n} {name}": x for n in counts for name, x in calls[n].items()})

    def result(n: int) -> Result:
        line = judged({name: times[f"{n} {name}"] for name in calls[n]}, {}, work)
        gain = times["1 fastattn"] / times[f"{n} fastattn"]
        line.part, line.figures = f"on {n}", line.figures | {"gain": gain, "efficiency": gain / n}
        return line

    return [result(n) for n in counts]


PLANNED = LONG | SHORT | DECODE
PLANNED["one-head"] = Shape(1, 1, 1, 16384, 16384, 64, causal=True)
PLANNED["dec-one-kv-head"] = Shape(1, 8, 1, 1, 131072, 128)
PLANS = [*PLANNED, *(f"{name}-backward" for name, shape in PLANNED.items() if shape.L > 1)]
THREADS = (16, 64, 256)


def finish_time(costs: Iterable[float], threads: int) -> float:
    """Hand each task, in order, to the first thread that is free."""
    free_at = [0.0] * threads
    for cost in costs:
        heapq.heapreplace(free_at, free_at[0] + cost)
    return max(free_at)


def _simulated(name: str, _: Settings) -> list[Result]:
    B, H, Hkv, L, S, D, causal = PLANNED[name.removesuffix("-backward")]
    q, kv = np.zeros((B, H, L, D), np.float32), np.zeros((B, Hkv, S, D), np.float32)
    results = []
    for threads in THREADS:
        options = {"causal": causal, "threads": threads}
        _, tasks = _core.plan(q, kv, kv, options, name.endswith("-backward"))
        costs = [task["cost"] for task in tasks]
        figures = {"count: tasks": len(costs), "share: largest task": max(costs) / sum(costs)}
        figures["efficiency"] = sum(costs) / threads / finish_time(costs, threads)
        results.append(Result(figures, part=f"on {threads}"))
    return results


GROUPS = {
    "scaling": Group(
        "The gain over one thread, and its share of the thread count. The bits must not change.",
        {name: partial(_row, shape, False) for name, shape in SHAPES.items()}
        | {f"{x}-backward": partial(_row, SHAPES[x], True) for x in ("bert", "gpt2", "one-head")},
        quick="bert gpt2 dec-gqa dec-small gpt2-backward",
        seconds=4,
        baselines=["torch"],
    ),
    "tasks": Group(
        "Simulated, not timed: how busy the planner's tasks would keep that many threads.",
        {name: functools.partial(_simulated, name) for name in PLANS},
    ),
}
