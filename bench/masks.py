"""Structured masks and biases, against plain calls, FlexAttention, and ten times the length."""

from __future__ import annotations

import argparse
import functools
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import fastattn
from fastattn import GridBias, Mask, RelativeBias, reference

from . import targets
from .lib import command
from .lib.problems import Array, normal, placed
from .lib.results import duration, judged, results_table
from .lib.timing import Call, best_times
from .memory import peak_bytes

TOKENS, D = 16384, 64
SIDE = 128  # of a block, and of a row of the grid
DOCUMENT = 512
KEPT_BLOCKS = 13  # in each row of blocks: a tenth, at TOKENS
NEAR = 7
SPARSE_HEADS, DENSE_HEADS = 4, 1  # the latter where a call sees every pair

Options = dict[str, Any]


def _arrays(heads: int, tokens: int = TOKENS) -> list[Array]:
    return [placed(normal(1, heads, tokens, D, seed=i)) for i in range(3)]


def _blocks(tokens: int) -> Array:
    rows = tokens // SIDE
    return np.random.default_rng(0).permuted(
        np.tile(np.arange(rows) < KEPT_BLOCKS, (rows, 1)), axis=1
    )


def _builder(name: str, tokens: int = TOKENS) -> Callable[[], Mask]:
    if name == "documents":
        return functools.partial(Mask.documents, np.arange(tokens) // DOCUMENT)
    if name == "blocks":
        return functools.partial(Mask.from_blocks, _blocks(tokens), SIDE, tokens, tokens)
    return functools.partial(Mask.neighborhood, (tokens // SIDE, SIDE), NEAR)


def _call(arrays: list[Array], backward: bool, **options: Any) -> Call:
    if not backward:
        return functools.partial(fastattn.attention, *arrays, **options)
    wrt = ["q", "k", "v", *["bias"] * ("bias" in options)]
    return lambda: fastattn.attention_vjp(*arrays, **options)[1](arrays[0], wrt)


def _check(result: Any, arrays: list[Array], **options: Any) -> None:
    """Hold the last rows of a result to the reference."""
    rows = 40
    q, k, v = arrays
    mask, bias = options.get("mask"), options.get("bias")
    if mask is not None:
        options["mask"] = mask._dense_rows(q.shape[2] - rows, q.shape[2])
    if isinstance(bias, GridBias):
        options["bias"] = GridBias(bias.by_row[..., -rows:, :], bias.by_column[..., -rows:, :])
    elif isinstance(bias, np.ndarray):
        options["bias"] = bias[-rows:]
    want = reference.attention(q[:, :, -rows:], k, v, **options)
    np.testing.assert_allclose(np.asarray(result)[:, :, -rows:], want, atol=1e-4)


class Case(NamedTuple):
    """A call with some options, and the plain one to compare it with."""

    arrays: list[Array]
    options: Options
    plain_arrays: list[Array]
    plain_options: Options
    against: str
    target: targets.Target
    plain_scale: int = 1  # the plain call has this many times fewer heads


def _masked(name: str) -> Case:
    arrays, options = _arrays(SPARSE_HEADS), {"mask": _builder(name)()}
    if name == "documents":
        batch = [placed(x.reshape(SPARSE_HEADS, -1, DOCUMENT, D).swapaxes(0, 1)) for x in arrays]
        return Case(arrays, options, batch, {}, "a batch", targets.DOCUMENTS)
    if name == "blocks":
        head = [x[:, :1] for x in arrays]
        return Case(arrays, options, head, {}, "no mask", targets.BLOCKS, SPARSE_HEADS)
    window = {"window": (NEAR**2 // 2,) * 2}
    return Case(arrays, options, arrays, window, "a window of 49", targets.NEIGHBORHOOD)


def _biased(name: str) -> Case:
    arrays = _arrays(DENSE_HEADS)
    bias: Any = RelativeBias(normal(DENSE_HEADS, 257 if name == "relative" else 2 * TOKENS - 1))
    if name == "grid":
        bias = GridBias(*(normal(DENSE_HEADS, TOKENS, SIDE, seed=i) for i in range(2)))
    return Case(arrays, {"bias": bias}, arrays, {}, "no bias", targets.STRUCTURED_BIAS)


def _lowest_bias(_: str) -> Case:
    arrays = _arrays(8, 2048)
    bias = np.where(np.tri(2048, dtype=bool), np.float32(0), np.finfo(np.float32).min)
    return Case(arrays, {"bias": bias}, arrays, {"causal": True}, "causal=True", targets.AWKWARD)


def _nan_padding(_: str) -> Case:
    clean = [placed(normal(8, 12, 512, D, seed=i)) for i in range(3)]
    is_token = np.arange(512) < np.linspace(100, 500, 8)[:, None]
    spoiled = [placed(np.where(is_token[:, None, :, None], x, np.float32("nan"))) for x in clean]
    options = {"key_mask": is_token}
    return Case(spoiled, options, clean, options, "finite padding", targets.AWKWARD)


def _against_plain(
    build: Callable[[str], Case], row: str, args: argparse.Namespace
) -> command.Record:
    backward = row.endswith("-backward")
    case = build(row.removesuffix("-backward"))
    _check(fastattn.attention(*case.arrays, **case.options), case.arrays, **case.options)
    calls = {
        "fastattn": _call(case.arrays, backward, **case.options),
        "baseline": _call(case.plain_arrays, backward, **case.plain_options),
    }
    times = best_times(calls, args.seconds, rounds=args.rounds)
    times["baseline"] *= case.plain_scale
    return judged(row, times, case.target, against=case.against)


def _mask_mod(name: str) -> Any:
    import torch

    ids, blocks = torch.arange(TOKENS) // DOCUMENT, torch.from_numpy(_blocks(TOKENS))

    def near(a: Any, b: Any) -> Any:
        return (a.clamp(NEAR // 2, SIDE - 1 - NEAR // 2) - b).abs() <= NEAR // 2

    return {
        "documents": lambda b, h, i, j: ids[i] == ids[j],
        "blocks": lambda b, h, i, j: blocks[i // SIDE, j // SIDE],
        "neighborhood": lambda b, h, i, j: near(i // SIDE, j // SIDE) & near(i % SIDE, j % SIDE),
        "window": lambda b, h, i, j: (j <= i) & (i - j < 1024),
    }[name]


def _flex(row: str, args: argparse.Namespace) -> command.Record | None:
    if "flex" not in args.peers:
        return None
    import torch
    from torch.nn.attention import flex_attention as theirs

    from fastattn.torch import create_block_mask, flex_attention

    torch.set_num_threads(args.threads)
    torch.compiler.reset()  # after a few masks it would fall back to its slow, eager form
    name, _, variant = row.removeprefix("flex-").partition("-")
    mask = create_block_mask(_mask_mod(name), None, None, TOKENS, TOKENS)
    if variant == "backward":
        case = _masked(name)
        leaves = [torch.from_numpy(x).requires_grad_() for x in case.arrays]
        calls: dict[str, Call] = {
            "fastattn": lambda: torch.autograd.grad(
                flex_attention(*leaves, block_mask=mask), leaves, leaves[0].detach()
            ),
            "baseline": _call(case.plain_arrays, True, **case.plain_options),
        }
        times = best_times(calls, args.seconds, rounds=args.rounds)
        times["baseline"] *= case.plain_scale
        return judged(row, times, case.target, against=case.against)

    tensors = [torch.from_numpy(x) for x in _arrays(SPARSE_HEADS)]
    score_mod = (lambda score, b, h, i, j: 30 * torch.tanh(score / 30)) if variant else None
    functions = {
        "fastattn": flex_attention,
        "FlexAttention: compiled": torch.compile(theirs.flex_attention, dynamic=False),
    }
    calls = {who: functools.partial(f, *tensors, score_mod, mask) for who, f in functions.items()}
    np.testing.assert_allclose(*(np.asarray(call()) for call in calls.values()), atol=1e-4)
    times = best_times(calls, args.seconds, rounds=args.rounds)
    return judged(row, times, targets.NONE if variant else targets.FLEX)


def _measure_growth(name: str, tokens: int, threads: int) -> dict[str, float]:
    """Run in a fresh process, whose allocator has nothing lying around to reuse."""
    fastattn.set_num_threads(threads)
    _call(_arrays(1, 13 * SIDE), True, mask=_builder(name, 13 * SIDE)())()  # loads the code
    build, arrays = _builder(name, tokens), _arrays(1, tokens)
    mask, building = peak_bytes(build)
    calls = {"build": build, "forward": _call(arrays, False, mask=mask)}
    calls["both passes"] = _call(arrays, True, mask=mask)
    _check(calls["forward"](), arrays, mask=mask)
    beyond = peak_bytes(calls["both passes"])[1] - 4 * arrays[0].nbytes  # the result and gradients
    measured = {"mask": mask.nbytes, "building": building, "passes": max(beyond, 0)}
    for label, call in calls.items():
        seconds = []
        for _ in range(3):
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        measured[label] = min(seconds)
    return measured


def _growth(row: str, args: argparse.Namespace) -> command.Record | None:
    if sys.platform != "linux":
        return None
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or glibc would reuse large blocks unseen
    short, long = (
        command.in_fresh_process(_measure_growth, row.removesuffix("-growth"), n, args.threads)
        for n in (TOKENS, 10 * TOKENS)
    )
    met = short["build"] < targets.MASK_SECONDS and short["building"] < targets.MASK_BYTES
    met &= all(long[x] < targets.TEN_TIMES * short[x] for x in ("forward", "both passes", "mask"))
    met &= all(long[x] < targets.TEN_TIMES * max(short[x], 2e6) for x in ("building", "passes"))
    return {"name": row, "short": short, "long": long, "met": met}


def _growth_table(records: list[command.Record]) -> str:
    titles = {"mask": "the Mask", "building": "peak to build", "passes": "peak of both passes"}
    rows = [
        {"row": record["name"], "tokens": f"{tokens:,}"}
        | {label: duration(record[key][label]) for label in ("build", "forward", "both passes")}
        | {title: f"{record[key][label] / 1e6:.1f} MB" for label, title in titles.items()}
        | {"targets": "met" if record["met"] else "MISSED"}
        for record in records
        for key, tokens in (("short", TOKENS), ("long", 10 * TOKENS))
    ]
    return command.table(rows)


MASKS = ("documents", "blocks", "neighborhood")
PASSES = ("", "-backward")
CASES = {
    **dict.fromkeys(MASKS, _masked),
    **dict.fromkeys(("relative", "relative-unclipped", "grid"), _biased),
}
ROWS: dict[str, Callable[[str, argparse.Namespace], command.Record | None]] = {
    **{
        name + which: functools.partial(_against_plain, build)
        for name, build in CASES.items()
        for which in PASSES
    },
    "lowest-bias": functools.partial(_against_plain, _lowest_bias),
    "nan-padding": functools.partial(_against_plain, _nan_padding),
    **{f"flex-{name}{which}": _flex for name in MASKS for which in PASSES},
    "flex-window": _flex,
    "flex-window-softcap": _flex,
    **{f"{name}-growth": _growth for name in MASKS},
}


def main() -> None:
    args = command.start(command.parser(__doc__, ROWS, seconds=2, peers=["flex"]).parse_args())
    records = command.each(args.rows, lambda name: ROWS[name](name, args))
    timed, grown = ([x for x in records if (key in x)] for key in ("seconds", "long"))
    tables = results_table(timed) if timed else "", _growth_table(grown) if grown else ""
    command.report(args, records, *tables)


if __name__ == "__main__":
    main()
