"""The benchmarks' own checks and verdicts can fail, and the command does what it is asked."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastattn

from .. import suites
from ..kernels.sweep import cliffs
from ..lib.checking import Checker, Wrong, same_bits
from ..lib.compare import judged
from ..lib.problems import Form, Shape, Work, unit_of
from ..lib.roofline import UNITS
from ..lib.rows import Group, Result, Settings, Skipped
from ..targets import goal
from ..threads.scaling import finish_time, thread_counts


@pytest.mark.parametrize("error", [0.01, np.nan])
def test_one_wrong_number_is_blamed_on_its_owner(error):
    problem = Shape(2, 4, 2, 50, 50, 8, causal=True).problem()
    right = problem.ours()
    spoiled = right.call()
    spoiled[1, 2, 33, 5] += error
    wrong = Form(lambda: spoiled)
    assert Checker(problem, right).fault(right) is None
    assert "row (1, 2, 33)" in Checker(problem, right).fault(wrong)
    with pytest.raises(Wrong, match=r"fastattn's result .* row \(1, 2, 33\)"):
        Checker(problem, wrong).fault(right)


def test_equal_bits_are_more_than_equal_values():
    zero, nan = np.zeros(1), np.full(1, np.nan)
    assert same_bits((zero, nan), (zero, nan))
    assert not same_bits((nan, zero), (nan, -zero))


@pytest.mark.parametrize(
    ("read", "theirs", "met"),
    [(0.7, 1.3, [False, True]), (0.84, 1.1, [True, False]), (0.86, 1.1, [True, True])],
)
def test_verdicts_use_the_fastest_form_and_the_larger_bound(read, theirs, met):
    times = {"fastattn": 1, "peak": 0.1, "read": read, "NumPy: a": 9, "NumPy: b": theirs}
    result = judged(times, goal(0.8, 1.2, relative=2), Work(1, 1, "float32"))
    assert list(result.met().values()) == [*met, None]


def test_cliffs_are_found_within_a_series():
    def result(operations, seconds):
        times = {"fastattn": seconds, "peak": operations / 10, "read": 0}
        return judged(times, {}, Work(operations, 1, "float32"))

    rows = {"L=8": (8, 8), "L=16": (16, 16), "L=17": (17, 32), "L=18": (18, 18), "D=1": (1, 9)}
    found = [(a, b) for a, b, _ in cliffs({name: result(*row) for name, row in rows.items()})]
    assert found == [("L=16", "L=17"), ("L=17", "L=18")]


def test_a_heavy_task_handed_out_last_delays_the_finish():
    assert finish_time([2, 1, 1], 2) == 2
    assert finish_time([1, 1, 2], 2) == 3


def test_thread_counts_double_and_end_at_the_most():
    assert [thread_counts(n) for n in (1, 4, 6)] == [[1], [1, 2, 4], [1, 2, 4, 6]]


@pytest.mark.parametrize(
    ("patterns", "quick", "chosen"),
    [
        ([], False, {"a": ["x", "y"], "b": ["x"]}),
        ([], True, {"a": ["y"]}),
        (["b"], True, {"b": ["x"]}),
        (["x"], True, {"a": ["x"], "b": ["x"]}),
        (["a/z", "a/x"], False, {"a": ["x", "z"]}),
    ],
)
def test_selection(patterns, quick, chosen):
    groups = {"a": Group("", dict.fromkeys("xyz"), "x y", "y"), "b": Group("", {"x": None})}
    assert suites.select(groups, patterns, quick) == chosen
    with pytest.raises(ValueError, match="'b/y' names no row"):
        suites.select(groups, [*patterns, "b/y"], quick)


def test_groups_have_their_own_names_and_their_patterns_match():
    each = [suites.load([suite])[0] for suite in suites.SUITES]
    groups, _ = suites.load(suites.SUITES)
    assert len(groups) == sum(map(len, each))
    for name, group in groups.items():
        for pattern in f"{group.usual} {group.quick}".split():
            assert suites.matching(group.rows, pattern), (name, pattern)


def test_a_row_that_is_skipped_or_fails_is_reported_and_the_rest_run(tmp_path):
    def raising(error):
        def row(_):
            raise error

        return row

    rows = {"model": raising(Skipped("no model")), "wrong": raising(Wrong("off"))}
    rows["package"] = raising(ModuleNotFoundError(name="jax.numpy"))
    rows["good"] = lambda _: Result({"time": 2.0}, {"time": 1})
    run = suites.Run("CPU", 1, False, tmp_path / "run.json")
    run.measure("g", Group("", rows), list(rows), Settings(1, 0, 1))
    assert run.finish() == 1
    saved = json.loads(run.path.read_text())
    assert saved["skipped"] == {"g/model": "no model", "g/package": "jax is not installed"}
    assert saved["failed"] == {"g/wrong": "Wrong: off"}
    assert saved["rows"]["g/good"]["met"] == {"time": False}


def test_the_command_races_a_build_against_itself(tmp_path):
    checkout, path = Path(fastattn.__file__).parents[1], tmp_path / "run.json"
    arguments = ["all", "float32/tiny", "builds/tiny", "--against", checkout, "--json", path]
    command = [sys.executable, "-m", "bench", *arguments, "--quick", "--baselines", "numpy"]
    subprocess.run(list(map(os.fspath, command)), cwd=Path(suites.__file__).parents[1], check=True)
    rows = json.loads(path.read_text())["rows"]
    assert rows["builds/tiny"]["figures"]["bits"] == "same"
    assert rows["float32/tiny"]["figures"].keys() >= {"time", "roofline", "speed-up"}


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
@pytest.mark.parametrize("precision", ["highest", "high", "low"])
def test_the_roofline_knows_the_unit_of_every_call(dtype, precision):
    before = fastattn._core.selected()
    try:
        for name in fastattn._core.targets():
            fastattn._core.select(name)
            assert unit_of(dtype, precision) in UNITS, name
    finally:
        fastattn._core.select(before)
