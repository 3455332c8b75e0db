"""Our `dot_product_attention` against `jax.nn`'s, under jit and under grad."""

import functools
from typing import Any

import jax

import fastattn.jax

from .. import targets
from ..lib.problems import TOLERANCE, WORKLOADS
from ..lib.process import on_cpus
from ..lib.rows import Group, Result, Settings
from ..lib.timing import Call
from .measure import Calls, measure


def _compiled(function: Any, mode: str, causal: bool, inputs: list[Any]) -> Call:
    attend = functools.partial(function, is_causal=causal)
    gradients = jax.grad(lambda *qkv: (attend(*qkv) ** 2).sum(), (0, 1, 2))
    program = jax.jit(attend if mode == "jit" else gradients).lower(*inputs).compile()
    jax.block_until_ready(program(*inputs))
    return lambda: jax.block_until_ready(program(*inputs))


def _calls(row: str) -> Calls:
    workload, mode = row.split("-")
    problem = WORKLOADS[workload].problem()
    inputs = [jax.numpy.asarray(x.swapaxes(1, 2)) for x in (problem.q, problem.k, problem.v)]
    return {
        name: _compiled(module.dot_product_attention, mode, problem.causal, inputs)
        for name, module in (("fastattn", fastattn.jax), ("JAX: jax.nn", jax.nn))
    }


def _measure(row: str, settings: Settings) -> list[Result]:
    jax.config.update("jax_platforms", "cpu")  # where there is a GPU, JAX would take it
    target, tolerances = targets.JAX.get(row, targets.AHEAD), {"fastattn": TOLERANCE["float32"]}
    return measure(functools.partial(_calls, row), settings, lambda _: target, tolerances)


def _row(row: str, settings: Settings) -> list[Result]:
    """XLA has no thread count, so its process gets as many CPUs as there are threads."""
    return on_cpus(settings.threads, _measure, row, settings)


ROWS = [f"{name}-{mode}" for name in ("gpt2", "bert", "minilm") for mode in ("jit", "grad")]
GROUPS = {
    "jax": Group(
        "Workloads under jit, and under jit of grad.",
        {row: functools.partial(_row, row) for row in ROWS},
        quick="gpt2-grad",
        seconds=3,
    )
}
