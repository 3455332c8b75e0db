"""Race a forward and a backward pass, counted as 3.5 times the forward work."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

import numpy as np

import fastattn

from . import targets
from .lib import command
from .lib.contest import measure
from .lib.problems import TOLERANCE, WORKLOADS, Array, Problem, normal, placed
from .lib.results import judged, results_table
from .lib.timing import Call

NAMES = ("out", "dq", "dk", "dv")
WORK = 3.5  # two products forward and five backward


def our_passes(problem: Problem, d_out: Array) -> Call:
    def call() -> tuple[Array, ...]:
        out, pullback = fastattn.attention_vjp(problem.q, problem.k, problem.v, **problem.options)
        return out, *pullback(d_out)

    return call


def _torch_passes(problem: Problem, d_out: Array, threads: int) -> Call:
    import torch

    torch.set_num_threads(threads)
    inputs = [torch.from_numpy(x).requires_grad_() for x in (problem.q, problem.k, problem.v)]
    gradient = torch.from_numpy(d_out)

    def call() -> tuple[torch.Tensor, ...]:
        out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=problem.causal)
        return out.detach(), *torch.autograd.grad(out, inputs, gradient)

    return call


def _exact(q: Array, k: Array, v: Array, d_out: Array, causal: bool) -> tuple[Array, ...]:
    """Return one head's result and gradients."""
    scale = q.shape[1] ** -0.5
    weights = np.exp(scale * q @ k.T) * (np.tri(len(q)) if causal else 1)
    weights /= weights.sum(axis=1, keepdims=True)
    out = weights @ v
    d_scores = scale * weights * (d_out @ v.T - (d_out * out).sum(axis=1, keepdims=True))
    return out, d_scores @ k, d_scores.T @ q, weights.T @ d_out


def check(problem: Problem, d_out: Array, results: dict[str, Sequence[Array]]) -> None:
    """Compare every number of each contender's `results` with float64."""
    for head in np.ndindex(d_out.shape[:2]):
        inputs = (x[head].astype(np.float64) for x in (problem.q, problem.k, problem.v, d_out))
        expected = _exact(*inputs, problem.causal)
        for who, arrays in results.items():
            for name, x, right in zip(NAMES, arrays, expected, strict=True):
                error = np.abs(np.asarray(x)[head] - right).max() / np.abs(right).max()
                if not error <= TOLERANCE["float32"]:
                    raise SystemExit(f"{who}: {name}{list(head)} is wrong by {error:.1e}")


def _row(name: str, args: argparse.Namespace) -> command.Record:
    problem = WORKLOADS[name].problem()
    d_out = placed(normal(*problem.q.shape))
    ours = {"fastattn": our_passes(problem, d_out)}
    peers = {"PyTorch: sdpa": _torch_passes(problem, d_out, args.threads)} if args.peers else {}
    check(problem, d_out, {who: call() for who, call in (ours | peers).items()})
    forward = problem.work()
    work = forward._replace(operations=WORK * forward.operations)
    return judged(name, measure(args, ours, peers, work), targets.BACKWARD[name], work)


def main() -> None:
    parser = command.parser(__doc__, targets.BACKWARD, seconds=8, peers=["torch"])
    args = command.start(parser.parse_args())
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
