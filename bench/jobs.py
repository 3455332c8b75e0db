"""What a user's whole job gains in time and memory, over Transformers' default attention.

That default is "sdpa", and "eager" for MPNet. A row's number is its tokens. The memory, which needs
Linux, is the peak beyond what was held before: the weights, and in a "step" the cache. The models
are downloaded from Hugging Face, and all the rows take about ten minutes on two cores.
"""

from __future__ import annotations

import argparse
import contextlib
import copy
import ctypes
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import targets
from .lib import command, pretrained
from .lib.results import duration, judged
from .lib.timing import Call, SelfTimed, best_times
from .memory import _status

#: The calls of a row, each of which returns a tensor. The last is what the others are held against.
Calls = dict[str, Call]

NEW_TOKENS = 16
M_MMAP_THRESHOLD = -3  # of glibc's malloc.h
# The root-mean-square difference from the last call's result, over that result's own.
GAPS = {"fastattn": 1e-3, "fastattn_low": 0.1, "float32": 0.1}


def _each(name: str, run: Callable[[Any], Any], *ours: str, warm: Any = None) -> Calls:
    """Return `run` of a model on each of our implementations, and then on its default."""
    import torch

    calls = {}
    for implementation in (*(ours or ["fastattn"]), None):
        model = pretrained.load(name, implementation)
        # This reads the weights from their file, and loads the code.
        (warm or (lambda model: model(torch.arange(8)[None])))(model)
        calls[model.config._attn_implementation] = functools.partial(run, model)
    return calls


def steps(length: int, batch: int) -> Calls:
    """`generate` goes on from the cache that it chose, so that the prompt is read only once."""
    import transformers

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
    model = pretrained.load("smollm2", "fastattn")
    return model.generate(prompt, max_new_tokens=1, do_sample=False, return_dict_in_generate=True)


def requests(count: int, shortest: int, longest: int) -> Calls:
    """The lengths rise by a constant factor, and the requests share no prefix."""
    import numpy as np
    import torch
    import transformers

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
    import transformers

    model = pretrained.load("minilm", "fastattn")
    rows = pretrained.tokens("minilm", count * length).view(count, length)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collator([{"input_ids": row.tolist()} for row in rows])
    del batch["labels"]
    model(rows[:1])
    return {
        "fastattn": lambda: model(**batch)[0].view(count, length, -1),
        "as a batch": lambda: model(rows)[0],
    }


def global_attention() -> Calls:
    """One of the four layers of SAM's image encoder that see the whole 64 x 64 grid."""
    import torch

    grid = torch.randn(1, 64, 64, 768, generator=torch.Generator().manual_seed(0))

    def run(model: Any, grid: Any = grid) -> Any:
        encoder = model.vision_encoder
        return encoder.layers[encoder.config.global_attn_indexes[0]].attn(grid)[0]

    return _each("sam", run, warm=lambda model: run(model, grid[:, :4, :4]))


def image() -> Calls:
    import torch

    pixels = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    return _each("dinov2", lambda model: model(pixels)[0], warm=lambda model: model(pixels))


def checkpoint_type(length: int) -> Calls:
    """SmolLM2 is stored in bfloat16, which is the type that `from_pretrained` then gives."""
    ids = pretrained.tokens("smollm2", length)[None]
    wide = pretrained.load("smollm2", "fastattn")
    models = {"float32": wide, "bfloat16": copy.deepcopy(wide).bfloat16()}
    return {
        name: lambda model=model: model(ids, logits_to_keep=1)[0] for name, model in models.items()
    }


