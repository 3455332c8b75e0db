"""KVCache: each type against float32 and the peers, shared prompts, appends and reorders."""

from __future__ import annotations

import argparse
import copy
import functools
import importlib
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from fastattn import KVCache, attention

from .lib import command
from .lib.peers import ggml
from .lib.problems import DECODE, OVERHEAD, Array, Form, Problem, Shape, normal
from .lib.results import duration
from .lib.timing import Call, SelfTimed, best_times

# For each row, how many times as fast as each other contender it should be.
TARGETS: dict[str, dict[str, float]] = {
    "dec-mha": {"float32 / arrays": 0.95, "int8 / float32": 2.8, "int4 / int8": 1.0},
    "dec-gqa": {
        "float32 / arrays": 0.95,
        "float16 / float32": 1.7,
        "bfloat16 / float32": 1.7,
        "int8 / float32": 2.3,
        "int4 / int8": 1.0,
    },
    "shared-gqa": {"shared / separate": 1.8},
    "shared-mha": {"shared / separate": 1.8},
    "reorder": {"reorder / attend": 10.0},
}
OVER_PEERS = 1.5  # with int8

TYPES = ("float32", "float16", "bfloat16", "int8", "int4")
# A result further than this from the exact one is wrong, and not merely rounded.
WRONG = {"float32": 1e-4, "float16": 0.1, "bfloat16": 0.1, "int8": 0.1, "int4": 0.5}
SHAPES = DECODE | {
    "dec-smollm2": Shape(1, 9, 3, 1, 8192, 64),
    "dec-8-per-head": Shape(4, 32, 4, 1, 8192, 128),
    "prompt": Shape(1, 8, 2, 512, 4096, 128),
}


def holding(k: Array, v: Array, dtype: str = "float32") -> KVCache:
    cache = KVCache(len(k), k.shape[1], k.shape[3], dtype=dtype)
    cache.append(k, v)
    return cache


def peer_forms(problem: Problem, args: argparse.Namespace) -> dict[str, Form]:
    forms = {}
    if "ort" in args.peers and problem.q.shape[2] == 1:
        ort = importlib.import_module(".lib.peers.ort", __package__)
        for bits in (8, 4):
            forms[f"ONNX Runtime int{bits}"] = ort.integer_cache(problem, bits, args.threads)
    for dtype in ("float16", "int8", "int4") if args.ggml else ():
        forms[f"llama.cpp {dtype}"] = ggml.cache(args.ggml, problem, dtype, args.threads)
    return forms


def types_row(shape: Shape, args: argparse.Namespace) -> tuple[dict[str, Call], dict[str, float]]:
    problem = shape.problem()
    exact = attention(problem.q, problem.k, problem.v)
    forms = {
        dtype: Form(functools.partial(cache.attend, problem.q, causal=False))
        for dtype in TYPES
        for cache in [holding(problem.k, problem.v, dtype)]
    }
    forms |= peer_forms(problem, args)
    errors = {}
    for name, form in forms.items():
        errors[name] = float(np.linalg.norm(form.read(form.call()) - exact) / np.linalg.norm(exact))
        if not errors[name] < WRONG[name.split()[-1]]:
            raise SystemExit(f"{name} is wrong by {errors[name]:.2g}")
    return {"arrays": problem.ours().call} | {name: f.call for name, f in forms.items()}, errors


def shared_prompt(heads: int, kv_heads: int, D: int) -> dict[str, Call]:
    """Eight sequences, each a prompt of 4,096 tokens and then 32 of its own."""
    k, v = normal(2, 1, kv_heads, 4096, D)
    shared = holding(k, v)
    shared.reorder([0] * 8)
    separate = holding(*(np.broadcast_to(x, (8, *x.shape[1:])) for x in (k, v)))
    caches, q = {"separate": separate, "shared": shared}, normal(8, heads, 1, D)
    for cache in caches.values():
        cache.append(*normal(2, 8, kv_heads, 31, D))
        cache.append(*normal(2, 8, kv_heads, 1, D))
    return {name: functools.partial(cache.attend, q) for name, cache in caches.items()}


def reorder() -> dict[str, Call]:
    """Four beams. A reorder is charged for the pages that the next append copies."""
    cache, (k, v), q = (
        holding(*normal(2, 4, 8, 4096 + 32, 128)),
        normal(2, 4, 8, 1, 128),
        normal(4, 32, 1, 128),
    )
    beams = copy.copy(cache)

    def step() -> None:
        beams.reorder([0, 0, 1, 3])
        beams.append(k, v)
        beams.truncate(4096 + 32)

    cache.append(k, v)
    return {"attend": functools.partial(cache.attend, q), "reorder": step}


def short_steps() -> dict[str, Call]:
    """The mean of append and attend over a new cache's first 128 tokens."""
    shape = OVERHEAD["dec-small"]
    x = normal(1, shape.heads, 1, shape.D)

    def steps(dtype: str) -> float:
        start = time.perf_counter()
        cache = KVCache(1, shape.heads, shape.D, dtype=dtype)
        for _ in range(128):
            cache.append(x, x)
            cache.attend(x)
        return (time.perf_counter() - start) / 128

    return {dtype: SelfTimed(functools.partial(steps, dtype)) for dtype in TYPES}


def long_append() -> dict[str, Call]:
    k, v = normal(2, 1, 8, 4096, 128)
    return {dtype: functools.partial(holding, k, v, dtype) for dtype in TYPES}


OTHER_ROWS: dict[str, Callable[[], dict[str, Call]]] = {
    "shared-gqa": lambda: shared_prompt(32, 8, 128),
    "shared-mha": lambda: shared_prompt(12, 12, 64),
    "reorder": reorder,
    "short-steps": short_steps,
    "long-append": long_append,
}


def measure(name: str, args: argparse.Namespace) -> command.Record:
    calls, errors = types_row(SHAPES[name], args) if name in SHAPES else (OTHER_ROWS[name](), {})
    seconds = best_times(calls, args.seconds, rounds=args.rounds)
    targets = dict(TARGETS.get(name, {}))
    if name in DECODE:
        targets |= {f"int8 / {peer}": OVER_PEERS for peer in seconds if peer.endswith(" int8")}
    gains = {
        pair: seconds[pair.split(" / ")[1]] / seconds[pair.split(" / ")[0]] for pair in targets
    }
    return {"name": name, "seconds": seconds, "errors": errors, "gains": gains, "targets": targets}


def lines(record: command.Record) -> list[dict[str, str]]:
    def verdicts(name: str) -> str:
        return ", ".join(
            f"{gain:.2f}x {pair.split(' / ')[1]}: {goal:g} {'met' if gain >= goal else 'MISSED'}"
            for pair, gain in record["gains"].items()
            for goal in [record["targets"][pair]]
            if pair.startswith(f"{name} / ")
        )

    return [
        {
            "row": record["name"],
            "contender": name,
            "time": duration(seconds),
            "error": f"{record['errors'][name]:.1e}" if name in record["errors"] else "",
            "targets": verdicts(name),
        }
        for name, seconds in record["seconds"].items()
    ]


def main() -> None:
    parser = command.parser(__doc__, [*SHAPES, *OTHER_ROWS], seconds=2, peers=("ort",))
    about = "also race llama.cpp, from the folder that holds its libggml-cpu.so"
    parser.add_argument("--ggml", type=Path, metavar="FOLDER", help=about)
    args = command.start(parser.parse_args())
    records = command.each(args.rows, lambda name: measure(name, args))
    command.report(args, records, command.table([x for record in records for x in lines(record)]))


if __name__ == "__main__":
    main()
