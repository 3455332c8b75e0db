"""Race this build against another checkout's, in turns, and say whether their bits agree."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

import numpy as np

import fastattn

from . import targets
from .lib import command
from .lib.problems import WORKLOADS, Problem
from .lib.results import judged, results_table
from .lib.timing import Call, best_times

ROWS = [*WORKLOADS, "bert-backward", "gpt2-backward"]


def _checkout(text: str) -> ModuleType:
    source = Path(text, "fastattn", "__init__.py")
    spec = importlib.util.spec_from_file_location("other_fastattn", source)
    if spec is None or spec.loader is None or not list(source.parent.glob("_core*.so")):
        raise argparse.ArgumentTypeError(f"{text} must be a checkout that is built in place")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _call(build: ModuleType, problem: Problem, backward: bool, threads: int) -> Call:
    arrays, options = (problem.q, problem.k, problem.v), {**problem.options, "threads": threads}
    if backward:
        return lambda: build.attention_vjp(*arrays, **options)[1](problem.q)
    return functools.partial(build.attention, *arrays, **options)


def _row(name: str, args: argparse.Namespace) -> command.Record:
    problem = WORKLOADS[name.removesuffix("-backward")].problem()
    calls = {
        label: _call(build, problem, name.endswith("-backward"), args.threads)
        for label, build in (("fastattn", fastattn), ("baseline", args.against))
    }
    ours, theirs = (np.asarray(call()) for call in calls.values())
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    times = best_times(calls, args.seconds, rounds=args.rounds)
    record = judged(name, times, targets.OTHER_BUILD, against="the other build")
    return record | {"cells": {"bits": "same" if np.array_equal(ours, theirs) else "differ"}}


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=3)
    about = "another checkout, after `python setup.py build_ext --inplace` there"
    parser.add_argument("--against", type=_checkout, required=True, metavar="DIR", help=about)
    args = command.start(parser.parse_args())
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
