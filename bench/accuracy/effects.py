"""A whole model in bfloat16 or on an integer cache, and how far its outputs move."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import fastattn.transformers

from ..lib.pretrained import Inputs, hidden_states

ROWS_AT_ONCE = 256  # of logits, which are 0.8 GB for a whole prompt


class _WideProducts(TorchFunctionMode):
    """Multiplies bfloat16 as its kernels do, with float32 sums, but quickly on any CPU."""

    PRODUCTS = (functional.linear, functional.conv1d, functional.conv2d, torch.addmm)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function not in self.PRODUCTS:
            return function(*args, **kwargs or {})
        return function(
            *tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {}
        ).bfloat16()


def in_bfloat16(model: Any, inputs: Inputs) -> tuple[torch.Tensor, Any]:
    """Return the hidden states of the whole model in bfloat16, and what makes logits of them."""
    narrow = copy.deepcopy(model)
    for weight in narrow.parameters():  # Buffers, such as rotary frequencies, load as float32.
        weight.data = weight.data.bfloat16()
    inputs = {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}
    with _WideProducts():
        hidden = hidden_states(narrow, inputs)
    head = narrow.get_output_embeddings()
    weight = None if head is None else head.weight.float()
    return hidden.float(), lambda x: functional.linear(x, weight).bfloat16()


def generated(model: Any, ids: torch.Tensor, steps: int, dtype: str) -> tuple[torch.Tensor, ...]:
    """Feed a prompt through a cache, and then its last tokens one by one. Return both parts."""
    model.set_attn_implementation("fastattn")
    cache = fastattn.transformers.FastattnCache(model.config, dtype=dtype)
    # A prompt that meets an empty cache is served exactly, so one token goes ahead of it.
    pieces = [ids[:, :1], ids[:, 1:-steps], *ids[:, -steps:].split(1, 1)]
    hidden = [model.base_model(x, cache=cache).last_hidden_state[0] for x in pieces]
    return torch.cat(hidden[:2]), torch.cat(hidden[2:])


def effect(
    model: Any, got: torch.Tensor, exact: torch.Tensor, head: Any = None
) -> dict[str, float]:
    """Compare final hidden states, and the model's predictions or its mean embedding."""
    figures = {"error: output": float((got - exact).norm() / exact.norm())}
    exact_head = model.get_output_embeddings()
    if exact_head is None:
        cosine = functional.cosine_similarity(got.double().mean(0), exact.double().mean(0), 0)
        return figures | {"error: 1 - cosine": float(1 - cosine)}
    divergence = agreed = 0.0
    for ours, theirs in zip(got.split(ROWS_AT_ONCE), exact.split(ROWS_AT_ONCE), strict=True):
        q, p = (x.double().log_softmax(1) for x in ((head or exact_head)(ours), exact_head(theirs)))
        divergence += float((p.exp() * (p - q)).sum())
        agreed += float((p.argmax(1) == q.argmax(1)).sum())
    return figures | {"KL": divergence / len(got), "share: same top token": agreed / len(got)}
