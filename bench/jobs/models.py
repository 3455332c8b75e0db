"""Pretrained models on our attention and on Transformers' default: "sdpa", or MPNet's "eager".

A row's number is its tokens: the input's, or for one step those in the cache. Memory is the peak
beyond what was held before: the weights, and in a step the cache.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from .. import targets
from ..lib import pretrained
from ..lib.rows import Group, Result, Settings, Target
from .measure import Calls, measure

NEW_TOKENS = 16
# The root-mean-square difference from the baseline's result, over that result's own.
TOLERANCES = {"fastattn": 1e-3, "fastattn_low": 0.1, "float32": 0.1, "sdpa": 1e-3}


def _each(name: str, run: Callable[[Any], Any], *ours: str, warm: Any = None) -> Calls:
    """Return `run` of a model on each of our implementations, and then on its default."""
    calls = {}
    for implementation in (*(ours or ["fastattn"]), None):
        model = pretrained.load(name, implementation)
        # This reads the weights from their file, and loads the code.
        (warm or (lambda model: model(torch.arange(8)[None])))(model)
        label = implementation or f"PyTorch: {model.config._attn_implementation}"
        calls[label] = functools.partial(run, model)
    return calls


def steps(length: int, batch: int) -> Calls:
    """`generate` goes on from the cache that it chose, so that the prompt is read only once."""
    settings = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    first = _first_step(length)
    text = first.sequences.repeat(batch, 1)
    settings["attention_mask"] = text.new_ones(text.shape)
    theirs = transformers.DynamicCache(config=pretrained.load("smollm2", None).config)
    caches = {"fastattn": copy.deepcopy(first.cache), "sdpa": theirs}
    for number, layer in enumerate(first.cache.layers):
        theirs.update(layer.keys, layer.values, number)

    def run(model: Any, count: int = NEW_TOKENS) -> Any:
        cache = caches[model.config._attn_implementation]
        out = model.generate(
            text, cache=cache, max_new_tokens=count, min_new_tokens=count, **settings
        )
        cache.crop(-count)
        return out.logits[-1]

    for cache in caches.values():
        cache.batch_repeat_interleave(batch)
    return _each("smollm2", run, warm=lambda model: run(model, 1))


@functools.cache
def _first_step(length: int) -> Any:
    prompt = pretrained.tokens("smollm2", length)[None]
    model = pretrained.load("smollm2")
    return model.generate(prompt, max_new_tokens=1, do_sample=False, return_dict_in_generate=True)


def requests(count: int, shortest: int, longest: int) -> Calls:
    """The lengths rise by a constant factor, and the requests share no prefix."""
    import torch

    lengths = np.random.default_rng(0).permutation(np.geomspace(shortest, longest, count).round())
    text = pretrained.tokens("smollm2", int(lengths.sum()))
    prompts = [part.tolist() for part in text.split(lengths.astype(int).tolist())]

    def run(model: Any) -> Any:
        settings = transformers.GenerationConfig(max_new_tokens=NEW_TOKENS, eos_token_id=-1)
        sizes = transformers.ContinuousBatchingConfig(num_blocks=96, max_batch_tokens=1024)
        results = model.generate_batch(prompts, settings, sizes, progress_bar=False).values()
        by_prompt = {tuple(x.prompt_ids): x.generated_tokens for x in results}
        return torch.tensor([by_prompt[tuple(prompt)] for prompt in prompts])

    return _each("smollm2", run)


def forward(name: str, length: int, *ours: str) -> Calls:
    ids = pretrained.tokens(name, length)[None]

    def run(model: Any, ids: Any = ids) -> Any:
        if name == "t5":
            return model.encoder(ids)[0]
        return model(ids, **{"logits_to_keep": 1} if model.can_generate() else {})[0]

    return _each(name, run, *ours, warm=lambda model: run(model, ids[:, :8]))


def packed(count: int, length: int) -> Calls:
    model = pretrained.load("minilm")
    rows = pretrained.tokens("minilm", count * length).view(count, length)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": row.tolist()} for row in rows])
    del batch["labels"]
    model(rows[:1])
    return {
        "fastattn": lambda: model(**batch)[0].view(count, length, -1),
        "PyTorch: as a batch": lambda: model(rows)[0],
    }


def global_attention() -> Calls:
    """One of the four layers of SAM's image encoder that see the whole 64 x 64 grid."""
    grid = torch.randn(1, 64, 64, 768, generator=torch.Generator().manual_seed(0))

    def run(model: Any, grid: Any = grid) -> Any:
        encoder = model.vision_encoder
        return encoder.layers[encoder.config.global_attn_indexes[0]].attn(grid)[0]

    return _each("sam", run, warm=lambda model: run(model, grid[:, :4, :4]))


