"""The pretrained models of bench.quality: their inputs, their attention and their outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import fastattn.transformers

from . import samples

Inputs = dict[str, torch.Tensor]
ROWS_AT_ONCE = 256  # of logits, which are 0.8 GB for a whole prompt


def load(kind: str, source: str) -> Any:
    fastattn.transformers.register()
    transformers.logging.disable_progress_bar()
    settings = {"attn_implementation": "fastattn", "dtype": torch.float32}
    return getattr(transformers, kind).from_pretrained(source, **settings).requires_grad_(False)


def inputs_for(model: Any, tokens: int) -> Inputs:
    """Return an input of that many tokens. For Whisper they are beside 30 s of sound."""
    source = model.name_or_path
    if model.main_input_name == "pixel_values":
        side = int(tokens**0.5) * model.config.patch_size
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return {"pixel_values": (torch.from_numpy(samples.photograph(side))[None] - mean) / spread}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    ids = tokenizer(samples.text(), truncation=True, max_length=tokens, return_tensors="pt")
    if model.main_input_name == "input_ids":
        return {"input_ids": ids.input_ids}
    listen = transformers.AutoFeatureExtractor.from_pretrained(source)
    heard = listen(samples.babble(30), sampling_rate=samples.SAMPLE_RATE, return_tensors="pt")
    return {"input_features": heard.input_features, "decoder_input_ids": ids.input_ids}


def hidden_states(model: Any, inputs: Inputs, implementation: str = "fastattn") -> torch.Tensor:
    model.set_attn_implementation(implementation)
    uncached = {"use_cache": False} if model.can_generate() else {}
    return model.base_model(**inputs, **uncached).last_hidden_state[0]


def watched(model: Any, inputs: Inputs, watch: Callable[..., None]) -> torch.Tensor:
    """Run the exact model, and show `watch` the q, k, v and options of each attention in it."""

    def attend(module: Any, q: Any, k: Any, v: Any, mask: None, **given: Any) -> Any:
        options = {"causal": module.is_causal, "scale": given.get("scaling")}
        out, lse = fastattn.attention(q, k, v, return_lse=True, **options)
        watch(q, k, v, options, out, lse)
        return torch.from_numpy(out).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("watched", attend)
    return hidden_states(model, inputs, "watched")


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
    hidden = [model.base_model(x, past_key_values=cache).last_hidden_state[0] for x in pieces]
    return torch.cat(hidden[:2]), torch.cat(hidden[2:])


def effect(
    model: Any, got: torch.Tensor, exact: torch.Tensor, head: Any = None
) -> dict[str, float]:
    """Compare final hidden states, and the model's predictions or its mean embedding."""
    figures = {"output error": float((got - exact).norm() / exact.norm())}
    exact_head = model.get_output_embeddings()
    if exact_head is None:
        cosine = functional.cosine_similarity(got.double().mean(0), exact.double().mean(0), 0)
        return figures | {"1 - cosine": float(1 - cosine)}
    divergence = agreed = 0.0
    for ours, theirs in zip(got.split(ROWS_AT_ONCE), exact.split(ROWS_AT_ONCE), strict=True):
        q, p = (x.double().log_softmax(1) for x in ((head or exact_head)(ours), exact_head(theirs)))
        divergence += float((p.exp() * (p - q)).sum())
        agreed += float((p.argmax(1) == q.argmax(1)).sum())
    return figures | {"KL": divergence / len(got), "same top token": agreed / len(got)}
