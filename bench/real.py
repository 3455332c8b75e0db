"""Race on the q, k and v that two pretrained models compute for a page of text.

The text is the chapter "Execution model" of the Python Language Reference, which ships with
Python. The models are downloaded from Hugging Face.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from . import targets
from .lib import command
from .lib.contest import Row
from .lib.peers import builders
from .lib.problems import TOLERANCE, Array, Problem, normal, placed
from .lib.results import results_table

MODELS = {"distilgpt2": "distilbert/distilgpt2", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}
ROWS = {f"{name}-{layer}": (model, layer) for name, model in MODELS.items() for layer in range(6)}


@functools.cache
def _layers(name: str) -> list[Problem]:
    """Run the model, and keep the views that each layer hands to its attention function."""
    import torch
    import transformers

    problems = []

    def keep(module: Any, q: Any, k: Any, v: Any, mask: None, scaling: float, **_: Any) -> Any:
        options = {"causal": module.is_causal, "scale": scaling}
        problems.append(Problem(q.numpy(), k.numpy(), v.numpy(), options))
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=module.is_causal, scale=scaling
        )
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register("keep", keep)
    model = transformers.AutoModel.from_pretrained(name, attn_implementation="keep")
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join(topics["execmodel"].split()),
        truncation=True,
        max_length=model.config.max_position_embeddings,
        return_tensors="pt",
    )
    with torch.no_grad():
        model(tokens.input_ids, use_cache=False)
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


def _row(name: str, args: argparse.Namespace) -> command.Record:
    model, layer = ROWS[name]
    problem = _layers(model)[layer]
    theirs = builders("torch", problem, args.threads)["sdpa"]()
    expected = theirs.read(theirs.call())
    gap = float(np.abs(problem.ours().call() - expected).max() / np.abs(expected).max())
    if not gap <= TOLERANCE["float32"]:
        raise SystemExit(f"{name}: fastattn is {gap:.1e} of the largest value away from PyTorch")
    row = Row(lambda: problem, targets.NO_SLOWER, lambda: _random_twin(problem), "random")
    cells = {"H, L, D": str(problem.q.shape[1:])[1:-1], "gap to PyTorch": f"{gap:.1e}"}
    return row(name, args) | {"gap": gap, "cells": cells}


def main() -> None:
    args = command.start(
        command.parser(__doc__, ROWS, seconds=3, peers=("torch", "ort")).parse_args()
    )
    command.require("torch", "transformers")
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
