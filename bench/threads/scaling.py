"""How speed grows with threads: one call on 1, 2, 4 and more, in turns with PyTorch's."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..lib.baselines import builders
from ..lib.checking import Checker, Wrong, same_bits
from ..lib.compare import judged
from ..lib.problems import WORKLOADS, Shape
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


GROUPS = {
    "scaling": Group(
        "The gain over one thread, and its share of the thread count. The bits must not change.",
        {name: partial(_row, shape, False) for name, shape in SHAPES.items()}
        | {f"{x}-backward": partial(_row, SHAPES[x], True) for x in ("bert", "gpt2", "one-head")},
        quick="bert gpt2 dec-gqa dec-small gpt2-backward",
        seconds=4,
        baselines=["torch"],
    )
}