ROWS: dict[str, Callable[[], Calls]] = {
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
    ROWS[f"{_name}-16"] = functools.partial(forward, _name, 16)


class _Watched:
    """Times a call. It keeps the first one's result, and the bytes that it took, if known."""

    def __init__(self, call: Call) -> None:
        self.call, self.result, self.bytes = call, None, None

    def __call__(self) -> float:
        before = _forget_peak() if self.result is None else None
        start = time.perf_counter()
        result = self.call()
        seconds = time.perf_counter() - start
        if before is not None:
            self.bytes = max(0, _status("VmHWM") - before)
        self.result = result if self.result is None else self.result
        return seconds


def _forget_peak() -> int | None:
    """Return the bytes in use, once the allocator has nothing lying around to reuse."""
    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _status("VmRSS")
    return None


def _live_bytes(row: str, threads: int) -> dict[str, int | None]:
    """Take each call's peak again, with every large tensor in a mapping of its own.

    The holes that glibc leaves in its heap add up to a third, and vary from call to call. Doing
    without them costs time, so this needs another process.
    """
    import torch

    with contextlib.suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 20)
    pretrained.start(threads)
    with torch.no_grad():
        calls = {name: _Watched(call) for name, call in ROWS[row]().items()}
        for call in calls.values():
            call()
    return {name: call.bytes for name, call in calls.items()}


def _gap(ours: Any, theirs: Any) -> float:
    if not ours.is_floating_point():
        return (ours != theirs).float().mean().item()
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).item()


def _row(row: str, args: argparse.Namespace) -> command.Record:
    import torch

    with torch.no_grad():
        calls = {name: _Watched(call) for name, call in ROWS[row]().items()}
        timed = {name: SelfTimed(call) for name, call in calls.items()}
        times = best_times(timed, args.seconds, rounds=args.rounds)
    if "step" in row:
        times = {name: seconds / NEW_TOKENS for name, seconds in times.items()}
    *ours, other = calls
    if targets.job_target(row, ours[0]).relative_bytes:
        for name, count in command.in_fresh_process(_live_bytes, row, args.threads).items():
            calls[name].bytes = count
    parts = []
    for name in ours:
        if not (gap := _gap(calls[name].result, calls[other].result)) <= GAPS[name]:
            raise SystemExit(f"{row}: {name} is {gap:.1e} away from {other}")
        goal = targets.job_target(row, name)
        pair = {"fastattn": times[name], f"PyTorch: {other}": times[other]}
        part = judged(f"{row} {name}", pair, targets.Target(lead=goal.lead), against=other)
        part |= {"gap": gap, "bytes": calls[name].bytes, "their_bytes": calls[other].bytes}
        if part["bytes"] is not None and (most := goal.most_bytes(part["their_bytes"])):
            part["target"]["bytes"], part["met"]["bytes"] = most, part["bytes"] <= most
        parts.append(part)
    return {"name": row, "parts": parts}


def _cells(part: command.Record) -> dict[str, str]:
    def megabytes(count: int | None) -> str:
        return "" if count is None else f"{count / 1e6:,.0f} MB"

    goals = {"lead": "lead {:.3g}x".format, "bytes": megabytes}
    return {
        "row": part["name"],
        "time": duration(part["seconds"]["fastattn"]),
        "memory": megabytes(part["bytes"]),
        "against": part["against"],
        "its time": duration(part["peers"]["PyTorch"]),
        "its memory": megabytes(part["their_bytes"]),
        "lead": f"{part['lead']:.2f}x",
        "gap": f"{part['gap']:.0e}",
        "targets": ", ".join(
            f"{goals[kind](goal)} {'met' if part['met'][kind] else 'MISSED'}"
            for kind, goal in part["target"].items()
        ),
    }


def main() -> None:
    parser = command.parser(__doc__, ROWS, seconds=8)
    parser.set_defaults(rounds=1)
    args = command.start(parser.parse_args())
    versions = pretrained.start(args.threads)
    rows = command.each(args.rows, lambda row: _row(row, args))
    records = [part for row in rows for part in row["parts"]]
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    table = command.table([_cells(record) for record in records])
    command.report(args, records, software, table, libraries=versions)


if __name__ == "__main__":
    main()
