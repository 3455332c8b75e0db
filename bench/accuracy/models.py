"""What the lower precisions and the integer caches do to each layer, and to a whole model.

A layer's error is the root mean square of its attention's difference from the exact one, on the
exact model's q, k and v, over the root mean square of the result. "bfloat16" there rounds q, k and
v; in the whole model it rounds every weight and activation. KL is the mean over tokens, in nats,
from the exact float32 model. A cache is read by a prompt, and then by single steps.
"""

import copy
import functools
import statistics
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

import fastattn
import fastattn.transformers

from .. import targets
from ..lib import pretrained
from ..lib.checking import rms_error
from ..lib.pretrained import Inputs, hidden_states
from ..lib.rows import Group, Result, Settings, Target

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


PRECISIONS, CACHES, STEPS = ("high", "low"), ("int8", "int4"), 128

Layers = dict[str, dict[str, list[float]]]  # by arithmetic, then "error" or "lse", then layer
Effects = dict[str, dict[str, float]]


def _note(layers: Layers, name: str, got: Any, out: Any, lse: Any) -> None:
    layers[name]["error"].append(rms_error(got[0], out))
    layers[name]["lse"].append(float(np.sqrt(np.mean((got[1] - lse) ** 2))))


def _precisions(model: Any, inputs: Any, layers: Layers) -> Effects:
    def watch(q: Any, k: Any, v: Any, options: Any, *exact: Any) -> None:
        options = options | {"return_lse": True}
        for name in PRECISIONS:
            _note(layers, name, fastattn.attention(q, k, v, precision=name, **options), *exact)
        rounded = (x.bfloat16().float() for x in (q, k, v))
        _note(layers, "bfloat16", fastattn.attention(*rounded, **options), *exact)

    exact = pretrained.watched(model, inputs, watch)
    effects = {
        name: effect(model, hidden_states(model, inputs, f"fastattn_{name}"), exact)
        for name in PRECISIONS
    }
    hidden, head = in_bfloat16(model, inputs)
    return effects | {"bfloat16": effect(model, hidden, exact, head)}


def _caches(model: Any, inputs: Any, layers: Layers) -> Effects:
    ids = inputs["input_ids"]
    first = ids.shape[1] - STEPS
    parts = {"prompt": slice(first), "steps": slice(first, None)}

    def watch(q: Any, k: Any, v: Any, options: Any, out: Any, lse: Any) -> None:
        for dtype in CACHES:
            cache, results = fastattn.KVCache(1, k.shape[1], k.shape[3], dtype=dtype), []
            for tokens in [parts["prompt"], *(slice(i, i + 1) for i in range(first, ids.shape[1]))]:
                cache.append(k[:, :, tokens], v[:, :, tokens])
                results.append(cache.attend(q[:, :, tokens], return_lse=True, **options))
            whole = [np.concatenate(x, axis=2) for x in zip(*results, strict=True)]
            for name, tokens in parts.items():
                got = [x[:, :, tokens] for x in whole]
                _note(layers, f"{dtype}-{name}", got, out[:, :, tokens], lse[:, :, tokens])

    exact = pretrained.watched(model, inputs, watch)
    return {
        f"{dtype}-{name}": effect(model, got, exact[parts[name]])
        for dtype in CACHES
        for name, got in zip(parts, generated(model, ids, STEPS, dtype), strict=True)
    }


# Each row's study, its model and its tokens.
STUDIES: dict[str, tuple[Callable[..., Effects], str, int]] = {
    "smollm2": (_precisions, "smollm2-base", 4096),
    "minilm": (_precisions, "minilm", 512),
    "whisper": (_precisions, "whisper", 448),
    "dinov2": (_precisions, "dinov2", 1370),
    "smollm2-cache": (_caches, "smollm2-base", 2048),
    "distilgpt2-cache": (_caches, "distilgpt2", 1024),
}


@functools.cache
@torch.no_grad()
def _study(row: str) -> tuple[Layers, Effects]:
    study, name, tokens = STUDIES[row]
    layers: Layers = defaultdict(lambda: defaultdict(list))
    return layers, study(pretrained.load(name), pretrained.sample(name, tokens), layers)


def _ceilings(name: str, effects: Effects) -> Target:
    kind = name.partition("-")[0]
    if kind not in targets.MOST_ERROR:
        return {}
    figures = ["error: worst layer", *["error: worst lse"] * (kind in PRECISIONS)]
    target = dict.fromkeys(figures, targets.MOST_ERROR[kind])
    if "KL" in effects[name]:
        most = targets.MOST_KL.get(kind)
        target["KL"] = most or targets.LOW_OVER_BFLOAT16 * effects["bfloat16"]["KL"]
    return target


def _whole_model(row: str, _: Settings) -> list[Result]:
    layers, effects = _study(row)
    results = []
    for name, figures in effects.items():
        errors, lses = layers[name]["error"], layers[name]["lse"]
        own = {"error: median layer": statistics.median(errors), "error: worst layer": max(errors)}
        own["error: worst lse"] = max(lses)
        results.append(Result(own | figures, _ceilings(name, effects), name))
    return results


def _each_layer(row: str, _: Settings) -> list[Result]:
    columns = {f"error: {name}": x["error"] for name, x in _study(row)[0].items()}
    lines = enumerate(zip(*columns.values(), strict=True))
    return [Result(dict(zip(columns, errors, strict=True)), part=str(i)) for i, errors in lines]


GROUPS = {
    "models": Group(
        "The lower precisions and the integer caches in pretrained models.",
        {row: functools.partial(_whole_model, row) for row in STUDIES},
        quick="minilm",
    ),
    "each-layer": Group(
        "The error of each attention call, in the order in which the model makes them.",
        {row: functools.partial(_each_layer, row) for row in STUDIES},
    ),
}
