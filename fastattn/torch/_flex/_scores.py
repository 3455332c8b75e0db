"""Attention with a `score_mod` that the kernels cannot run, on one block of queries at a time.

PyTorch makes and modifies a block's scores, and the kernels take them as a bias. The backward pass
makes them again, so only one block's exist at a time.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..._mask import Mask
from ..._mask_lines import read_columns
from .._bypass import is_transformed
from .._dispatch import attend, check_tensors
from .._kernel import result_type, sums_type
from ._blocks import Sizes
from ._evaluate import Mod, modified_scores, without_autocast
from ._graph import Graph

_BLOCK_SCORES = 1 << 20  # what a block aims for, so that its temporary arrays stay in the cache
_TRACED_BLOCK_SCORES = 1 << 24  # a traced graph has a copy of the code for each block
_FEWEST_ROWS = 64  # of a block, over all the heads that share keys: fewer multiply slowly


def _kept(mask: Mask, where: list[slice], S: int) -> tuple[Tensor | None, Tensor]:
    """Return the keys that a block needs, or None for all, and which pairs of those it keeps."""
    is_by_operator = torch.compiler.is_compiling() or mask.shape[-1] != S
    rows, words, shape = mask._parts() if is_by_operator else mask._numpy_parts()
    if is_by_operator:
        rows, words = torch.as_tensor(rows), torch.as_tensor(words)
    rows = rows.reshape(*[1] * (4 - rows.ndim), *rows.shape[-4:])
    rows = rows[tuple(part if rows.shape[i] > 1 else slice(1) for i, part in enumerate(where))]
    if is_by_operator:
        return None, torch.ops.fastattn.dense_mask(rows, words, shape[-1])
    keys, kept = read_columns(rows.reshape(-1, 3), words, S)
    pairs = torch.from_numpy(kept).reshape(*rows.shape[:3], len(keys))
    return None if len(keys) == S else torch.from_numpy(keys), pairs


def _only_kept(kept: Tensor, scores: Tensor, *indices: Tensor) -> tuple[Tensor, ...]:
    """Put a kept pair in the place of each hidden one, among the arguments of `modified_scores`.

    A function may be undefined at a hidden pair, and a gradient of 0 times its NaN would be NaN.
    """
    b, h, i, j = indices
    has_key, first_key = kept.max(2)
    has_query, first_query = has_key.max(1)
    matrix = torch.where(has_query, torch.arange(len(b), device="cpu"), has_query.max(0)[1])
    rows = torch.arange(i.shape[1], device="cpu")
    row = torch.where(has_key, rows, first_query[matrix][:, None])
    place = matrix[:, None], row, first_key[matrix[:, None], row]
    scores = torch.where(kept, scores, scores.detach()[place][..., None])
    j = torch.where(kept, j[:, None], j[0][place[2]][..., None])
    return scores, b[matrix], h[matrix], i[0][row], j


def _learns(score_mod: Mod) -> bool:
    """Tell whether gradients may pass through a function to anything but the scores."""
    if not isinstance(score_mod, Graph) or score_mod.is_opaque:
        return torch.is_grad_enabled()
    return torch.is_grad_enabled() and any(x.requires_grad for x in score_mod.tensors.values())


def _may_leak(score_mod: Mod) -> bool:
    """Tell whether a hidden pair could put a NaN in the gradient of a tensor that is read."""
    if not isinstance(score_mod, Graph):
        return True  # the compiler is tracing it
    return _learns(score_mod) and (is_transformed() or not score_mod.stays_finite)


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

    def products() -> Tensor:
        return ((q * scale).reshape(B, Hkv, H // Hkv * L, D) @ k.mT).view(B, H, L, S)

    def modified(score_mod: Mod, skips_hidden: bool) -> Tensor:
        scores = products()
        if kept is not None and not skips_hidden and (scores.requires_grad or _learns(score_mod)):
            scores = torch.where(kept, scores, 0)  # no NaN passes a hidden pair, either way
        matrices = torch.arange(B * H, device="cpu")
        i = torch.arange(corner[2], corner[2] + L, device="cpu").expand(B * H, L)
        j = (torch.arange(S, device="cpu") if keys is None else keys.clone()).expand(B * H, S)
        b, h = matrices // H + corner[0], matrices % H + corner[1]
        arguments: tuple[Tensor, ...] = scores.flatten(0, 1), b, h, i, j
        learns = None
        if kept is not None and skips_hidden:
            # Only a compiled graph evaluates a block that has no kept pair to stand in.
            is_traced = torch.compiler.is_compiling() and torch.is_grad_enabled()
            learns = kept.any() if is_traced else None
            arguments = _only_kept(kept.expand(B, H, L, S).flatten(0, 1), *arguments)
        return modified_scores(score_mod, *arguments, learns=learns).reshape(B, H, L, S)

    if score_mod is None or 0 in (B, H, L, S):
        scores = products()
    elif kept is None or _may_leak(score_mod):
        scores = modified(score_mod, skips_hidden=True)
    else:
        try:
            scores = modified(score_mod, skips_hidden=False)  # which is quicker
        except (IndexError, RuntimeError):  # perhaps only at a hidden pair
            scores = modified(score_mod, skips_hidden=True)

    options = {"bias": scores} if kept is None else {"bias": scores, "mask": kept}
    zero = q.new_zeros(())
    blanks = zero.expand(B, H, L, 1), zero.expand(*k.shape[:3], 1)
    results: tuple[Tensor, ...] = attend(*blanks, v, options, "contiguous", True)
    if not with_max:
        return results
    seen = scores.detach() if kept is None else scores.detach().masked_fill(~kept, -torch.inf)
    return *results, seen.amax(-1) if S else seen.new_full((B, H, L), -torch.inf)


def sample(graph: Graph, mask: Mask | None, sizes: Sizes, dtype: torch.dtype) -> list[Tensor]:
    """Try each head's last query on fixed scores: what an opaque node reads shows only so."""
    B, H, L, S = sizes
    q = torch.ones(B, H, 1, 1, dtype=dtype, device="cpu")
    k = torch.linspace(-3, 3, S, dtype=dtype, device="cpu").view(S, 1).expand(B, 1, S, 1)
    with torch.no_grad(), without_autocast():
        return list(_block(q, k, k, (0, 0, L - 1), graph, mask, 1.0, False))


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
    """Return the result, the log-sum-exp and, `with_max`, each row's largest score, unrounded."""
    if is_transformed():
        check_tensors(q, k, v, {})  # so that a refusal names these, and not a block's bias
    dtype = sums_type(result_type(q, k, v))
    q, k, v = (x.to(dtype) for x in (q, k, v))
    (B, H, L, _), (_, Hkv, S, _) = q.shape, k.shape
    group = H // Hkv
    entries, heads, queries = _steps(B, Hkv, group, L, S)

    if q.is_meta:
        mask = None  # which changes no shape
    run: Any = _block
    if torch.is_grad_enabled() and not is_transformed():  # torch.func has no checkpoints
        run = functools.partial(checkpoint, _block, use_reentrant=False)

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

    with without_autocast():
        splits = [torch.split(x.expand(B, -1, -1, -1), entries) for x in (q, k, v)]
        parts = zip(*splits, strict=True)
        return join([by_heads(n * entries, *x) for n, x in enumerate(parts)], 0)
