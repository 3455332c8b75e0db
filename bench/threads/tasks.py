"""How evenly each large workload would divide among many cores, from the planner's tasks.

Nothing is timed: this simulates the hand-out of tasks, at the planner's estimate of their costs.
"""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterable

import numpy as np

from fastattn import _core

from ..lib.problems import DECODE, LONG, SHORT, Shape
from ..lib.rows import Group, Result, Settings

SHAPES = LONG | SHORT | DECODE
SHAPES["one-head"] = Shape(1, 1, 1, 16384, 16384, 64, causal=True)
SHAPES["dec-one-kv-head"] = Shape(1, 8, 1, 1, 131072, 128)
ROWS = [*SHAPES, *(f"{name}-backward" for name, shape in SHAPES.items() if shape.L > 1)]
THREADS = (16, 64, 256)


def finish_time(costs: Iterable[float], threads: int) -> float:
    """Hand each task, in order, to the first thread that is free."""
    free_at = [0.0] * threads
    for cost in costs:
        heapq.heapreplace(free_at, free_at[0] + cost)
    return max(free_at)


def _row(name: str, _: Settings) -> list[Result]:
    B, H, Hkv, L, S, D, causal = SHAPES[name.removesuffix("-backward")]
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
    "tasks": Group(
        "Simulated, not timed: how busy the planner's tasks would keep that many threads.",
        {name: functools.partial(_row, name) for name in ROWS},
    )
}
