"""The PyTorch drop-in where its own overhead could show: small calls, graphs and vmap."""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from .lib import command
from .lib.results import judged, results_table
from .lib.timing import Call, best_times
from .targets import CLIFF, SMALL_BACKWARD, SMALL_CALL, Target

Function = Callable[..., Any]


def _directly(torch: Any, function: Function, inputs: list[Any]) -> Call:
    return partial(function, *inputs)


def _with_backward(torch: Any, function: Function, inputs: list[Any]) -> Call:
    leaves, d_out = [x.detach().requires_grad_() for x in inputs], torch.ones_like(inputs[0])
    return lambda: torch.autograd.grad(function(*leaves), leaves, d_out)[-1]


def _mapped(torch: Any, function: Function, inputs: list[Any]) -> Call:
    return partial(torch.vmap(function), *inputs)


def _in_a_graph(tracer: str, torch: Any, function: Function, inputs: list[Any]) -> Call:
    class Step(torch.nn.Module):
        def forward(self, q: Any, k: Any, v: Any) -> Any:
            return function(q, k, v)

    if tracer == "compile":
        torch.compiler.reset()
        return partial(torch.compile(Step(), fullgraph=True), *inputs)
    if tracer == "export":
        return partial(torch.export.export(Step(), tuple(inputs)).module(), *inputs)
    return partial(torch.jit.trace(Step(), tuple(inputs)), *inputs)


class Row(NamedTuple):
    form: Callable[[Any, Function, list[Any]], Call]
    q: tuple[int, ...]
    kv: tuple[int, ...]
    target: Target  # a relative one is against our own eager call


SMALL, SINGLE = (1, 4, 16, 32), (50_000, 1, 1, 32)
DECODING = (1, 32, 1, 64), (1, 32, 4096, 64)
ROWS = {
    "small": Row(_directly, SMALL, SMALL, SMALL_CALL),
    "small-backward": Row(_with_backward, SMALL, SMALL, SMALL_BACKWARD),
    "single-tokens": Row(_directly, SINGLE, SINGLE, SMALL_CALL),
    "single-tokens-backward": Row(_with_backward, SINGLE, SINGLE, SMALL_BACKWARD),
    "vmap": Row(_mapped, (256, *SMALL[1:]), (256, *SMALL[1:]), CLIFF._replace(relative=None)),
}
ROWS |= {
    f"decoding-{tracer}": Row(partial(_in_a_graph, tracer), *DECODING, CLIFF)
    for tracer in ("compile", "export", "trace")
}


def _row(name: str, args: argparse.Namespace) -> command.Record:
    import torch

    from fastattn.torch import scaled_dot_product_attention as ours

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    row = ROWS[name]
    inputs = [torch.randn(shape) for shape in (row.q, row.kv, row.kv)]
    calls = {
        "fastattn": row.form(torch, ours, inputs),
        "PyTorch: sdpa": row.form(torch, torch.nn.functional.scaled_dot_product_attention, inputs),
    }
    if row.target.relative:
        calls["baseline"] = _directly(torch, ours, inputs)
    got, *others = (call() for call in calls.values())
    for other in others:
        torch.testing.assert_close(got, other, atol=1e-4, rtol=1e-4)
    times = best_times(calls, args.seconds, rounds=args.rounds)
    return judged(name, times, row.target, against="an eager call")


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=2)
    parser.set_defaults(peers=["torch"])
    command.require("torch")
    args = command.start(parser.parse_args())
    warnings.filterwarnings("ignore", "There is a performance drop")  # PyTorch's, under vmap
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
