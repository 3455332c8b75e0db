"""Single passes of pretrained models: inference, training, and one token on a shared cache.

A row's number is its tokens: the input's, or for one token those in the cache. The control runs
"sdpa" on both sides, to show the noise.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..lib import pretrained
from ..lib.rows import Group, Result, Settings
from .measure import Calls, measure
from .models import TOLERANCES, target_of

ROWS = (
    *("minilm-forward-512", "minilm-padded-256", "minilm-train-16", "minilm-train-512"),
    *("distilgpt2-forward-1024", "distilgpt2-token-16", "distilgpt2-token-1000"),
    *("distilgpt2-train-1024", "smollm2-forward-4096", "smollm2-token-16", "smollm2-token-4096"),
    *("t5-forward-16", "t5-forward-512", "whisper-forward-1500", "minilm-control-16"),
)


def _inputs(name: str, length: int, batch: int) -> dict[str, Any]:
    torch.manual_seed(0)
    ids = pretrained.tokens(name, batch * length).view(batch, length)
    if name == "whisper":
        return {"input_features": torch.randn(1, 80, 2 * length), "decoder_input_ids": ids[:, :16]}
    lengths = torch.arange(1, batch + 1) * length // batch
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(length) < lengths[:, None]).long()}
    if name == "t5":
        return inputs | {"decoder_input_ids": ids[:, :16]}
    return inputs if name == "minilm" else inputs | {"logits_to_keep": 1}


def _calls(name: str, task: str, length: int) -> Calls:
    first = "sdpa" if task == "control" else "fastattn"
    ours, theirs = pretrained.load(name, first), pretrained.load(name, "sdpa")
    inputs = _inputs(name, length, batch=8 if task == "padded" else 1)

    def forward(model: Any) -> Any:
        return (model.base_model if name == "whisper" else model)(**inputs)[0]

    def train(model: Any) -> Any:
        """Without dropout, which would send "sdpa" to a much slower path."""
        model.zero_grad()
        model.base_model(inputs["input_ids"], use_cache=False)[0].sin().mean().backward()
        return model.get_input_embeddings().weight.grad

    def step(model: Any) -> Any:
        logits = model(token, attention_mask=mask, cache=cache).logits
        cache.crop(-1)
        return logits

    if task == "token":
        prompt = ours(**inputs)
        token, cache = prompt.logits.argmax(-1), prompt.cache
        mask = torch.ones(1, length + 1, dtype=torch.int64)
    run = {"train": train, "token": step}.get(task, forward)
    return {first: functools.partial(run, ours), "PyTorch: sdpa": functools.partial(run, theirs)}


def _row(row: str, settings: Settings) -> list[Result]:
    name, task, length = row.split("-")
    make = functools.partial(_calls, name, task, int(length))
    with torch.set_grad_enabled(task == "train"):
        return measure(make, settings, functools.partial(target_of, row), TOLERANCES)


GROUPS = {
    "passes": Group(
        'One pass of a pretrained model, against "sdpa".',
        {row: functools.partial(_row, row) for row in ROWS},
        seconds=10,
    )
}
