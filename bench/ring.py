"""Time two one-thread ranks of ring_attention, on the loopback interface, beside one call.

It also works out from how many tokens a 10 Gb/s link is hidden behind the arithmetic.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from .lib import command

RANKS, HEADS, FEATURES = 2, 8, 64
LINK = 10e9 / 8  # bytes a second

#: For each row: the tokens, whether backward is included, and the most that ring may take.
TARGETS = {
    "forward-4096": (4096, False, 1.2),
    "forward-8192": (8192, False, 1.2),
    "backward-4096": (4096, True, 1.2),
}


def _race(rank: int, tokens: int, backward: bool, rounds: int) -> dict[str, float]:
    """Take turns. The second rank sleeps in a barrier while the first makes the single call."""
    import torch
    import torch.distributed as dist

    from fastattn.torch import attention, ring_attention

    def own(x: torch.Tensor) -> torch.Tensor:
        runs = x.chunk(2 * RANKS, -2)
        return torch.cat([runs[rank], runs[-1 - rank]], -2)

    def passes(function: Callable[..., Any], arrays: Any, **options: Any) -> list[torch.Tensor]:
        inputs = [x.detach().requires_grad_(backward) for x in arrays[:3]]
        out = function(*inputs, causal=True, **options)
        return [out, *torch.autograd.grad(out, inputs, arrays[3])] if backward else [out]

    torch.manual_seed(0)
    whole = torch.randn(4, 1, HEADS, tokens, FEATURES)
    part = own(whole)
    times: dict[str, list[float]] = {"ring": [], "single": []}
    for _ in range(rounds):
        torch.set_num_threads(1)
        dist.barrier()
        start = time.perf_counter()
        got = passes(ring_attention, part, balanced=True)
        dist.barrier()
        times["ring"].append(time.perf_counter() - start)
        if rank == 0:
            torch.set_num_threads(RANKS)
            start = time.perf_counter()
            want = passes(attention, whole)
            times["single"].append(time.perf_counter() - start)
            torch.testing.assert_close(got, [own(x) for x in want], rtol=0, atol=1e-4)
            time.sleep(0.05)  # until its threads stop spinning
    return {name: min(x) for name, x in times.items() if x}


def _rank(rank: int, store: str, rows: list[str], rounds: int) -> list[dict[str, float]]:
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    try:
        return [_race(rank, *TARGETS[name][:2], rounds) for name in rows]
    finally:
        dist.destroy_process_group()


def _measure(args: argparse.Namespace) -> list[command.Record]:
    with tempfile.TemporaryDirectory() as folder:
        rest = f"{folder}/store", args.rows, args.rounds
        other = multiprocessing.get_context("spawn").Process(target=_rank, args=(1, *rest))
        other.start()
        times = _rank(0, *rest)
        other.join()
    return [{"name": name, **x} for name, x in zip(args.rows, times, strict=True)]


def _line(record: command.Record) -> dict[str, str]:
    ratio, target = record["ring"] / record["single"], TARGETS[record["name"]][2]
    return {
        "causal, balanced": record["name"],
        "two ranks, ms": f"{record['ring'] * 1e3:.0f}",
        "one call, ms": f"{record['single'] * 1e3:.0f}",
        "ratio": f"{ratio:.2f}",
        "target": f"{target} ({'met' if ratio <= target else 'missed'})",
    }


def _link(records: list[command.Record]) -> str:
    """A causal step on n tokens takes 2 n² H D operations, and receives 8 n H D bytes."""
    forward = [(TARGETS[x["name"]][0], x["single"]) for x in records if not TARGETS[x["name"]][1]]
    if not forward:
        return ""
    rate = max(2 * n * n * HEADS * FEATURES / seconds for n, seconds in forward) / RANKS
    return (
        f"At {rate / 1e9:.0f} GFLOP/s a core, a 10 Gb/s link is hidden from {4 * rate / LINK:.0f} "
        "tokens a rank for each of its cores (float32, causal, balanced, no grouped heads)."
    )


def main() -> None:
    parser = command.parser(__doc__, TARGETS, threads=RANKS)
    parser.add_argument("--rounds", type=command.positive(int), default=7, help="default: 7")
    args = command.start(parser.parse_args())
    if args.threads != RANKS:
        parser.error(f"--threads must be {RANKS}, like the ranks")
    command.require("torch")
    records = _measure(args)
    command.report(args, records, command.table([_line(x) for x in records]), _link(records))


if __name__ == "__main__":
    main()
