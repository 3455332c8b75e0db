"""FlashAttention's functions for sequences that are packed end to end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..torch._bypass import outside_graphs
from ..torch._kernel import Options, like_query
from ..torch._private import is_jit_tracing
from ._arguments import AXES as BATCH_AXES
from ._arguments import (
    Integers,
    attend,
    boundaries,
    check_floats,
    translate,
    translate_dropout,
    unpack,
    whole,
    with_probabilities,
    without_autocast,
)
from ._pages import attend_to_pages, check_blocks, places, read_block_table

AXES = ("tokens", "heads", "features")


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attend within packed sequences, with gradients.

    Parameters
    ----------
    q, k, v : Tensor
        ``(tokens, H, D)``, and twice ``(tokens, Hkv, D)``. With `block_table`, the last two are
        ``(blocks, P, Hkv, D)``, for any P.
    cu_seqlens_q, cu_seqlens_k : Tensor, (B + 1,)
        Where each sequence starts, and where the last one ends. Queries outside them give 0.
    max_seqlen_q, max_seqlen_k : int
        At least the longest sequence's length.
    dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
        As in `flash_attn_func`.
    return_attn_probs : bool
        Likewise, but `softmax_lse` is ``(H, tokens)``.
    block_table : Tensor, (B, most blocks), optional
        The blocks of each sequence. They are read in place, unless there are gradients or dropout.

    Returns
    -------
    Tensor, (tokens, H, D)

    Examples
    --------
    >>> import torch
    >>> from fastattn.flash_attn import flash_attn_varlen_func
    >>> q, v = torch.zeros(3, 1, 1), torch.tensor([1.0, 3.0, 7.0]).reshape(3, 1, 1)
    >>> starts = torch.tensor([0, 2, 3], dtype=torch.int32)
    >>> flash_attn_varlen_func(q, q, v, starts, starts, 2, 2).flatten().tolist()
    [2.0, 2.0, 7.0]
    """
    check_floats(AXES, q=q)
    check_floats(AXES if block_table is None else BATCH_AXES, k=k, v=v)
    if k.dtype != q.dtype:
        raise TypeError(f"k is {k.dtype}, but must be {q.dtype}, as q is")
    if k.shape[:-1] != v.shape[:-1]:
        raise ValueError(f"v has shape {tuple(v.shape)}, but must begin as k's, {tuple(k.shape)}")
    for name, starts in ("cu_seqlens_q", cu_seqlens_q), ("cu_seqlens_k", cu_seqlens_k):
        if not isinstance(starts, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(starts).__name__}")
        if starts.ndim != 1 or not starts.numel() or starts.shape != cu_seqlens_q.shape:
            raise ValueError(f"{name} has shape {tuple(starts.shape)}, but must be (batch + 1,)")
    longest_q, longest_k = whole("max_seqlen_q", max_seqlen_q), whole("max_seqlen_k", max_seqlen_k)
    sizes = {"keys": longest_k, "batch": cu_seqlens_q.shape[0] - 1, "heads": q.shape[1]}
    options = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, **sizes)
    options |= translate_dropout(dropout_p, return_attn_probs)

    with without_autocast():
        if block_table is None and (torch.compiler.is_compiling() or is_jit_tracing()):
            # A graph cannot read the boundaries. The kernels check that they cover the tokens.
            options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
            result = attend(q, k, v, options)
        else:
            bounds = cu_seqlens_q, cu_seqlens_k, longest_q, longest_k
            result = _attend_between(q, k, v, *bounds, block_table, options)
    return with_probabilities(*result) if return_attn_probs else result


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Do what `flash_attn_varlen_func` does, on a `qkv` of ``(tokens, 3, H, D)``."""
    q, k, v = unpack("qkv", qkv, AXES)
    bounds = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *bounds, dropout_p, *scores, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Do what `flash_attn_varlen_func` does, on a `kv` of ``(tokens, 2, Hkv, D)``."""
    k, v = unpack("kv", kv, AXES)
    bounds = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    arguments = *bounds, dropout_p, *scores, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *arguments)


@outside_graphs
def _attend_between(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    longest_q: int,
    longest_k: int,
    block_table: Tensor | None,
    options: Options,
) -> Any:
    """Attend within the tokens that the boundaries cover, which may leave padding at the ends."""
    queries = boundaries("_q", cu_seqlens_q, longest_q, len(q))
    keys = boundaries("_k", cu_seqlens_k, longest_k, len(k) if block_table is None else None)
    padding = int(queries[0]), len(q) - int(queries[-1])
    whole_q, q, queries = q, _between(q, queries), queries - queries[0]
    if block_table is None:
        k, v = _between(k, keys), _between(v, keys)
        result = _attend(q, k, v, queries, keys - keys[0], options)
    else:
        table = read_block_table(block_table, len(keys) - 1)
        result = _attend_to_blocks(q, k, v, queries, np.diff(keys), table, options)
    if not any(padding):
        return result
    out, lse = result if options["return_lse"] else (result, None)
    padded = like_query(whole_q, v.shape[-1]).zero_()
    padded[padding[0] : padding[0] + len(q)] = out
    return padded if lse is None else (padded, pad(lse, (0, 0, *padding), value=-np.inf))


def _attend_to_blocks(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    queries: Integers,
    lengths: Integers,
    table: Integers,
    options: Options,
) -> Any:
    check_blocks(table, lengths, k)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
    if not trains and not options["dropout"] and k.shape[1]:
        return attend_to_pages(q, k, v, table, lengths, options | {"cu_seqlens_q": queries})
    starts = np.concatenate([[0], lengths.cumsum()])
    sequences = np.arange(len(lengths)).repeat(lengths)
    where = places(table, sequences, np.arange(starts[-1]) - starts[sequences], k.shape[1])
    return _attend(q, k[where], v[where], queries, starts, options)


def _attend(
    q: Tensor, k: Tensor, v: Tensor, queries: Integers, keys: Integers, options: Options
) -> Any:
    bounds = {"cu_seqlens_q": torch.from_numpy(queries), "cu_seqlens_k": torch.from_numpy(keys)}
    return attend(q, k, v, options | bounds)


def _between(x: Tensor, starts: Integers) -> Tensor:
    # The gradient of a slice is a copy, so a whole tensor is not sliced.
    return x if starts[-1] - starts[0] == len(x) else x[starts[0] : starts[-1]]
