"""Joins attention over disjoint sets of keys."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _core
from ._arrays import describe
from ._types import Input, Result


def merge_states(outs: Iterable[Input], lses: Iterable[Input]) -> tuple[Result, Result]:
    """Combine results over disjoint sets of keys into the result over their union.

    When computing the parts, give a shard that starts at key ``a`` the offset ``q_offset - a``,
    and give the sinks to exactly one shard. An lse is one rounded number, so beside a huge bias,
    such as -1e9 on every key of a row, it no longer tells how many keys a part had.

    Parameters
    ----------
    outs : sequence of array_like, each (..., Dv)
    lses : sequence of array_like, each (...)
        As ``return_lse=True`` gives them. A part is ignored in the rows where its is ``-inf``.

    Returns
    -------
    out, lse : ndarray

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> q, k, v = np.random.default_rng(0).normal(size=(3, 6, 4))
    >>> shards = (slice(0, 2), slice(2, 6))
    >>> parts = [fastattn.attention(q, k[s], v[s], return_lse=True) for s in shards]
    >>> out, lse = fastattn.merge_states(*zip(*parts))
    >>> np.allclose(out, fastattn.attention(q, k, v))
    True
    """
    results, logs = _parts("outs", outs), _parts("lses", lses)
    shape = results[0].shape
    if len(logs) != len(results):
        raise ValueError(f"lses has {len(logs)} parts, but must have {len(results)}, like outs")
    if not shape or logs[0].shape != shape[:-1]:
        raise ValueError(
            f"the parts of lses have shape {logs[0].shape} and those of outs {shape}, "
            "but an lse must have its result's shape without the last axis"
        )
    dtype = functools.reduce(_promote, (x.dtype for x in results))
    sums = np.dtype(np.float64 if dtype == np.float64 else np.float32)
    logs, top = _narrowed([x.reshape(-1) for x in logs], sums)
    matrices = [x.astype(dtype, copy=False).reshape(len(logs[0]), shape[-1]) for x in results]
    out, lse = _core.merge(matrices, logs)
    if top is not None:
        with np.errstate(all="ignore"):
            lse = (top + lse).astype(sums)
    return out.reshape(shape), lse.reshape(shape[:-1])


def _promote(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    return a if a == b else np.dtype(np.float64 if 8 in (a.itemsize, b.itemsize) else np.float32)


def _narrowed(logs: list[Result], sums: np.dtype[Any]) -> tuple[list[Result], Result | None]:
    """Convert to `sums`. If that would round, first take off each row's largest, and return it."""
    if all(x.itemsize <= sums.itemsize for x in logs):
        return [x.astype(sums, copy=False) for x in logs], None
    wide = np.array(logs, np.float64)
    top = wide.max(axis=0)
    top[top == -np.inf] = 0
    with np.errstate(all="ignore"):
        rest = np.where(wide == -np.inf, wide, np.maximum(wide - top, np.finfo(sums).min))
        return list(rest.astype(sums)), top


def _parts(name: str, given: Iterable[Input]) -> list[Result]:
    if not isinstance(given, Iterable) or getattr(given, "shape", None) == ():
        raise TypeError(f"{name} must be a sequence of arrays, not {describe(given)}")
    parts = [_core.operand(f"{name}[{i}]", x).numpy() for i, x in enumerate(given)]
    if not parts:
        raise ValueError(f"{name} is empty, but must hold at least one part")
    for i, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ValueError(f"{name}[{i}] has shape {part.shape}, but must be {parts[0].shape}")
    return parts
