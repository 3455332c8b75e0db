"""The q, k and v that pretrained models compute for a page of text, against random numbers."""

import dataclasses
import functools
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .. import targets
from ..lib.compare import ProblemRow
from ..lib.problems import Array, Problem, normal, placed
from ..lib.rows import Group, Result, Settings
from .precision import lower_precisions

TOKENS = {"distilgpt2": 1024, "minilm": 512, "smollm2-base": 4096}


@functools.lru_cache(maxsize=1)
def _layers(name: str) -> list[Problem]:
    """Run the model, and keep the views that each layer hands to its attention function."""
    from ..lib import pretrained

    problems = []

    def keep(q: Any, k: Any, v: Any, options: Any, *_: Any) -> None:
        given = {option: x for option, x in options.items() if x is not None}
        problems.append(Problem(q.numpy(), k.numpy(), v.numpy(), given))

    pretrained.watched(pretrained.load(name), pretrained.sample(name, TOKENS[name]), keep)
    return problems


def _random_twin(problem: Problem) -> Problem:
    """Return standard normal numbers with the same strides and the same place in a page."""

    def twin(x: Array, seed: int) -> Array:
        span = 1 + int(np.dot(np.subtract(x.shape, 1), x.strides)) // x.itemsize
        memory = placed(normal(span + 4096 // x.itemsize, seed=seed))
        start = (x.ctypes.data - memory.ctypes.data) % 4096 // x.itemsize
        return as_strided(memory[start:], x.shape, x.strides)

    return dataclasses.replace(
        problem, q=twin(problem.q, 1), k=twin(problem.k, 2), v=twin(problem.v, 3)
    )


def _exact(name: str, layer: int, settings: Settings) -> Result:
    problem = _layers(name)[layer]
    row = ProblemRow(lambda: problem, targets.NO_SLOWER, lambda: _random_twin(problem), "random")
    return row(settings)


def _lower(layer: int, settings: Settings) -> list[Result]:
    problem = _layers("smollm2-base")[layer]
    return lower_precisions(lambda: problem, settings, random=lambda: _random_twin(problem))


GROUPS = {
    "real": Group(
        "Each layer of two pretrained models, against random numbers with the same strides.",
        {
            f"{name}-{layer}": functools.partial(_exact, name, layer)
            for name in ("distilgpt2", "minilm")
            for layer in range(6)
        },
        seconds=3,
        baselines=("torch", "ort"),
    ),
    "real-precision": Group(
        "The lower precisions on layers of SmolLM2, at 4,096 tokens.",
        {f"smollm2-{layer}": functools.partial(_lower, layer) for layer in range(1, 30, 4)},
        seconds=4,
    ),
}
