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
    and give the sinks to exactly one shard.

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
    out = _core.empty(shape, dtype)
    with np.errstate(all="ignore"):
        stacked = np.array(logs, np.float64)
        top = stacked.max(axis=0)
        top = np.where(top == -np.inf, 0, top)
        weights = np.exp(stacked - top)
        total = weights.sum(axis=0)
        weights = (weights / total).astype(sums)
        merged = np.zeros(shape, sums)
        for part, weight, log in zip(results, weights[..., None], stacked[..., None], strict=True):
            np.add(merged, part.astype(sums, copy=False) * weight, out=merged, where=log != -np.inf)
        out[...] = merged
        return out, np.asarray(top + np.log(total), sums)


def _promote(a: np.dtype[Any], b: np.dtype[Any]) -> np.dtype[Any]:
    return a if a == b else np.dtype(np.float64 if 8 in (a.itemsize, b.itemsize) else np.float32)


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
