"""Decoding on awkward arrays and on callers' pages, and with several rows for each KV head."""

import functools
from collections.abc import Callable
from types import ModuleType

import numpy as np

import fastattn

from .. import targets
from ..lib.baselines import builders
from ..lib.checking import require_close
from ..lib.compare import ProblemRow, compare
from ..lib.problems import Array, Problem, Shape, placed
from ..lib.rows import Group, Result, Settings, Target
from ..lib.timing import Call

SHAPES = {
    "mha": Shape(1, 8, 8, 1, 8192, 128),
    "gqa": Shape(1, 32, 8, 1, 8192, 128),
    "gpt2": Shape(1, 12, 12, 1, 4096, 64),
}
# Against the roofline.
DENSE = {f"rows-{n}": Shape(1, 8 * n, 8, 1, 8192, 128) for n in (5, 8, 12, 16, 20)} | {
    "batch-gqa": Shape(32, 9, 3, 1, 2048, 64),
    "batch-mha": Shape(16, 12, 12, 1, 2048, 64),
}
NARROW = {f"D={D}": Shape(1, 8, 8, 1, 16384, D) for D in (1, 3, 4)}
PLAIN_D = 16  # the plain form of those: the least head size that fills every target's vectors


def stored_as(x: Array, *order: int) -> Array:
    """Return the same numbers, with their axes in memory in this order, the slowest first."""
    return placed(x.transpose(order)).transpose(np.argsort(order))


def paged(p: Problem, size: int, layout: str, build: ModuleType = fastattn) -> Call:
    """Cut the keys and values into pages, and shuffle those."""
    B, Hkv, S, D = p.k.shape
    table = np.random.default_rng(0).permutation(B * S // size)
    axes = (0, 2, 1, 3, 4) if layout == "HLD" else (0, 2, 3, 1, 4)
    pages = [x.reshape(B, Hkv, -1, size, D).transpose(axes) for x in (p.k, p.v)]
    k, v = (placed(x.reshape(-1, *x.shape[2:])[table.argsort()]) for x in pages)
    q = p.q if layout == "HLD" else p.q.swapaxes(1, 2)
    return functools.partial(
        build.attention_paged, q, k, v, table.reshape(B, -1), np.full(B, S), layout=layout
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
ARRAYS: dict[str, tuple[Rearrange, Rearrange, Target]] = {
    "unaligned": (lambda k: placed(k, 16), lambda v: placed(v, 16), targets.UNALIGNED),
    "LHD": (lambda k: stored_as(k, 0, 2, 1, 3), lambda v: stored_as(v, 0, 2, 1, 3), targets.CLIFF),
    "turned": (lambda k: stored_as(k, 0, 1, 3, 2), lambda v: v, targets.CLIFF),
    "fortran": (np.asfortranarray, np.asfortranarray, targets.CLIFF),
}
PAGES = {f"pages-{x}-{size}": (size, x) for x in ("HLD", "LHD") for size in (16, 128)}


def _stored(kind: str, shape: Shape, settings: Settings) -> Result:
    p = shape.problem()
    if kind == "nan":
        calls = {"fastattn": with_padding(p, np.nan), "plain": with_padding(p, 0)}
        target = targets.AWKWARD
    elif kind in PAGES:
        calls = {"fastattn": paged(p, *PAGES[kind]), "plain": p.ours().call}
        target = targets.CALLERS_PAGES
    else:
        for_keys, for_values, target = ARRAYS[kind]
        moved = Problem(p.q, for_keys(p.k), for_values(p.v))
        calls = {"fastattn": moved.ours().call, "plain": p.ours().call}
        if target is targets.CLIFF and "torch" in settings.baselines:
            calls["PyTorch: sdpa"] = builders("torch", moved, settings.threads)["sdpa"]().call
    require_close(kind, calls["fastattn"]().ravel(), calls["plain"]().ravel(), 0)
    return compare(settings, calls, target, against="plain arrays")


GROUPS = {
    "storage": Group(
        "One query on keys and values that are strided, unaligned, paged or padded with NaN.",
        {
            f"{kind}-{name}": functools.partial(_stored, kind, shape)
            for kind in (*ARRAYS, "nan", *PAGES)
            for name, shape in SHAPES.items()
        },
        baselines=["torch"],
    ),
    "decoding": Group(
        "Several rows for each KV head, and batches of sequences.",
        {name: ProblemRow(shape.problem, targets.DECODING) for name, shape in DENSE.items()},
        quick="rows-8 rows-16",
    ),
    "narrow": Group(
        "Decoding with heads that fill no vector.",
        {
            name: ProblemRow(
                x.problem, targets.CLIFF, x._replace(D=PLAIN_D).problem, f"D={PLAIN_D}"
            )
            for name, x in NARROW.items()
        },
        baselines=["torch"],
    ),
}
