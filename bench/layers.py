"""Race the layers and additive attention against PyTorch, and measure their peak memory."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import fastattn
from fastattn.layers import EncoderLayer, NonLocalBlock

from .lib import command
from .lib.problems import TOLERANCE, normal
from .lib.results import judged, results_table
from .lib.timing import Call, take_turns
from .memory import _status
from .targets import NONE, Target

Calls = dict[str, Call]  # ours first, then each of PyTorch's forms


def _encoder(batch: int, length: int) -> Calls:
    """BERT-base. PyTorch has a fused path for inference, which is not always its fastest."""
    import torch

    torch.manual_seed(0)
    module = torch.nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True)
    for name, x in module.eval().requires_grad_(False).named_parameters():
        if name.endswith("bias"):
            x.normal_(std=0.1)
    layer = EncoderLayer.from_state_dict(
        module.state_dict(), num_heads=12, norm_first=False, activation="gelu"
    )
    x = normal(batch, length, 768)
    tensor = torch.tensor(x)

    @torch.inference_mode()
    def theirs(fused: bool) -> torch.Tensor:
        torch.backends.mha.set_fastpath_enabled(fused)
        return module(tensor)

    return {
        "fastattn": partial(layer, x),
        "PyTorch: fused": partial(theirs, True),
        "PyTorch: modules": partial(theirs, False),
    }


def _additive() -> Calls:
    import torch

    arrays = [normal(512, 128, seed=i) for i in range(3)] + [normal(128) / 4]
    q, k, v, w = map(torch.tensor, arrays)
    return {
        "fastattn": partial(fastattn.additive_attention, *arrays),
        "PyTorch: L x S x D": lambda: ((q[:, None] + k).tanh_() @ w).softmax(-1) @ v,
    }


def _non_local() -> Calls:
    """A clip of 8 x 56 x 56 positions with 256 channels, as in a ResNet-50's first stage."""
    import torch

    x = normal(1, 256, 8, 56, 56)
    weights = [normal(256, 128, seed=i) / 48 for i in range(3)] + [normal(128, 256)]
    clip, (wq, wk, wv, wo) = torch.tensor(x), map(torch.tensor, weights)

    def theirs() -> torch.Tensor:
        rows = clip.flatten(2).mT[:, None]
        attend = torch.nn.functional.scaled_dot_product_attention
        update = attend(rows @ wq, rows @ wk, rows @ wv, scale=1) @ wo
        return clip + update.mT.reshape(clip.shape)

    return {"fastattn": partial(NonLocalBlock(*weights), x), "PyTorch: sdpa": theirs}


class Row(NamedTuple):
    calls: Callable[[], Calls]
    target: Target = NONE
    memory: bool = False


ROWS = {
    f"encoder-{batch}x{length}": Row(partial(_encoder, batch, length), Target(lead=1.0))
    for batch, length in ((1, 16), (1, 128), (1, 512), (8, 128), (8, 512))
}
ROWS["additive"] = Row(_additive, Target(lead=5.0), memory=True)
ROWS["non-local"] = Row(_non_local, memory=True)


def _calls(name: str, threads: int) -> Calls:
    import torch

    torch.set_num_threads(threads)
    fastattn.set_num_threads(threads)
    return ROWS[name].calls()


def _peak_bytes(name: str, who: str, threads: int) -> int:
    """Return the rise in resident memory during one call, its result included."""
    call = _calls(name, threads)[who]
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before


def _row(name: str, args: argparse.Namespace) -> command.Record:
    calls = _calls(name, args.threads)
    ours, *theirs = (np.asarray(call()) for call in calls.values())
    for result in theirs:
        error = np.abs(ours - result).max() / np.abs(result).max()
        if not error <= TOLERANCE["float32"]:
            raise SystemExit(f"{name}: fastattn and PyTorch differ by {error:.1e}")
    samples = take_turns(calls, args.seconds, rounds=args.rounds)
    record = judged(name, {who: min(times) for who, times in samples.items()}, ROWS[name].target)
    record["peak_bytes"] = peaks = {
        who: command.in_fresh_process(_peak_bytes, name, who, args.threads)
        for who in (calls if ROWS[name].memory and sys.platform == "linux" else ())
    }
    sizes = " / ".join(f"{size / 1e6:.1f} MB" for size in peaks.values())
    return record | {"cells": {"peak memory, ours / PyTorch": sizes}}


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=5)
    parser.set_defaults(peers=["torch"])
    args = command.start(parser.parse_args())
    command.require("torch")
    # For the fresh processes: otherwise glibc keeps freed blocks, and a call reuses them unseen.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
