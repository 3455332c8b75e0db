"""Our error beside PyTorch's in each type, for results and gradients. Nothing is timed.

Both get the same rounded inputs. The exact values are the textbook formula's, in float64 or, for
float64 inputs, in long double.
"""

from __future__ import annotations

import argparse
from typing import NamedTuple

import numpy as np

import fastattn

from .lib import command
from .lib.problems import Array, dtype_named


class Case(NamedTuple):
    L: int
    S: int
    D: int
    causal: bool = False
    spread: float = 1  # the standard deviation of the scores
    mean: float = 0  # of the values


CASES = {
    "plain": Case(512, 512, 64),
    "causal": Case(512, 512, 128, causal=True),
    "peaked": Case(512, 512, 64, spread=16),
    "long": Case(128, 16384, 64, mean=1),
    "decode": Case(1, 16384, 128, mean=1),
}
TYPES = ("float64", "float32", "float16", "bfloat16")
ROWS = [f"{dtype}-{case}" for dtype in TYPES for case in CASES]
RESULTS = ("result", "dq", "dk", "dv")


def _draw(case: Case, dtype: str) -> list[Array]:
    """Return q, k, v and d_out. One query gets several heads, for enough numbers to average."""
    normal, heads = np.random.default_rng(0).standard_normal, 8 if case.L == 1 else 1
    q, k, v, d_out = (normal((1, heads, n, case.D)) for n in (case.L, case.S, case.S, case.L))
    return [x.astype(dtype_named(dtype)) for x in (q * case.spread, k, v + case.mean, d_out)]


def _exact(arrays: list[Array], causal: bool) -> list[Array]:
    wide = np.longdouble if arrays[0].dtype == np.float64 else np.float64
    q, k, v, d_out = (x.astype(wide) for x in arrays)
    scale = 1 / np.sqrt(wide(q.shape[-1]))
    scores = scale * (q @ k.swapaxes(-1, -2))
    if causal:
        scores[..., ~np.tri(*scores.shape[-2:], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    out = weights @ v
    d_weights = d_out @ v.swapaxes(-1, -2)
    d_dots = scale * weights * (d_weights - (d_out * out).sum(axis=-1, keepdims=True))
    return [out, d_dots @ k, d_dots.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ d_out]


def _ours(arrays: list[Array], causal: bool) -> list[Array]:
    out, pullback = fastattn.attention_vjp(*arrays[:3], causal=causal)
    return [out, *pullback(arrays[3])]


def _pytorch(arrays: list[Array], causal: bool) -> list[Array]:
    import torch

    from .lib.peers.torch import array, sdpa, tensor

    leaves = [tensor(x).requires_grad_() for x in arrays[:3]]
    out = sdpa(*leaves, is_causal=causal)
    return [array(x) for x in (out, *torch.autograd.grad(out, leaves, tensor(arrays[3])))]


def _errors(results: list[Array], exact: list[Array]) -> dict[str, float]:
    """Return each root-mean-square error, as a share of the exact values' root mean square."""
    return {
        name: float(np.sqrt(((got.astype(want.dtype) - want) ** 2).sum() / (want**2).sum()))
        for name, got, want in zip(RESULTS, results, exact, strict=True)
    }


def _row(name: str, args: argparse.Namespace) -> command.Record | None:
    dtype, case = name.split("-")
    if dtype == "float64" and np.finfo(np.longdouble).eps == np.finfo(np.float64).eps:
        command.progress("skipped: long double is no wider than float64 here")
        return None
    arrays, causal = _draw(CASES[case], dtype), CASES[case].causal
    exact = _exact(arrays, causal)
    errors = {"fastattn": _errors(_ours(arrays, causal), exact)}
    if "torch" in args.peers:
        errors["PyTorch"] = _errors(_pytorch(arrays, causal), exact)
    return {"name": name, "errors": errors}


def main() -> None:
    args = command.start(command.parser(__doc__, ROWS, peers=("torch",)).parse_args())
    command.require("ml_dtypes")
    records = command.each(args.rows, lambda name: _row(name, args))
    cells = [
        {"row": record["name"]}
        | {
            result: " / ".join(f"{errors[result]:.1e}" for errors in record["errors"].values())
            for result in RESULTS
        }
        for record in records
    ]
    title = f"Relative root-mean-square error: {' / '.join(records[0]['errors'])}."
    command.report(args, records, title, command.table(cells))


if __name__ == "__main__":
    main()