def image() -> Calls:
    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return _each("dinov2", lambda model: model(pixels)[0], warm=lambda model: model(pixels))


def checkpoint_type(length: int) -> Calls:
    """SmolLM2 is stored in bfloat16, which is the type that `from_pretrained` then gives."""
    ids = pretrained.tokens("smollm2", length)[None]
    wide = pretrained.load("smollm2")
    models = {"float32": wide, "PyTorch: bfloat16": copy.deepcopy(wide).bfloat16()}
    return {
        name: lambda model=model: model(ids, logits_to_keep=1)[0].float()
        for name, model in models.items()
    }


JOBS: dict[str, Callable[[], Calls]] = {
    "smollm2-step-4096": lambda: steps(4096, batch=1),
    "smollm2-step-4096-batch": lambda: steps(4096, batch=4),
    "smollm2-generate-batch": lambda: requests(16, 100, 2000),
    "smollm2-prompt-8192": lambda: forward("smollm2", 8192, "fastattn_low"),
    "modernbert-8192": lambda: forward("modernbert", 8192, "fastattn", "fastattn_low"),
    "minilm-packed-16384": lambda: packed(32, 512),
    "t5-encoder-3072": lambda: forward("t5", 3072),
    "sam-global-4096": global_attention,
    "dinov2-image-257": image,
    "smollm2-bfloat16-256": lambda: checkpoint_type(256),
    "smollm2-step-16": lambda: steps(16, batch=1),
}
for _name in ("smollm2", "distilgpt2", "minilm", "mpnet", "modernbert", "t5"):
    JOBS[f"{_name}-16"] = functools.partial(forward, _name, 16)


def _target(row: str, implementation: str) -> Target:
    return targets.JOBS.get(f"{row} {implementation}", targets.AHEAD)


def _calls(row: str) -> Calls:
    with torch.no_grad():
        return {name: torch.no_grad()(call) for name, call in JOBS[row]().items()}


def _row(row: str, settings: Settings) -> list[Result]:
    return measure(
        functools.partial(_calls, row),
        settings,
        functools.partial(_target, row),
        TOLERANCES,
        steps=NEW_TOKENS if "step" in row else 1,
        memory="exact" if "relative: memory" in _target(row, "fastattn") else "first",
    )


PASSES = (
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


def _pass_calls(name: str, task: str, length: int) -> Calls:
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


def _pass(row: str, settings: Settings) -> list[Result]:
    name, task, length = row.split("-")
    make = functools.partial(_pass_calls, name, task, int(length))
    with torch.set_grad_enabled(task == "train"):
        target = functools.partial(_target, row)
        return measure(make, settings, target, TOLERANCES, memory=None)


GROUPS = {
    "transformers": Group(
        "Whole jobs on pretrained models, against Transformers' default attention.",
        {row: functools.partial(_row, row) for row in JOBS},
        quick="minilm-16 distilgpt2-16",
        seconds=8,
        rounds=1,
    ),
    "passes": Group(
        'One pass of a pretrained model, against "sdpa". The control is "sdpa" on both sides.',
        {row: functools.partial(_pass, row) for row in PASSES},
        seconds=10,
    ),
}
