"""Whole PyTorch jobs with and without fastattn.torch.patch(), in time and peak memory.

The models are built from their configurations, with random weights. The last two need diffusers.
"""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable
from functools import partial
from timeit import timeit
from typing import Any

from .lib import command
from .lib.peak import megabytes, peak_bytes
from .lib.results import judged, results_table
from .lib.timing import Call, SelfTimed, best_times
from .targets import PATCH

# The error that a whole model may show, as a share of its largest result.
TOLERANCES = {"highest": 1e-4, "high": 1e-2, "low": 1e-1}


def _encoder(torch: Any) -> Any:
    """The base model of the original Transformer."""
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 6)


def encoder(torch: Any, tokens: int) -> Call:
    return torch.inference_mode()(partial(_encoder(torch).eval(), torch.randn(1, tokens, 512)))


def padded_encoder(torch: Any) -> Call:
    padding = torch.arange(1024) >= torch.tensor([[1024], [512], [256], [128]])
    call = partial(_encoder(torch).eval(), torch.randn(4, 1024, 512), None, padding)
    return torch.inference_mode()(call)


def training(torch: Any) -> Call:
    """One step with the default dropout, which keeps PyTorch from its fused kernel."""
    model, x = _encoder(torch), torch.randn(1, 1024, 512)
    return lambda: torch.autograd.grad(model(x).sin().sum(), list(model.parameters())) and None


def unet(torch: Any) -> Call:
    """The two finest levels of Stable Diffusion 1's UNet, one block deep, for a 512 x 512 image."""
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        block_out_channels=(320, 640),
        layers_per_block=1,
        cross_attention_dim=768,
    ).eval()
    x, text = torch.randn(1, 4, 64, 64), torch.randn(1, 77, 768)
    return torch.inference_mode()(lambda: model(x, 500, text).sample)


def dit(torch: Any) -> Call:
    """DiT-S/2, for a 512 x 512 image."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(6, 64, num_layers=12, sample_size=64).eval()
    inputs = torch.randn(1, 4, 64, 64), torch.tensor([500]), torch.tensor([1])
    return torch.inference_mode()(lambda: model(*inputs).sample)


ROWS: dict[str, Callable[[Any], Call]] = {
    "encoder-16": partial(encoder, tokens=16),
    "encoder-2048": partial(encoder, tokens=2048),
    "encoder-padded": padded_encoder,
    "encoder-training": training,
    "unet": unet,
    "dit": dit,
}


def _row(name: str, args: argparse.Namespace) -> command.Record | None:
    import torch

    from fastattn.torch import patch

    if not name.startswith("encoder") and importlib.util.find_spec("diffusers") is None:
        command.progress(f"skipping {name}: diffusers is not installed")
        return None
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    job = ROWS[name](torch)

    def patched(call: Call) -> Any:
        with patch(args.precision) as handle:
            result = call()
        if not handle.calls:
            raise SystemExit(f"{name}: the patch served no call")
        return result

    got, want = patched(job), job()
    if want is not None:  # With dropout, the two have other results.
        error = (got - want).abs().max() / want.abs().max()
        if not error <= TOLERANCES[args.precision]:
            raise SystemExit(f"{name}: the patch moved the result by {error:.1e}")
    peaks = {"fastattn": peak_bytes(partial(patched, job)), "PyTorch: alone": peak_bytes(job)}
    # A program patches once, so the time of that is left out.
    calls = {"fastattn": SelfTimed(partial(patched, partial(timeit, job, number=1)))}
    calls["PyTorch: alone"] = SelfTimed(partial(timeit, job, number=1))
    record = judged(name, best_times(calls, args.seconds, rounds=args.rounds), PATCH)
    sizes = " / ".join(map(megabytes, peaks.values()))
    return record | {"peak_bytes": peaks, "cells": {"peak memory, patched / alone": sizes}}


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=3)
    parser.add_argument("--precision", choices=TOLERANCES, default="highest")
    parser.set_defaults(peers=["torch"])
    command.require("torch")
    args = command.start(parser.parse_args())
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
