"""Structured masks and biases, against plain calls and at ten times the length."""

import dataclasses
import timeit
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import fastattn
from fastattn import GridBias, RelativeBias, reference

from .. import targets
from ..lib.checking import require_close
from ..lib.compare import compare
from ..lib.problems import Array, Problem, Shape, normal, placed
from ..lib.process import peak_bytes, with_exact_memory
from ..lib.rows import Figures, Group, Result, Settings, Target
from ..lib.timing import Call

TOKENS, D = 16384, 64
SIDE = 128  # of a block, and of a row of the grid
DOCUMENT = 512
KEPT_BLOCKS = 13  # in each row of blocks: a tenth, at TOKENS
NEAR = 7
SPARSE_HEADS, DENSE_HEADS = 4, 1  # the latter where a call sees every pair
CHECKED = 40  # the last rows of a result


def self_attention(heads: int, tokens: int = TOKENS, **options: Any) -> Problem:
    return Shape(1, heads, heads, tokens, tokens, D).problem(**options)


def _blocks(tokens: int) -> Array:
    rows = tokens // SIDE
    kept = np.tile(np.arange(rows) < KEPT_BLOCKS, (rows, 1))
    return np.random.default_rng(0).permuted(kept, axis=1)


def builder(name: str, tokens: int = TOKENS, build: ModuleType = fastattn) -> Call:
    if name == "documents":
        return partial(build.Mask.documents, np.arange(tokens) // DOCUMENT)
    if name == "blocks":
        return partial(build.Mask.from_blocks, _blocks(tokens), SIDE, tokens, tokens)
    return partial(build.Mask.neighborhood, (tokens // SIDE, SIDE), NEAR)


def rule(name: str, tokens: int = TOKENS, convert: Callable[[Array], Any] = np.asarray) -> Any:
    """Return the same mask as a `mask_mod`, for NumPy or whatever `convert` gives."""
    ids, blocks = convert(np.arange(tokens) // DOCUMENT), convert(_blocks(tokens))

    def near(a: Any, b: Any, size: int) -> Any:
        return abs(a.clip(NEAR // 2, size - 1 - NEAR // 2) - b) <= NEAR // 2

    def neighborhood(b: Any, h: Any, i: Any, j: Any) -> Any:
        return near(i // SIDE, j // SIDE, tokens // SIDE) & near(i % SIDE, j % SIDE, SIDE)

    return {
        "documents": lambda b, h, i, j: ids[i] == ids[j],
        "blocks": lambda b, h, i, j: blocks[i // SIDE, j // SIDE],
        "neighborhood": neighborhood,
        "window": lambda b, h, i, j: (j <= i) & (i - j < 1024),
    }[name]


def _check(name: str, p: Problem) -> None:
    options, bias, keys = dict(p.options), p.options.get("bias"), np.arange(p.k.shape[2])
    if "mask" in options:
        options["mask"] = rule(name, len(keys))(0, 0, keys[-CHECKED:, None], keys)
    if isinstance(bias, GridBias):
        options["bias"] = GridBias(bias.by_row[:, -CHECKED:], bias.by_column[:, -CHECKED:])
    elif isinstance(bias, np.ndarray):
        options["bias"] = bias[-CHECKED:]
    want = reference.attention(p.q[:, :, -CHECKED:], p.k, p.v, **options)
    got, is_padding = p.ours().call()[:, :, -CHECKED:], np.isnan(p.q[:, :, -CHECKED:])
    require_close(name, got[~is_padding], want[~is_padding])


class Case(NamedTuple):
    """A call with some options, and the plain one to compare it with."""

    problem: Problem
    plain: Problem
    against: str
    target: Target
    scale: int = 1  # the plain call has this many times fewer heads


def masked(name: str) -> Case:
    p, target = self_attention(SPARSE_HEADS, mask=builder(name)()), targets.MASKS[name]
    if name == "documents":
        batch = Shape(TOKENS // DOCUMENT, SPARSE_HEADS, SPARSE_HEADS, DOCUMENT, DOCUMENT, D)
        return Case(p, batch.problem(), "a batch", target)
    if name == "blocks":
        return Case(p, self_attention(1), "no mask", target, SPARSE_HEADS)
    window = dataclasses.replace(p, options={"window": (NEAR**2 // 2,) * 2})
    return Case(p, window, "a window of 49", target)


def _biased(name: str) -> Case:
    bias: Any = RelativeBias(normal(DENSE_HEADS, 257 if name == "relative" else 2 * TOKENS - 1))
    if name == "grid":
        bias = GridBias(*(normal(DENSE_HEADS, TOKENS, SIDE, seed=i) for i in range(2)))
    p = self_attention(DENSE_HEADS, bias=bias)
    return Case(p, dataclasses.replace(p, options={}), "no bias", targets.STRUCTURED_BIAS)


def _lowest_bias(_: str) -> Case:
    bias = np.where(np.tri(2048, dtype=bool), np.float32(0), np.finfo(np.float32).min)
    p = self_attention(8, 2048, bias=bias)
    return Case(p, dataclasses.replace(p, options={"causal": True}), "causal=True", targets.AWKWARD)


def _nan_padding(_: str) -> Case:
    is_token = np.arange(512) < np.linspace(100, 500, 8)[:, None]
    p = Shape(8, 12, 12, 512, 512, D).problem(key_mask=is_token)
    spoiled = [placed(np.where(is_token[:, None, :, None], x, np.nan)) for x in (p.q, p.k, p.v)]
    return Case(Problem(*spoiled, p.options), p, "finite padding", targets.AWKWARD)


def _row(make: Callable[[str], Case], name: str, backward: bool, settings: Settings) -> Result:
    case = make(name)
    _check(name, case.problem)
    problems = {"fastattn": case.problem, "plain": case.plain}
    calls = {x: p.both_passes(p.q) if backward else p.ours().call for x, p in problems.items()}
    return compare(settings, calls, case.target, against=case.against, scale=case.scale)


def _costs(name: str, tokens: int) -> Figures:
    small = self_attention(1, KEPT_BLOCKS * SIDE, mask=builder(name, KEPT_BLOCKS * SIDE)())
    small.both_passes(small.q)()  # loads the code
    build = builder(name, tokens)
    mask, building = peak_bytes(build)
    p = self_attention(1, tokens, mask=mask)
    _check(name, p)
    calls = {"build": build, "forward": p.ours().call, "both passes": p.both_passes(p.q)}
    beyond = peak_bytes(calls["both passes"])[1] - 4 * p.q.nbytes  # the result and gradients
    sizes = {"Mask": mask.nbytes, "build": building, "both passes": max(beyond, 0)}
    times = {
        f"time: {x}": min(timeit.repeat(call, number=1, repeat=3)) for x, call in calls.items()
    }
    return times | {f"memory: {x}": size for x, size in sizes.items()}


def _growth(name: str, _: Settings) -> list[Result]:
    short, long = (with_exact_memory(_costs, name, n) for n in (TOKENS, 10 * TOKENS))
    floors = {"memory: build": 2e6, "memory: both passes": 2e6}  # a smaller peak is mostly noise
    most = {x: targets.TEN_TIMES * max(short[x], floors.get(x, 0)) for x in short}
    del most["time: build"]
    first = Result(short, targets.BUILDING_A_MASK, f"at {TOKENS}")
    return [first, Result(long, most, f"at {10 * TOKENS}")]


CASES = dict.fromkeys(targets.MASKS, masked)
CASES |= dict.fromkeys(("relative", "relative-unclipped", "grid"), _biased)

GROUPS = {
    "masks": Group(
        "At 16,384 tokens and D = 64. Masks have four heads, and biases one.",
        {
            name + "-backward" * backward: partial(_row, make, name, backward)
            for name, make in CASES.items()
            for backward in (False, True)
        }
        | {
            "lowest-bias": partial(_row, _lowest_bias, "lowest-bias", False),
            "nan-padding": partial(_row, _nan_padding, "nan-padding", False),
        },
        quick="documents neighborhood",
    ),
    "growth": Group(
        "A mask's time and memory, and the same at ten times the length.",
        {name: partial(_growth, name) for name in targets.MASKS},
    ),
}
