"""Calls whose threads do not have the cores to themselves."""

import functools
import statistics
import time

import numpy as np

from .. import targets
from ..lib.checking import Checker
from ..lib.compare import compare
from ..lib.problems import WORKLOADS, Form, Problem, Shape, normal
from ..lib.process import on_cpus
from ..lib.rows import Group, Result, Settings, Target
from ..lib.timing import Call, SelfTimed, turn

PROJECTION = (512, 768), (768, 768)  # one of BERT-base's, on 512 tokens


def _eight_threads_and_one(settings: Settings) -> Result:
    problem = WORKLOADS["gpt2"].problem()
    calls = {"fastattn": problem.ours(threads=8).call, "plain": problem.ours(threads=1).call}
    for call in calls.values():
        Checker(problem, Form(call))
    return compare(settings, calls, targets.ONE_CPU, against="threads=1")


def _one_millisecond() -> Problem:
    """Return as many heads of 128 tokens as take about a millisecond here."""
    trial = Shape(1, 32, 32, 128, 128, 64)
    call = trial.problem().ours().call
    heads = max(1, round(trial.heads * 1e-3 / min(turn(call) + turn(call))))
    return trial._replace(heads=heads, kv_heads=heads).problem()


def _after(product: Call, call: Call, target: Target, settings: Settings) -> Result:
    def following(before: Call) -> float:
        before()
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    firsts = {"fastattn": product, "plain": call}
    calls = {name: SelfTimed(functools.partial(following, x)) for name, x in firsts.items()}
    # The best time would be the one lucky call that met no spinning worker.
    return compare(settings, calls, target, against="alone (medians)", summary=statistics.median)


def _after_numpy(settings: Settings) -> Result:
    problem = _one_millisecond()
    Checker(problem, problem.ours())
    product = functools.partial(np.matmul, *(normal(*shape) for shape in PROJECTION))
    return _after(product, problem.ours().call, targets.AFTER_NUMPY, settings)


def _after_torch(settings: Settings) -> Result:
    import torch

    import fastattn.torch

    from ..lib.baselines.torch import array, tensors

    problem = _one_millisecond()
    call = functools.partial(fastattn.torch.attention, *tensors(problem))
    Checker(problem, Form(call, array))
    product = functools.partial(torch.mm, *(torch.randn(shape) for shape in PROJECTION))
    return _after(product, call, targets.AFTER_TORCH, settings)


GROUPS = {
    "crowding": Group(
        "Eight threads on one CPU; a call of 1 ms straight after another library's matrix product.",
        {
            "one-cpu": functools.partial(on_cpus, 1, _eight_threads_and_one),
            "after-numpy": _after_numpy,
            "after-torch": _after_torch,
        },
        quick="after-*",
    )
}
