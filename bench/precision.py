"""Time "high" and "low" against our exact attention, the peers and the peak of integer products.

By default it runs the eleven workloads. The rows "sweep-*" are the shapes of bench.sweep. The rows
"real-*" are layers of SmolLM2 on 4,096 tokens of text, which is downloaded from Hugging Face.
A peer may use float16 or bfloat16 where that is faster for it and keeps the same ceiling.
`bench.race --load` draws a chart of the --json.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastattn

from . import quality, sweep, targets
from .lib import command
from .lib.checking import Checker
from .lib.command import Record
from .lib.limits import integer_limit, limits
from .lib.peers import PEERS, builders
from .lib.problems import HALVES, LONG, WORKLOADS, Array, Form, Problem, Shape, dtype_named, placed
from .lib.results import duration, judged
from .lib.timing import Call, best_times, take_turns

CEILINGS = targets.PRECISION_CEILINGS
REAL_TOKENS, REAL_LAYERS = 4096, range(1, 30, 4)
TRIAL = Shape(1, 2, 2, 512, 512, 64)  # on which a peer's half types must beat its float32
HALF_GAIN = 0.9  # of the time, at most; some peers only widen them, and take the same


@functools.cache
def _real_layers() -> dict[int, Problem]:
    command.require("torch", "transformers")
    from .lib import quality_models as models

    model = models.load(*quality.SMOLLM2)
    layers: list[Any] = []

    def keep(q: Any, k: Any, v: Any, options: Any, *_: Any) -> None:
        wanted = len(layers) in REAL_LAYERS
        layers.append(wanted and Problem(*(placed(x.numpy()) for x in (q, k, v)), options))

    models.watched(model, models.inputs_for(model, REAL_TOKENS), keep)
    return {number: layers[number] for number in REAL_LAYERS}


ROWS: dict[str, Callable[[], Problem]] = {
    **{name: shape.problem for name, shape in WORKLOADS.items()},
    **{f"real-{n}": lambda n=n: _real_layers()[n] for n in REAL_LAYERS},
    **{f"sweep-{name}": row.problem for name, row in sweep.ROWS.items()},
}


def _at(problem: Problem, precision: str) -> Form:
    return dataclasses.replace(problem, options=problem.options | {"precision": precision}).ours()


def _in_type(problem: Problem, dtype: str) -> Problem:
    arrays = {name: placed(getattr(problem, name).astype(dtype_named(dtype))) for name in "qkv"}
    return dataclasses.replace(problem, **arrays)


def _error(form: Form, exact: Array) -> float:
    result = form.read(form.call()).astype(np.float32, copy=False)
    return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def _forms(peer: str, problem: Problem, threads: int) -> dict[str, Form]:
    """Return the forms that the peer does not refuse."""
    found = {}
    for name, build in builders(peer, problem, threads).items():
        with contextlib.suppress(Exception):  # each peer refuses a problem in its own way
            form = build()
            form.call()
            found[name] = form
    return found


@functools.cache
def _fast_halves(peer: str, threads: int) -> list[str]:
    """Return the half types in which a peer is faster. Most CPUs take many times as long."""

    def seconds(dtype: str) -> float:
        forms = _forms(peer, TRIAL.problem(dtype), threads)
        calls = {name: form.call for name, form in forms.items()}
        return min(best_times(calls, 0, rounds=2).values(), default=np.inf)

    plain = seconds("float32")
    return [dtype for dtype in HALVES if seconds(dtype) < HALF_GAIN * plain]


class Rival(NamedTuple):
    form: Form
    error: float
    in_half: bool


def _peers(problem: Problem, exact: Array, args: argparse.Namespace) -> dict[str, Rival]:
    """Return each form that keeps one of the ceilings."""
    found = {}
    for peer in args.peers:
        for dtype in None, *_fast_halves(peer, args.threads):
            given = _in_type(problem, dtype) if dtype else problem
            for name, form in _forms(peer, given, args.threads).items():
                label = f"{PEERS[peer].title}: {name}{f', {dtype}' if dtype else ''}"
                found[label] = Rival(form, _error(form, exact), bool(dtype))
    return {label: x for label, x in found.items() if x.error <= max(CEILINGS.values())}


def _row(name: str, args: argparse.Namespace) -> Record:
    problem = ROWS[name]()
    work, ours = problem.work(), problem.ours()
    exact = Checker(problem, ours).ours
    lower = {precision: _at(problem, precision) for precision in CEILINGS}
    errors = {precision: _error(form, exact) for precision, form in lower.items()}
    rounding = {"float16": 2**-11, "bfloat16": 2**-8}.get(problem.q.dtype.name, 0)
    for precision, error in errors.items():
        if not error <= CEILINGS[precision] + rounding:
            raise SystemExit(f'{name}: "{precision}" is off by {error:.1e}, past its ceiling')

    calls: dict[str, Call] = {"fastattn": ours.call} | {p: form.call for p, form in lower.items()}
    peers = _peers(problem, exact, args) if name in WORKLOADS else {}
    if name in WORKLOADS:
        calls |= limits(work, args.threads)
        for precision in (p for p in lower if errors[p]):
            bits = fastattn._core.integer_bits(precision)
            calls[f"{precision} peak"] = integer_limit(work, bits, args.threads)
    if name.startswith("real-"):
        (B, H, L, D), Hkv = problem.q.shape, problem.k.shape[1]
        twin = Shape(B, H, Hkv, L, L, D, causal=True).problem()
        calls |= {f"{precision} random": _at(twin, precision).call for precision in lower}
    calls |= {label: rival.form.call for label, rival in peers.items()}
    samples = take_turns(calls, args.seconds, rounds=args.rounds, peers=peers)
    times = {label: min(seconds) for label, seconds in samples.items()}

    def figures(precision: str) -> Record:
        rivals = [label for label, x in peers.items() if x.error <= CEILINGS[precision]]
        best, seconds = min(rivals, key=times.__getitem__, default=None), times[precision]
        peak, random = (times.get(f"{precision} {what}") for what in ("peak", "random"))
        return {
            "error": errors[precision],
            "gain": times["fastattn"] / seconds,
            "share": peak and peak / seconds,
            "over_random": random and seconds / random,
            "peer": best,
            "lead": best and times[best] / seconds,
        }

    in_float32 = {x: t for x, t in times.items() if not (x in peers and peers[x].in_half)}
    record = judged(name, in_float32, targets.NONE, work if name in WORKLOADS else None)
    return record | {"precisions": {precision: figures(precision) for precision in lower}}


def _verdicts(name: str, precision: str, x: Record) -> str:
    least = targets.precision_gains()[precision] if name in LONG else 1
    slack = targets.NO_SLOWER.relative if least == 1 else 1
    checks = {f"{least:g}x": x["gain"] * slack >= least or (not x["error"] and least == 1)}
    if x["over_random"]:
        most = targets.REAL_TENSORS.relative
        checks[f"{most:g}x random's time"] = x["over_random"] <= most
    return ", ".join(f"{goal} {'met' if met else 'MISSED'}" for goal, met in checks.items())


def _table(records: list[Record]) -> str:
    rows = [
        {
            "row": record["name"],
            "exact": duration(record["seconds"]["fastattn"]),
            "precision": precision,
            "time": duration(record["seconds"][precision]),
            "over exact": f"{x['gain']:.2f}x",
            "error": f"{x['error']:.1e}" if x["error"] else "none",
            "of integer peak": f"{x['share']:.0%}" if x["share"] else "",
            "time vs random": f"{x['over_random']:.2f}x" if x["over_random"] else "",
            "lead": f"{x['lead']:.2f}x {x['peer']}" if x["lead"] else "",
            "targets": _verdicts(record["name"], precision, x),
        }
        for record in records
        for precision, x in record["precisions"].items()
    ]
    return command.table(rows)


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=4, peers=("torch", "ort", "openvino"))
    parser.set_defaults(all_rows=list(WORKLOADS))
    args = command.start(parser.parse_args())
    records = command.each(args.rows, lambda name: _row(name, args))
    leads = [record["lead"] for record in records if record["lead"]]
    mean = statistics.geometric_mean(leads) if leads else None
    command.report(args, records, _table(records), inputs="float32, HLD", mean_lead=mean)


if __name__ == "__main__":
    main()
