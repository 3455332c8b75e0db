"""KVCache: each type against float32 and the baselines, shared prompts, appends and reorders."""

import copy
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

import fastattn

from .. import targets
from ..lib.baselines import ggml
from ..lib.checking import require_close, require_rms
from ..lib.problems import DECODE, OVERHEAD, Array, Form, Problem, Shape, normal
from ..lib.rows import Group, Result, Settings, Target
from ..lib.timing import Call

# What each type's gain is over.
TYPES = {
    "float32": "arrays",
    "float16": "float32",
    "bfloat16": "float32",
    "int8": "float32",
    "int4": "int8",
}
# A result further than this from the exact one is wrong, and not merely rounded.
WRONG = {"float32": 1e-4, "float16": 0.1, "bfloat16": 0.1, "int8": 0.1, "int4": 0.5}
SHAPES = DECODE | {
    "dec-smollm2": Shape(1, 9, 3, 1, 8192, 64),
    "dec-8-per-head": Shape(4, 32, 4, 1, 8192, 128),
    "prompt": Shape(1, 8, 2, 512, 4096, 128),
}


def holding(k: Array, v: Array, dtype: str = "float32", build: ModuleType = fastattn) -> Any:
    cache = build.KVCache(len(k), k.shape[1], k.shape[3], dtype=dtype)
    cache.append(k, v)
    return cache


def _baselines(problem: Problem, settings: Settings) -> dict[str, Form]:
    forms = {}
    if "ort" in settings.baselines and problem.q.shape[2] == 1:
        from ..lib.baselines import ort

        for bits in (8, 4):
            forms[f"ONNX Runtime: int{bits}"] = ort.integer_cache(problem, bits, settings.threads)
    for dtype in ("float16", "int8", "int4") if settings.ggml else ():
        forms[f"llama.cpp: {dtype}"] = ggml.cache(settings.ggml, problem, dtype, settings.threads)
    return forms


def _types(name: str, settings: Settings) -> list[Result]:
    p = SHAPES[name].problem()
    forms = {x: Form(partial(holding(p.k, p.v, x).attend, p.q, causal=False)) for x in TYPES}
    forms |= _baselines(p, settings)
    exact = p.ours().call()
    errors = {
        label: require_rms(label, form.read(form.call()), exact, WRONG[label.split()[-1]])
        for label, form in forms.items()
    }
    times = settings.times({"arrays": p.ours().call} | {x: form.call for x, form in forms.items()})
    results = [Result({"time": times["arrays"]}, part="arrays")]
    for dtype, other in TYPES.items():
        figures = {"time": times[dtype], "gain": times[other] / times[dtype], "against": other}
        figures["error"] = errors[dtype]
        if theirs := [label for label in forms if label.endswith(f": {dtype}")]:
            for label in theirs:
                library = label.partition(":")[0]
                figures |= {f"time: {library}": times[label], f"error: {library}": errors[label]}
            figures["speed-up"] = min(times[label] for label in theirs) / times[dtype]
        results.append(Result(figures, targets.CACHES.get(name, {}).get(dtype, {}), dtype))
    return results


def _gain(ours: Call, other: Call, against: str, target: Target, settings: Settings) -> Result:
    first, second = settings.times({"ours": ours, against: other}).values()
    return Result({"time": first, "gain": second / first, "against": against}, target)


def _shared_prompt(heads: int, kv_heads: int, D: int, settings: Settings) -> Result:
    """Eight sequences, each a prompt of 4,096 tokens and then 32 of its own."""
    k, v = normal(2, 1, kv_heads, 4096, D)
    shared = holding(k, v)
    shared.reorder([0] * 8)
    separate = holding(*(np.broadcast_to(x, (8, *x.shape[1:])) for x in (k, v)))
    for cache in shared, separate:
        cache.append(*normal(2, 8, kv_heads, 31, D))
        cache.append(*normal(2, 8, kv_heads, 1, D))
    ours, other = (partial(x.attend, normal(8, heads, 1, D)) for x in (shared, separate))
    require_close("the shared prompt's result", ours(), other())
    return _gain(ours, other, "separate prompts", targets.SHARED_PROMPT, settings)


def _reorder(settings: Settings) -> Result:
    """Four beams. A reorder is charged for the pages that the next append copies."""
    cache, (k, v) = holding(*normal(2, 4, 8, 4096 + 32, 128)), normal(2, 4, 8, 1, 128)
    beams = copy.copy(cache)

    def step() -> None:
        beams.reorder([0, 0, 1, 3])
        beams.append(k, v)
        beams.truncate(4096 + 32)

    cache.append(k, v)
    attend = partial(cache.attend, normal(4, 32, 1, 128))
    return _gain(step, attend, "attend", targets.REORDER, settings)


def first_steps(x: Array, dtype: str, build: ModuleType = fastattn) -> Array:
    """Append and attend over a new cache's first 128 tokens."""
    cache = build.KVCache(1, x.shape[1], x.shape[3], dtype=dtype)
    for _ in range(128):
        cache.append(x, x)
        out = cache.attend(x)
    return out


def _short_steps(settings: Settings) -> list[Result]:
    shape = OVERHEAD["dec-small"]
    x = normal(1, shape.heads, 1, shape.D)
    times = settings.times({dtype: partial(first_steps, x, dtype) for dtype in TYPES})
    return [Result({"time": seconds / 128}, part=dtype) for dtype, seconds in times.items()]


def _long_append(settings: Settings) -> list[Result]:
    k, v = normal(2, 1, 8, 4096, 128)
    times = settings.times({dtype: partial(holding, k, v, dtype) for dtype in TYPES})
    return [Result({"time": seconds}, part=dtype) for dtype, seconds in times.items()]


GROUPS = {
    "caches": Group(
        "KVCache.attend in each type; shared prompts; reorders; a short step; a long append.",
        {name: partial(_types, name) for name in SHAPES}
        | {
            "shared-gqa": partial(_shared_prompt, 32, 8, 128),
            "shared-mha": partial(_shared_prompt, 12, 12, 64),
            "reorder": _reorder,
            "short-steps": _short_steps,
            "long-append": _long_append,
        },
        quick="dec-gqa",
        baselines=["ort"],
    )
}
