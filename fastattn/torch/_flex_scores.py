"""Attention with a `score_mod`, on one block of queries at a time.

PyTorch makes and modifies a block's scores, and the kernels take them as a bias. The backward pass
makes them again, so only one block's exist at a time.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .._mask import Mask
from .._mask_lines import read_columns
from ._dispatch import attend
from ._flex_captured import Captured
from ._flex_rules import Mod, modified_scores
from ._kernel import result_type, sums_type
from ._schema import LIBRARY

_BLOCK_SCORES = 1 << 20  # what a block aims for, so that its temporary arrays stay in the cache
_TRACED_BLOCK_SCORES = 1 << 24  # a traced graph has a copy of the code for each block
_FEWEST_ROWS = 64  # of a block, over all the heads that share keys: fewer multiply slowly

LIBRARY.define("dense_mask(Tensor rows, Tensor words, SymInt keys) -> Tensor")


def _dense_mask(rows: Tensor, words: Tensor, keys: int) -> Tensor:
    return torch.from_numpy(Mask._from_parts(rows, words, (*rows.shape[:-1], keys)).to_dense())


def _dense_mask_shape(rows: Tensor, words: Tensor, keys: int) -> Tensor:
    return rows.new_empty((*rows.shape[:-1], keys), dtype=torch.bool)


LIBRARY.impl("dense_mask", _dense_mask, "CPU")
torch.library.register_fake("fastattn::dense_mask", _dense_mask_shape, lib=LIBRARY)


def _kept(mask: Mask, where: list[slice], S: int) -> tuple[Tensor | None, Tensor]:
    """Return the keys that a block needs, or None for all, and which pairs of those it keeps."""
    rows, words, shape = mask._parts()
    rows = torch.as_tensor(rows)
    rows = rows.reshape(*[1] * (4 - rows.ndim), *rows.shape[-4:])
    rows = rows[tuple(part if rows.shape[i] > 1 else slice(1) for i, part in enumerate(where))]
    if torch.compiler.is_compiling() or shape[-1] != S:
        return None, torch.ops.fastattn.dense_mask(rows, torch.as_tensor(words), shape[-1])
    keys, kept = read_columns(rows.reshape(-1, 3).numpy(), mask._numpy_parts()[1], S)
    pairs = torch.from_numpy(kept).reshape(*rows.shape[:3], len(keys))
    return None if len(keys) == S else torch.from_numpy(keys), pairs


def _block(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    corner: tuple[int, int, int],
    score_mod: Mod | None,
    mask: Mask | None,
    scale: float,
    with_max: bool,
) -> tuple[Tensor, ...]:
    """`corner` is the batch entry, head and query at which `q` starts."""
    where = [slice(first, first + q.shape[axis]) for axis, first in enumerate(corner)]
    keys, kept = (None, None) if mask is None else _kept(mask, where, k.shape[2])
    if keys is not None:
        k, v = k.index_select(2, keys), v.index_select(2, keys)
    (B, H, L, D), (_, Hkv, S, _) = q.shape, k.shape
    scores = ((q * scale).reshape(B, Hkv, H // Hkv * L, D) @ k.mT).view(B, H, L, S)
    if score_mod is not None and scores.numel():
        if kept is not None and scores.requires_grad:
            scores = torch.where(
                kept, scores, 0
            )  # score_mod may have no finite slope at the others
        matrices = torch.arange(B * H, device="cpu")
        i = torch.arange(corner[2], corner[2] + L, device="cpu").expand(B * H, L)
        j = (torch.arange(S, device="cpu") if keys is None else keys).expand(B * H, S)
        indices = matrices // H + corner[0], matrices % H + corner[1], i, j
        scores = modified_scores(score_mod, scores.flatten(0, 1), *indices).reshape(B, H, L, S)

    options = {"bias": scores} if kept is None else {"bias": scores, "mask": kept}
    zero = q.new_zeros(())
    blanks = zero.expand(B, H, L, 1), zero.expand(*k.shape[:3], 1)
    results: tuple[Tensor, ...] = attend(*blanks, v, options, "contiguous", True)
    if not with_max:
        return results
    seen = scores.detach() if kept is None else scores.detach().masked_fill(~kept, -torch.inf)
    return *results, seen.amax(-1) if S else seen.new_full((B, H, L), -torch.inf)


def _probe(score_mod: Mod, dtype: torch.dtype) -> None:
    zero = torch.zeros((1, 1, 1), dtype=torch.int64, device="cpu")
    modified_scores(score_mod, zero.to(dtype), zero[0, 0], zero[0, 0], zero[0], zero[0])


def _steps(B: int, Hkv: int, group: int, L: int, S: int) -> tuple[int, int, int]:
    """Return how many batch entries, KV heads and queries a block has."""
    budget = _TRACED_BLOCK_SCORES if torch.compiler.is_compiling() else _BLOCK_SCORES
    rows = max(budget // max(S, 1), _FEWEST_ROWS)
    queries = max(rows // max(group, 1), 1)
    heads = max(queries // max(L, 1), 1)
    return max(heads // Hkv, 1), heads, queries


def attend_by_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Mod | None,
    mask: Mask | None,
    scale: float,
    with_max: bool,
) -> list[Tensor]:
    """Return the result, the log-sum-exp and, `with_max`, each row's largest score."""
    dtype = result_type(q, k, v)
    q, k, v = (x.to(sums_type(dtype)) for x in (q, k, v))
    (B, H, L, _), (_, Hkv, S, _) = q.shape, k.shape
    group = H // Hkv
    entries, heads, queries = _steps(B, Hkv, group, L, S)

    run: Any = _block
    captured = None
    if torch.is_grad_enabled():
        run = functools.partial(checkpoint, _block, use_reentrant=False)
        if score_mod is not None and B * H * L * S and not torch.compiler.is_compiling():
            captured = Captured(score_mod, lambda: _probe(score_mod, q.dtype))
            contexts = lambda: (contextlib.nullcontext(), captured.restored("score_mod"))  # noqa: E731
            run = functools.partial(run, context_fn=contexts)

    def join(parts: list[Any], axis: int) -> list[Tensor]:
        return [torch.cat(x, axis) if len(x) > 1 else x[0] for x in zip(*parts, strict=True)]

    # `split` has one backward step for all its parts, where each slice would fill a whole gradient.
    def by_queries(b: int, h: int, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        rest = score_mod, mask, scale, with_max
        parts = enumerate(torch.split(q, queries, 2))
        return join([run(x, k, v, (b, h, n * queries), *rest) for n, x in parts], 2)

    def by_heads(b: int, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        parts = zip(
            torch.split(q, heads * group, 1),
            torch.split(k, heads, 1),
            torch.split(v, heads, 1),
            strict=True,
        )
        return join([by_queries(b, n * heads * group, *x) for n, x in enumerate(parts)], 1)

    with torch.autocast("cpu", enabled=False):
        splits = [torch.split(x.expand(B, -1, -1, -1), entries) for x in (q, k, v)]
        parts = zip(*splits, strict=True)
        out, *others = join([by_heads(n * entries, *x) for n, x in enumerate(parts)], 0)
    if captured is not None:
        captured.forget_changes()
    return [out.to(dtype), *others]
