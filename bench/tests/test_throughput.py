"""Throughput from commit to commit: ``python -m pytest bench --benchmark-autosave``."""

import pytest

from .. import backward, options, targets
from ..lib.checking import Checker
from ..lib.contest import Row
from ..lib.problems import WORKLOADS, normal

PROBLEMS = {name: shape.problem for name, shape in WORKLOADS.items()} | {
    name: row.problem
    for name, row in options.ROWS.items()
    if isinstance(row, Row) and not row.without  # `without` changes only the peers
}

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)


def record_rate(benchmark, operations):
    if benchmark.stats:  # None under --benchmark-disable
        benchmark.extra_info["GFLOP/s"] = operations / benchmark.stats["min"] / 1e9


@pytest.mark.parametrize("name", PROBLEMS)
def test_forward(benchmark, name):
    problem = PROBLEMS[name]()
    ours = problem.ours()
    Checker(problem, ours)
    benchmark(ours.call)
    record_rate(benchmark, problem.work().operations)


@pytest.mark.parametrize("name", targets.BACKWARD)
def test_forward_and_backward(benchmark, name):
    problem = WORKLOADS[name].problem()
    d_out = normal(*problem.q.shape)
    results = benchmark(backward.our_passes(problem, d_out))
    backward.check(problem, d_out, {"fastattn": results})
    record_rate(benchmark, backward.WORK * problem.work().operations)
