"""Rows of `bench.options` in which our threads do not have the cores to themselves."""

from __future__ import annotations

import argparse
import functools
import os
import statistics
import time

import numpy as np

from .. import targets
from ..targets import Target
from .checking import Checker
from .command import Record, in_fresh_process, progress
from .peers import missing
from .problems import WORKLOADS, Form, Problem, Shape, normal
from .results import judged
from .timing import Call, SelfTimed, best_times, take_turns, turn

PROJECTION = (512, 768), (768, 768)  # one of BERT-base's, on 512 tokens


def _eight_threads_and_one(seconds: float, rounds: int) -> dict[str, float]:
    problem = WORKLOADS["gpt2"].problem()
    call = problem.ours().call
    calls = {
        "fastattn": functools.partial(call, threads=8),
        "baseline": functools.partial(call, threads=1),
    }
    for each in calls.values():
        Checker(problem, Form(each))
    return best_times(calls, seconds, rounds=rounds)


def one_cpu(name: str, args: argparse.Namespace) -> Record | None:
    if not hasattr(os, "sched_setaffinity"):
        return progress("  skipped: this system cannot confine a process to one CPU")
    # Threads that already run would keep their CPUs. A new process inherits the one.
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        times = in_fresh_process(_eight_threads_and_one, args.seconds, args.rounds)
    finally:
        os.sched_setaffinity(0, allowed)
    return judged(name, times, targets.ONE_CPU, against="threads=1")


def _one_millisecond() -> Problem:
    """Return as many heads of 128 tokens as take about a millisecond here."""
    trial = Shape(1, 32, 32, 128, 128, 64)
    call = trial.problem().ours().call
    heads = max(1, round(trial.heads * 1e-3 / min(turn(call) + turn(call))))
    return trial._replace(heads=heads, kv_heads=heads).problem()


def _after(
    name: str, args: argparse.Namespace, product: Call, call: Call, target: Target
) -> Record:
    def following(before: Call) -> float:
        before()
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    calls = {
        "fastattn": SelfTimed(functools.partial(following, product)),
        "baseline": SelfTimed(functools.partial(following, call)),
    }
    samples = take_turns(calls, args.seconds, rounds=args.rounds)
    # The best time would be the one lucky call that met no spinning worker.
    medians = {key: statistics.median(times) for key, times in samples.items()}
    return judged(name, medians, target, against="alone (medians)")


def after_numpy(name: str, args: argparse.Namespace) -> Record:
    problem = _one_millisecond()
    Checker(problem, problem.ours())
    product = functools.partial(np.matmul, *(normal(*shape) for shape in PROJECTION))
    return _after(name, args, product, problem.ours().call, targets.AFTER_NUMPY)


def after_torch(name: str, args: argparse.Namespace) -> Record | None:
    if missing("torch"):
        return progress("  skipped: torch is not installed")
    import torch

    import fastattn.torch

    from .peers.torch import array, tensors

    torch.set_num_threads(args.threads)
    problem = _one_millisecond()
    call = functools.partial(fastattn.torch.attention, *tensors(problem))
    Checker(problem, Form(call, array))
    product = functools.partial(torch.mm, *(torch.randn(shape) for shape in PROJECTION))
    return _after(name, args, product, call, targets.AFTER_TORCH)
