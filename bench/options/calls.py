"""What each option of `attention` costs, against our plain call and the baselines' best form."""

from collections.abc import Callable

import numpy as np

from .. import targets
from ..lib.compare import ProblemRow
from ..lib.problems import WORKLOADS, Packed, Problem, Shape, normal
from ..lib.rows import Group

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


def _scored(problem: Callable[[], Problem]) -> ProblemRow:
    return ProblemRow(problem, targets.SCORE_OPTION, BERT.problem, "plain")


def _uneven(problem: Callable[[], Problem]) -> ProblemRow:
    return ProblemRow(
        problem, targets.UNEVEN, BERT.problem, "bert, per operation", per_operation=True
    )


ROWS = {
    "dense-mask": ProblemRow(
        lambda: WIDE.problem(mask=np.tri(WIDE.L, dtype=bool)),
        targets.DENSE_MASK,
        WIDE._replace(causal=True).problem,
        "causal=True",
    ),
    "window": ProblemRow(
        lambda: WIDE.problem(window=(255, 0)), targets.WINDOW, WIDE.problem, "full"
    ),
    "bias": _scored(lambda: BERT.problem(bias=normal(BERT.heads, BERT.L, BERT.S))),
    "softcap": _scored(lambda: BERT.problem(softcap=30.0)),
    "alibi": _scored(lambda: BERT.problem(alibi_slopes=SLOPES)),
    "varlen": _uneven(_packed),
    "varlen-vs-padding": _uneven(_packed)._replace(
        target=targets.VARLEN_OVER_PADDING, without=["PyTorch: each sequence"]
    ),
    "padding-key-mask": _uneven(
        lambda: RAGGED.problem(key_mask=np.arange(RAGGED.S) < LENGTHS[:, None])
    ),
    "padding-kv-lengths": _uneven(lambda: RAGGED.problem(kv_lengths=LENGTHS)),
    "spread-200": ProblemRow(
        lambda: _spread(200), targets.NO_SLOWER, lambda: _spread(2), "spread 2"
    ),
}

GROUPS = {
    "options": Group(
        "Masks, biases, and 16 sequences of 16 to 512 tokens, packed or padded.",
        ROWS,
        quick="window softcap varlen",
        baselines=("torch", "ort"),
    )
}
