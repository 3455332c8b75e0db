"""Decoding on awkward arrays and on pages, each against its plain form, and near the limit."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable

import numpy as np

import fastattn

from . import targets
from .lib import command
from .lib.limits import limits
from .lib.problems import Array, Problem, Shape, placed
from .lib.results import judged, results_table
from .lib.timing import Call, best_times

SHAPES = {
    "mha": Shape(1, 8, 8, 1, 8192, 128),
    "gqa": Shape(1, 32, 8, 1, 8192, 128),
    "gpt2": Shape(1, 12, 12, 1, 4096, 64),
}
# Against the machine's limit.
DENSE = {f"rows-{n}": Shape(1, 8 * n, 8, 1, 8192, 128) for n in (5, 8, 12, 16, 20)} | {
    "batch-gqa": Shape(32, 9, 3, 1, 2048, 64),
    "batch-mha": Shape(16, 12, 12, 1, 2048, 64),
}
NARROW = {f"D={D}": Shape(1, 8, 8, 1, 16384, D) for D in (1, 3, 4)}
PLAIN_D = 16  # the plain form of those: the least head size that fills every target's vectors


def stored_as(x: Array, *order: int) -> Array:
    """Return the same numbers, with their axes in memory in this order, the slowest first."""
    return placed(x.transpose(order)).transpose(np.argsort(order))


def paged(p: Problem, size: int, layout: str) -> Call:
    """Cut the keys and values into pages, and shuffle those."""
    B, Hkv, S, D = p.k.shape
    table = np.random.default_rng(0).permutation(B * S // size)
    axes = (0, 2, 1, 3, 4) if layout == "HLD" else (0, 2, 3, 1, 4)
    pages = [x.reshape(B, Hkv, -1, size, D).transpose(axes) for x in (p.k, p.v)]
    k, v = (placed(x.reshape(-1, *x.shape[2:])[table.argsort()]) for x in pages)
    q = p.q if layout == "HLD" else p.q.swapaxes(1, 2)
    return functools.partial(
        fastattn.attention_paged, q, k, v, table.reshape(B, -1), np.full(B, S), layout=layout
    )


def with_padding(p: Problem, filling: float) -> Call:
    """Hide some keys at both ends and in the middle."""
    S = p.k.shape[2]
    keep = np.ones((len(p.k), S), bool)
    keep[:, :37] = keep[:, S // 2 : S // 2 + 50] = keep[:, -50:] = False
    k, v = (placed(np.where(keep[:, None, :, None], x, np.float32(filling))) for x in (p.k, p.v))
    return functools.partial(fastattn.attention, p.q, k, v, key_mask=keep)


Rearrange = Callable[[Array], Array]
# What is done to the keys and to the values, and the target.
ARRAYS: dict[str, tuple[Rearrange, Rearrange, targets.Target]] = {
    "unaligned": (lambda k: placed(k, 16), lambda v: placed(v, 16), targets.UNALIGNED),
    "LHD": (lambda k: stored_as(k, 0, 2, 1, 3), lambda v: stored_as(v, 0, 2, 1, 3), targets.CLIFF),
    "turned": (lambda k: stored_as(k, 0, 1, 3, 2), lambda v: v, targets.CLIFF),
    "fortran": (np.asfortranarray, np.asfortranarray, targets.CLIFF),
}
PAGES = {f"pages-{x}-{size}": (size, x) for x in ("HLD", "LHD") for size in (16, 128)}
ROWS = [f"{kind}:{shape}" for kind in (*ARRAYS, "nan", *PAGES) for shape in SHAPES]
ROWS += [*NARROW, *DENSE]


def _torch(p: Problem, args: argparse.Namespace) -> dict[str, Call]:
    if "torch" not in args.peers:
        return {}
    import torch

    torch.set_num_threads(args.threads)
    tensors = [torch.from_numpy(x) for x in (p.q, p.k, p.v)]
    function = torch.nn.functional.scaled_dot_product_attention
    return {"PyTorch: plain": functools.partial(function, *tensors, enable_gqa=True)}


def _awkward(name: str, args: argparse.Namespace) -> tuple[dict[str, Call], targets.Target]:
    kind, shape = name.split(":")
    p = SHAPES[shape].problem()
    calls = {"baseline": p.ours().call}
    if kind == "nan":
        calls = {"baseline": with_padding(p, 0), "fastattn": with_padding(p, np.nan)}
        target = targets.CLIFF._replace(over_torch=None)
    elif kind in PAGES:
        calls["fastattn"], target = paged(p, *PAGES[kind]), targets.CALLERS_PAGES
    else:
        for_keys, for_values, target = ARRAYS[kind]
        moved = Problem(p.q, for_keys(p.k), for_values(p.v))
        calls |= {"fastattn": moved.ours().call} | (
            _torch(moved, args) if target.over_torch else {}
        )
    np.testing.assert_array_equal(np.ravel(calls["fastattn"]()), np.ravel(calls["baseline"]()))
    return calls, target


def _row(name: str, args: argparse.Namespace) -> command.Record:
    work, against = None, "the plain form"
    if name in DENSE:
        p = DENSE[name].problem()
        work, target = p.work(), targets.DECODING
        calls = {"fastattn": p.ours().call, **limits(work, args.threads)}
    elif name in NARROW:
        p, plain = NARROW[name].problem(), NARROW[name]._replace(D=PLAIN_D).problem()
        calls = {"fastattn": p.ours().call, "baseline": plain.ours().call, **_torch(p, args)}
        target, against = targets.CLIFF, f"D={PLAIN_D}"
    else:
        calls, target = _awkward(name, args)
    return judged(name, best_times(calls, args.seconds, rounds=args.rounds), target, work, against)


def main() -> None:
    args = command.start(command.parser(__doc__, ROWS, seconds=2, peers=["torch"]).parse_args())
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, results_table(records))


if __name__ == "__main__":
    main()
