"""Throughput from commit to commit: ``python -m pytest bench --benchmark-autosave``."""

import pytest

from .. import suites, targets
from ..kernels import workloads
from ..lib.checking import Checker
from ..lib.problems import WORKLOADS, normal
from ..options import calls

GROUPS = workloads.GROUPS | calls.GROUPS
PROBLEMS = {
    f"{name}/{row}": GROUPS[name].rows[row].problem
    for name in ("float32", "float16", "bfloat16", "LHD", "options")
    for row in suites.matching(GROUPS[name].rows, GROUPS[name].usual)
    if row != "varlen-vs-padding" and not row.endswith("-backward")  # the first is "varlen" to us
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
    results = benchmark(problem.both_passes(d_out))
    workloads.check_passes(problem, d_out, {"fastattn": results})
    record_rate(benchmark, workloads.BACKWARD_WORK * problem.work().operations)
