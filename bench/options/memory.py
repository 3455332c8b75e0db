"""Peak memory beyond the inputs and the result, against sequence length."""

import os
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import targets
from ..lib.baselines import BASELINES, builders
from ..lib.checking import Checker
from ..lib.problems import Form, Problem, Shape, normal
from ..lib.process import peak_bytes, with_exact_memory
from ..lib.rows import Group, Result, Settings

LONGEST = 65536
CASES = {str(length): (length, "plain") for length in (1024, 2048, 4096, 8192, 16384, LONGEST)}
CASES |= {f"{LONGEST}-{kind}": (LONGEST, kind) for kind in ("options", "mask")}


def _problem(length: int, kind: str, D: int) -> Problem:
    shape = Shape(1, 1, 1, length, length, D)
    if kind == "plain":
        return shape.problem()
    # Masks and biases that depend on j - i alone are dense L x S views of 2L numbers.
    distance = np.arange(1 - length, length)
    options = {
        "key_mask": np.arange(length)[None] < length - 100,
        "bias": sliding_window_view(normal(len(distance)), length)[::-1],
        "window": (4095, 0),
        "softcap": 30.0,
        "alibi_slopes": np.array([0.01]),
        "sinks": np.array([0.5]),
    }
    if kind == "mask":
        options["mask"] = sliding_window_view(distance % 5 == 0, length)[::-1]
    return shape.problem(cache="float16", causal=True, **options)


def _extra_bytes(who: str, length: int, kind: str, D: int, threads: int) -> int:
    def form(problem: Problem) -> Form:
        if who == "fastattn":
            return problem.ours()
        return next(iter(builders(who, problem, threads).values()))()

    form(_problem(16, "plain", D)).call()  # loading the code is not the call's cost
    problem = _problem(length, kind, D)
    call, read = form(problem)
    result, peak = peak_bytes(call)
    Checker(problem, Form(lambda: result, read), who)
    return max(0, peak - problem.q.nbytes)


def _row(length: int, kind: str, D: int, settings: Settings) -> Result:
    def extra(who: str) -> int:
        return with_exact_memory(_extra_bytes, who, length, kind, D, settings.threads)

    p, notes = _problem(length, kind, D), []
    figures = {"memory: arrays": 2 * p.q.nbytes + p.k.nbytes + p.v.nbytes}
    figures["memory"] = extra("fastattn")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for who in settings.baselines if kind == "plain" else ():
        if who != "torch" and 4 * length**2 > physical / 4:
            notes.append(
                f"{BASELINES[who].title} is not run: scores take {4e-9 * length**2:.0f} GB"
            )
        else:
            figures[f"memory: {BASELINES[who].title}"] = extra(who)
    target = targets.memory(settings.threads, length**2 * (kind == "mask"))
    return Result(figures, target if length == LONGEST else {}, notes=notes)


GROUPS = {
    "memory": Group(
        "The peak beyond the inputs and the result, for one head of that length and D = 16.",
        {
            name + f"-D={D}" * (D != 16): partial(_row, *case, D)
            for D in (16, 64, 128)
            for name, case in CASES.items()
        },
        usual=" ".join(CASES),
        baselines=("torch", "numpy"),
    )
}
