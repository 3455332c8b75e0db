"""How evenly each large workload would divide among many cores, from the planner's tasks.

Nothing is timed: this simulates the hand-out of tasks, at the planner's estimate of their costs.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterable

import numpy as np

from fastattn import _core

from .lib import command
from .lib.problems import DECODE, LONG, SHORT, Shape

SHAPES = LONG | SHORT | DECODE
SHAPES["one-head"] = Shape(1, 1, 1, 16384, 16384, 64, causal=True)
SHAPES["dec-one-kv-head"] = Shape(1, 8, 1, 1, 131072, 128)
ROWS = [*SHAPES, *(f"{name}-backward" for name, shape in SHAPES.items() if shape.L > 1)]


def finish_time(costs: Iterable[float], threads: int) -> float:
    """Hand each task, in order, to the first thread that is free."""
    free_at = [0.0] * threads
    for cost in costs:
        heapq.heapreplace(free_at, free_at[0] + cost)
    return max(free_at)


def _row(name: str, threads: int) -> command.Record:
    B, H, Hkv, L, S, D, causal = SHAPES[name.removesuffix("-backward")]
    q, kv = np.zeros((B, H, L, D), np.float32), np.zeros((B, Hkv, S, D), np.float32)
    options = {"causal": causal, "threads": threads}
    _, tasks = _core.plan(q, kv, kv, options, name.endswith("-backward"))
    costs = [task["cost"] for task in tasks]
    return {
        "name": name,
        "tasks": len(costs),
        "largest": max(costs) / sum(costs),
        "efficiency": sum(costs) / threads / finish_time(costs, threads),
    }


def main() -> None:
    args = command.start(command.parser(__doc__, ROWS, threads=64).parse_args())
    records = command.each(args.rows, lambda name: _row(name, args.threads))
    cells = [
        {
            "row": record["name"],
            "tasks": str(record["tasks"]),
            "largest task's share": f"{record['largest']:.2%}",
            "efficiency": f"{record['efficiency']:.1%}",
        }
        for record in records
    ]
    title = f"Simulated. One thread's even share is {1 / args.threads:.2%}."
    command.report(args, records, title, command.table(cells))


if __name__ == "__main__":
    main()
