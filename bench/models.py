"""Whole Transformers models with attn_implementation="fastattn", beside "sdpa".

A row's number is its tokens: the input's, or in a "step" those already in the cache. The "call"
rows time one tiny call, which is nearly all overhead. The "control" row runs "sdpa" on both
sides, to show the noise. The models are downloaded from Hugging Face.
"""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

from .lib import command, pretrained
from .lib.results import judged, results_table
from .lib.timing import Call, best_times
from .targets import Target

ROWS = (
    *("minilm-forward-16", "minilm-forward-512", "minilm-padded-256"),
    *("minilm-train-16", "minilm-train-512"),
    *("distilgpt2-forward-16", "distilgpt2-forward-1024", "distilgpt2-step-16"),
    *("distilgpt2-step-1000", "distilgpt2-train-1024"),
    *("smollm2-forward-16", "smollm2-forward-4096", "smollm2-step-16", "smollm2-step-4096"),
    *("t5-forward-16", "t5-forward-512", "whisper-forward-1500", "dinov2-forward-257"),
    *("call-transformers", "call-dropin", "call-dropin-train"),
    "minilm-control-16",
)
LEADS = {"smollm2-forward-4096": 1.15, "smollm2-step-4096": 1.08}  # elsewhere, never slower
TOLERANCE = 1e-3  # of the largest value, after every layer's rounding

Pair = tuple[Call, Call]  # ours, then PyTorch's; each returns a tensor


def _inputs(name: str, length: int, batch: int) -> dict[str, Any]:
    import torch

    torch.manual_seed(0)
    if name == "dinov2":
        return {"pixel_values": torch.randn(1, 3, 224, 224)}
    ids = pretrained.tokens(name, batch * length).view(batch, length)
    if name == "whisper":
        return {"input_features": torch.randn(1, 80, 2 * length), "decoder_input_ids": ids[:, :16]}
    lengths = torch.arange(1, batch + 1) * length // batch
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(length) < lengths[:, None]).long()}
    if name == "t5":
        return inputs | {"decoder_input_ids": ids[:, :16]}
    return inputs if name == "minilm" else inputs | {"logits_to_keep": 1}


def _model_calls(name: str, task: str, length: int) -> Pair:
    import torch

    ours, theirs = pretrained.load(name, "fastattn"), pretrained.load(name, "sdpa")
    inputs = _inputs(name, length, batch=8 if task == "padded" else 1)

    def forward(model: Any) -> Any:
        return model(**inputs)[0]

    def train(model: Any) -> Any:
        """Without dropout, which would send "sdpa" to a much slower path."""
        model.zero_grad()
        model.base_model(inputs["input_ids"], use_cache=False)[0].sin().mean().backward()
        return model.get_input_embeddings().weight.grad

    def step(model: Any) -> Any:
        logits = model(token, attention_mask=mask, cache=cache).logits
        cache.crop(-1)
        return logits

    if task == "step":
        prompt = ours(**inputs)
        token, cache = prompt.logits.argmax(-1), prompt.cache
        mask = torch.ones(1, length + 1, dtype=torch.int64)
    run: Callable[[Any], Any] = {"train": train, "step": step}.get(task, forward)
    return functools.partial(run, theirs if task == "control" else ours), functools.partial(
        run, theirs
    )


def _tiny_calls(row: str) -> Pair:
    import torch
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    from fastattn.torch import scaled_dot_product_attention

    torch.manual_seed(0)
    training = row.endswith("train")
    q, k, v, d_out = (torch.randn(1, 16, 4, 32).transpose(1, 2) for _ in range(4))
    inputs = [x.requires_grad_(training) for x in (q, k, v)]
    module = torch.nn.Module()
    module.is_causal = False

    def call(function: Callable[..., Any]) -> Any:
        if row == "call-transformers":
            return function(module, q, k, v, None, dropout=0.0, scaling=0.2, use_cache=True)[0]
        out = function(q, k, v)
        return torch.autograd.grad(out, inputs, d_out)[0] if training else out

    ours, theirs = scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    if row == "call-transformers":
        ours, theirs = ALL_ATTENTION_FUNCTIONS["fastattn"], ALL_ATTENTION_FUNCTIONS["sdpa"]
    return functools.partial(call, ours), functools.partial(call, theirs)


def _row(row: str, args: argparse.Namespace) -> command.Record:
    import torch

    results = {}

    def keeping(name: str, call: Call) -> Call:
        """The timed calls' own results are checked, since a call can take ten seconds."""
        return lambda: results.__setitem__(name, call())

    with torch.set_grad_enabled("train" in row):
        if row.startswith("call"):
            pair = _tiny_calls(row)
        else:
            name, task, length = row.split("-")
            pair = _model_calls(name, task, int(length))
        names = ("fastattn", "PyTorch: sdpa")
        calls = {name: keeping(name, call) for name, call in zip(names, pair, strict=True)}
        times = best_times(calls, args.seconds, rounds=args.rounds)
    ours, theirs = results.values()
    gap = ((ours - theirs).abs().max() / theirs.abs().max()).item()
    if not gap <= TOLERANCE:
        raise SystemExit(f'{row}: fastattn is {gap:.1e} of the largest value away from "sdpa"')
    has_target = not row.startswith("call") and "control" not in row
    target = Target(lead=LEADS.get(row, 1.0) if has_target else None)
    return judged(row, times, target) | {"gap": gap, "cells": {"gap": f"{gap:.0e}"}}


def main() -> None:
    args = command.start(command.parser(__doc__, ROWS, seconds=10).parse_args())
    versions = pretrained.start(args.threads)
    records = command.each(args.rows, lambda row: _row(row, args))
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    command.report(args, records, software, results_table(records), libraries=versions)


if __name__ == "__main__":
    main()
