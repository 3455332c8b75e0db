"""Race fastattn.jax.dot_product_attention against jax.nn's, under jit and under grad.

XLA has no thread count, so this process is confined to as many CPUs as there are threads.
"""

from __future__ import annotations

import argparse
import functools
import os
from typing import Any

import numpy as np

from .lib import command
from .lib.peak import megabytes, peak_bytes
from .lib.problems import TOLERANCE, WORKLOADS
from .lib.results import duration
from .lib.timing import best_times
from .targets import JAX_LEADS

ROWS = [f"{name}-{mode}" for name in ("gpt2", "bert", "minilm") for mode in ("jit", "grad")]


def _compiled(function: Any, mode: str, causal: bool, inputs: list[Any]) -> Any:
    import jax

    attend = functools.partial(function, is_causal=causal)
    gradients = jax.grad(lambda *qkv: (attend(*qkv) ** 2).sum(), (0, 1, 2))
    return jax.jit(attend if mode == "jit" else gradients).lower(*inputs).compile()


def _row(name: str, args: argparse.Namespace) -> command.Record:
    import jax

    import fastattn.jax

    workload, mode = name.split("-")
    problem = WORKLOADS[workload].problem()
    inputs = [jax.numpy.asarray(x.swapaxes(1, 2)) for x in (problem.q, problem.k, problem.v)]
    programs = {
        who: _compiled(module.dot_product_attention, mode, problem.causal, inputs)
        for who, module in (("fastattn", fastattn.jax), ("JAX", jax.nn))
    }
    got, want = (np.asarray(program(*inputs)) for program in programs.values())
    if not (gap := np.abs(got - want).max() / np.abs(want).max()) <= TOLERANCE["float32"]:
        raise SystemExit(f"{name}: fastattn is {gap:.1e} of the largest value away from JAX")
    calls = {who: lambda f=f: jax.block_until_ready(f(*inputs)) for who, f in programs.items()}
    seconds = best_times(calls, args.seconds, rounds=args.rounds)
    memory = {who: peak_bytes(call) for who, call in calls.items()}
    lead, target = seconds["JAX"] / seconds["fastattn"], JAX_LEADS.get(name, 1.0)
    cells = {"row": name, **{who: duration(time) for who, time in seconds.items()}}
    cells["lead"] = f"{lead:.2f}x"
    cells |= {f"peak memory: {who}": megabytes(size) for who, size in memory.items()}
    cells["targets"] = f"lead {target:g}x {'met' if lead >= target else 'MISSED'}"
    return {"name": name, "seconds": seconds, "bytes": memory, "lead": lead, "cells": cells}


def main() -> None:
    args = command.start(command.parser(__doc__, ROWS, seconds=3).parse_args())
    command.require("jax")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: args.threads])
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, command.table([record["cells"] for record in records]))


if __name__ == "__main__":
    main()
