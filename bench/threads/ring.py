"""Two one-thread ranks of `ring_attention`, on the loopback interface, beside one call."""

import functools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from fastattn.torch import attention, ring_attention

from .. import targets
from ..lib.compare import judged
from ..lib.rows import Group, Result, Settings

RANKS, HEADS, FEATURES = 2, 8, 64
LINK = 10e9 / 8  # bytes a second


def _race(rank: int, tokens: int, backward: bool, rounds: int) -> dict[str, float]:
    """Take turns. The second rank sleeps in a barrier while the first makes the single call."""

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
    times: dict[str, list[float]] = {"fastattn": [], "plain": []}
    for _ in range(rounds):
        torch.set_num_threads(1)
        dist.barrier()
        start = time.perf_counter()
        got = passes(ring_attention, part, balanced=True)
        dist.barrier()
        times["fastattn"].append(time.perf_counter() - start)
        if rank == 0:
            torch.set_num_threads(RANKS)
            start = time.perf_counter()
            want = passes(attention, whole)
            times["plain"].append(time.perf_counter() - start)
            torch.testing.assert_close(got, [own(x) for x in want], rtol=0, atol=1e-4)
            time.sleep(0.05)  # until its threads stop spinning
    return {name: min(x) for name, x in times.items() if x}


def _rank(store: str, rank: int, *arguments: Any) -> dict[str, float]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=RANKS)
    try:
        return _race(rank, *arguments)
    finally:
        dist.destroy_process_group()


def _row(tokens: int, backward: bool, settings: Settings) -> Result:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(RANKS, spawn) as pool:
        start = functools.partial(pool.submit, _rank, f"{folder}/store")
        ranks = [start(rank, tokens, backward, settings.rounds) for rank in range(RANKS)]
        times, *_ = (rank.result() for rank in ranks)
    result = judged(times, targets.RING, against="one call on two threads")
    if not backward:
        # A causal step on n tokens takes 2 n² H D operations, and receives 8 n H D bytes.
        rate = 2 * tokens**2 * HEADS * FEATURES / times["plain"] / RANKS
        result.figures["count: tokens a core that hide 10 Gb/s"] = 4 * rate / LINK
    return result


GROUPS = {
    "ring": Group(
        "Two ranks of one thread: causal and balanced, with 8 heads of 64.",
        {
            "forward-4096": functools.partial(_row, 4096, False),
            "forward-8192": functools.partial(_row, 8192, False),
            "backward-4096": functools.partial(_row, 4096, True),
        },
        rounds=7,
    )
}
