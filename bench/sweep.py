"""Sweep lengths, head sizes, head counts, layouts and types, and list the losses and cliffs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from . import targets
from .lib import command
from .lib.command import Record
from .lib.contest import Row
from .lib.problems import HALVES, Shape, Work
from .lib.results import duration, judged, results_table

DROP = 0.8  # a cliff keeps less than this much of its smaller neighbour's speed
LONGER = 1.15  # or takes this much longer than its larger neighbour

SELF = Shape(1, 4, 4, 512, 512, 64)
CACHE = Shape(1, 8, 8, 1, 8192, 128)


def _series(name: str, shape: Shape, axes: str, sizes: str, **inputs: Any) -> dict[str, Row]:
    """Return rows in which all of `axes` take each of `sizes`."""
    return {
        f"{name}={size}": Row(
            functools.partial(
                shape._replace(**dict.fromkeys(axes.split(), int(size))).problem, **inputs
            )
        )
        for size in sizes.split()
    }


def _rows() -> dict[str, Row]:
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


def cliffs(records: list[Record]) -> Iterator[tuple[Record, Record, str]]:
    """Yield the neighbours in a series that have a cliff between them, and its description."""
    for small, large in itertools.pairwise(records):
        if small["name"].partition("=")[0] != large["name"].partition("=")[0]:
            continue
        before, after = (record["seconds"]["fastattn"] for record in (small, large))
        speed = large["work"]["operations"] / small["work"]["operations"] * before / after
        times = f"{small['name']} takes {duration(before)} and {large['name']} {duration(after)}"
        # A drop that the limit shares, as when the keys outgrow a cache, is not ours.
        if speed < DROP and large["share"] < DROP * small["share"]:
            yield small, large, f"{times}: {speed:.2f} of the speed"
        elif before > LONGER * after:
            yield small, large, f"{times}: less work, more time"


def _losses(records: list[Record]) -> list[Record]:
    return [record for record in records if record["lead"] and record["lead"] < 1]


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=0.3, peers=("torch", "ort"))
    parser.set_defaults(rounds=2)
    args = command.start(parser.parse_args())
    names = [name for name in ROWS if name in args.rows]
    found = {r["name"]: r for r in command.each(names, lambda name: ROWS[name](name, args))}

    def again(name: str) -> Record:
        old, new = found[name], ROWS[name](name, args)
        times = {key: min(t, old["seconds"].get(key, t)) for key, t in new["seconds"].items()}
        return judged(name, times, targets.NONE, Work(**new["work"]), notes=new["notes"])

    # Rows are short, so a slow spell of the machine can cover a whole one.
    records = list(found.values())
    suspects = _losses(records) + [record for *pair, _ in cliffs(records) for record in pair]
    if suspects:
        command.progress("measuring the losses and cliffs once more")
        names = dict.fromkeys(record["name"] for record in suspects)
        found |= {record["name"]: record for record in command.each(names, again)}
        records = list(found.values())
    findings = {"cliffs": [text for *_, text in cliffs(records)]}
    if args.peers:
        findings["losses"] = [
            f"{record['name']}: {record['lead']:.2f}x {next(iter(record['peers']))}"
            for record in _losses(records)
        ]
    lists = [
        "\n- ".join([f"{kind.capitalize()} in {len(records)} shapes: {len(lines)}", *lines])
        for kind, lines in findings.items()
    ]
    command.report(args, records, results_table(records), *lists, **findings)


if __name__ == "__main__":
    main()
