"""Joins attention over disjoint sets of keys."""

from __future__ import annotations

from collections.abc import Iterable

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
    rows = logs[0].size
    out, lse = _core.merge(
        [x.reshape(rows, shape[-1]) for x in results], [x.reshape(rows) for x in logs]
    )
    return out.reshape(shape), lse.reshape(shape[:-1])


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
