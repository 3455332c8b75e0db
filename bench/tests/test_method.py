"""The benchmarks' own checks and verdicts can fail."""

import numpy as np
import pytest

from ..lib.checking import Checker
from ..lib.problems import Form, Shape, Work
from ..lib.results import judged
from ..sweep import cliffs
from ..targets import NONE, Target
from ..tasks import finish_time


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_one_wrong_number_is_blamed_on_its_owner(error):
    problem = Shape(2, 4, 2, 50, 50, 8, causal=True).problem()
    right = problem.ours()
    spoiled = right.call()
    spoiled[1, 2, 33, 5] += error
    wrong = Form(lambda: spoiled)
    assert Checker(problem, right).fault(right) is None
    assert "row (1, 2, 33)" in Checker(problem, right).fault(wrong)
    with pytest.raises(SystemExit, match=r"fastattn's result .* row \(1, 2, 33\)"):
        Checker(problem, wrong).fault(right)


@pytest.mark.parametrize(
    ("limit", "peer", "met"),
    [(0.7, 1.3, (False, True)), (0.84, 1.1, (True, False)), (0.86, 1.1, (True, True))],
)
def test_verdicts_use_the_fastest_form_and_the_larger_limit(limit, peer, met):
    times = {"fastattn": 1, "fma": 0.1, "read": limit, "NumPy: a": 9, "NumPy: b": peer}
    record = judged("row", times, Target(share=0.8, lead=1.2), Work(1, 1, 4))
    assert (record["met"]["share"], record["met"]["lead"]) == met


def test_cliffs_are_found_within_a_series():
    def record(name, operations, seconds):
        times = {"fastattn": seconds, "fma": operations / 10, "read": 0}
        return judged(name, times, NONE, Work(operations, 1, 4))

    rows = [("L=8", 8, 8), ("L=16", 16, 16), ("L=17", 17, 32), ("L=18", 18, 18), ("D=1", 1, 9)]
    found = [(a["name"], b["name"]) for a, b, _ in cliffs([record(*row) for row in rows])]
    assert found == [("L=16", "L=17"), ("L=17", "L=18")]


def test_a_heavy_task_handed_out_last_delays_the_finish():
    assert finish_time([2, 1, 1], 2) == 2
    assert finish_time([1, 1, 2], 2) == 3
