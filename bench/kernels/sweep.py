"""Sweep lengths, head sizes, head counts, layouts and types, and list the losses and cliffs."""

import functools
import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from ..lib.compare import ProblemRow, judged
from ..lib.problems import HALVES, Shape, Work
from ..lib.rows import Group, Result, Settings
from ..lib.tables import duration, shown

DROP = 0.8  # a cliff keeps less than this much of its smaller neighbour's speed
LONGER = 1.15  # or takes this much longer than its larger neighbour

SELF = Shape(1, 4, 4, 512, 512, 64)
CACHE = Shape(1, 8, 8, 1, 8192, 128)


def _series(name: str, shape: Shape, axes: str, sizes: str, **inputs: Any) -> dict[str, ProblemRow]:
    """Return rows in which all of `axes` take each of `sizes`."""
    shapes = {x: shape._replace(**dict.fromkeys(axes.split(), int(x))) for x in sizes.split()}
    return {
        f"{name}={size}": ProblemRow(functools.partial(x.problem, **inputs), {})
        for size, x in shapes.items()
    }


def _rows() -> dict[str, ProblemRow]:
    rows = _series("self-L", SELF, "L S", "1 2 4 8 16 17 32 33 64 65 128 129 256 257 1024 4096")
    rows |= _series("causal-L", SELF._replace(causal=True), "L S", "4 16 17 64 65 256 1024 4096")
    rows |= _series("self-D", SELF, "D", "8 16 24 32 40 48 59 64 72 80 96 112 128 160 192 256")
    rows |= _series("self-H", SELF._replace(L=256, S=256), "heads kv_heads", "1 2 3 5 12 32 64")
    rows |= _series("cross-S", SELF._replace(L=2048), "S", "1 8 32 77 256")
    # These three cross the hand-over from the few-query kernel to the many-query kernel.
    rows |= _series("cache-L", CACHE, "L", "1 2 3 4 6 8 9 12 16 17 20 24 32 48 64")
    rows |= _series("grouped-L", CACHE._replace(heads=16, kv_heads=4), "L", "1 2 3 4 5 6 8 16 64")
    rows |= _series("one-kv-H", CACHE._replace(kv_heads=1), "heads", "1 2 4 7 8 16 32 71")
    rows |= _series("cache-D", CACHE, "D", "8 16 32 59 64 80 96 128 256")
    variants = {"LHD": {"layout": "LHD"}, "unaligned": {"offset": 16}}
    for name, inputs in (variants | {t: {"dtype": t} for t in ("float64", *HALVES)}).items():
        rows |= _series(f"{name}-self-L", SELF, "L S", "16 128 1024", **inputs)
        rows |= _series(f"{name}-cache-S", CACHE, "S", "256 8192", **inputs)
    return rows


ROWS = _rows()


def cliffs(results: dict[str, Result]) -> Iterator[tuple[str, str, str]]:
    """Yield the neighbours in a series that have a cliff between them, and its description."""
    for (first, small), (second, large) in itertools.pairwise(results.items()):
        if first.partition("=")[0] != second.partition("=")[0]:
            continue
        before, after = small.figures["time"], large.figures["time"]
        speed = large.raw["work"]["operations"] / small.raw["work"]["operations"] * before / after
        times = f"{first} takes {duration(before)} and {second} {duration(after)}"
        # A drop that the roofline shares, as when the keys outgrow a cache, is not ours.
        if speed < DROP and large.figures["roofline"] < DROP * small.figures["roofline"]:
            yield first, second, f"{times}: {speed:.2f} of the speed"
        elif before > LONGER * after:
            yield first, second, f"{times}: less work, more time"


def _speed_ups(results: dict[str, Result]) -> dict[str, float]:
    return {name: x.figures["speed-up"] for name, x in results.items() if "speed-up" in x.figures}


def _summary(results: dict[str, Result], settings: Settings) -> Result:
    # Rows are short, so a slow spell of the machine can cover a whole one: suspects run again.
    suspects = [name for name, x in _speed_ups(results).items() if x < 1]
    suspects += [name for *pair, _ in cliffs(results) for name in pair]
    for name in dict.fromkeys(suspects):
        old, new = results[name].raw["seconds"], ROWS[name](settings)
        times = {label: min(x, old.get(label, x)) for label, x in new.raw["seconds"].items()}
        results[name] = judged(times, {}, Work(**new.raw["work"]))
        results[name].notes = new.notes
    speed_ups, figures = _speed_ups(results), {"count: shapes": len(results)}
    losses = [f"{name} {shown('speed-up', x)}" for name, x in speed_ups.items() if x < 1]
    if speed_ups:
        figures["count: ahead"] = len(speed_ups) - len(losses)
        figures["speed-up"] = statistics.geometric_mean(speed_ups.values())
    notes = [f"Slower than a baseline: {', '.join(losses)}."] if losses else []
    found = [text for *_, text in cliffs(results)]
    return Result(figures, notes=notes + [f"Cliff: {text}." for text in found])


GROUPS = {
    "sweep": Group(
        "Series of lengths, head sizes, head counts, layouts and types, with each loss and cliff.",
        ROWS,
        seconds=0.3,
        rounds=2,
        baselines=("torch", "ort"),
        summary=_summary,
    )
}
