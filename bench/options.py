"""What each type, layout and option costs, against our plain call and the peers' best form."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable

import numpy as np

from . import targets
from .lib import command, crowding
from .lib.contest import Row
from .lib.problems import DECODE, HALVES, LONG, SHORT, WORKLOADS, Packed, Problem, Shape, normal
from .lib.results import results_table
from .race import workload_row

BERT = WORKLOADS["bert"]
WIDE = Shape(1, 8, 8, 4096, 4096, 64)
SLOPES = np.geomspace(0.5, 2**-8, BERT.heads, dtype=np.float32)
RAGGED = BERT._replace(batch=16)
LENGTHS = np.random.default_rng(0).permutation(np.linspace(16, 512, RAGGED.batch).astype(np.int64))


def _packed() -> Problem:
    return Packed(**vars(RAGGED.problem(kv_lengths=LENGTHS)))


def _spread(units: float) -> Problem:
    """Scale the queries, so that the scores of a typical row span `units`."""
    problem = BERT.problem()
    scores = problem.q[0, 0] @ problem.k[0, 0].T * BERT.D**-0.5
    problem.q *= units / np.median(np.ptp(scores, axis=1))
    return problem


def _scored(problem: Callable[[], Problem]) -> Row:
    return Row(problem, targets.SCORE_OPTION, BERT.problem, "plain")


def _uneven(problem: Callable[[], Problem]) -> Row:
    return Row(problem, targets.UNEVEN, BERT.problem, "bert, per operation", per_operation=True)


ROWS: dict[str, Callable[[str, argparse.Namespace], command.Record | None]] = {
    **{
        f"{dtype}-{name}": workload_row(name, dtype)
        for dtype, name in itertools.product(HALVES, ("bert", "gpt2", "minilm"))
    },
    **{
        f"{cache}-{name}": workload_row(name, cache=cache)
        for cache, name in itertools.product(HALVES, DECODE)
    },
    # `long` takes the most time, and with two heads its layouts hardly differ.
    **{f"LHD-{name}": workload_row(name, layout="LHD") for name in LONG | SHORT if name != "long"},
    "dense-mask": Row(
        lambda: WIDE.problem(mask=np.tri(WIDE.L, dtype=bool)),
        targets.DENSE_MASK,
        WIDE._replace(causal=True).problem,
        "causal=True",
    ),
    "window": Row(lambda: WIDE.problem(window=(255, 0)), targets.WINDOW, WIDE.problem, "full"),
    "bias": _scored(lambda: BERT.problem(bias=normal(BERT.heads, BERT.L, BERT.S))),
    "softcap": _scored(lambda: BERT.problem(softcap=30.0)),
    "alibi": _scored(lambda: BERT.problem(alibi_slopes=SLOPES)),
    "varlen": _uneven(_packed),
    "varlen-vs-padding": _uneven(_packed)._replace(
        target=targets.VARLEN_OVER_PADDING, without=["each sequence"]
    ),
    "padding-key-mask": _uneven(
        lambda: RAGGED.problem(key_mask=np.arange(RAGGED.S) < LENGTHS[:, None])
    ),
    "padding-kv-lengths": _uneven(lambda: RAGGED.problem(kv_lengths=LENGTHS)),
    "spread-200": Row(lambda: _spread(200), targets.NO_SLOWER, lambda: _spread(2), "spread 2"),
    "one-cpu": crowding.one_cpu,
    "after-numpy": crowding.after_numpy,
    "after-torch": crowding.after_torch,
}


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=2, peers=("torch", "ort"), other_peers=["flex"])
    args = command.start(parser.parse_args())
    records = command.each(args.rows, lambda name: ROWS[name](name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
