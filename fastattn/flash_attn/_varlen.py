"""FlashAttention's functions for sequences that are packed end to end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import _core
from ..torch import attention_varlen
from ..torch._bypass import outside_graphs
from ..torch._kernel import Options
from . import _batched
from ._arguments import (
    Integers,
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
    check_floats(AXES if block_table is None else _batched.AXES, k=k, v=v)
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
        if block_table is None and (torch.compiler.is_compiling() or torch._C._is_tracing()):
            # A graph cannot read the boundaries. The kernels check that they cover the tokens.
            result = attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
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
    queries = _boundaries("q", cu_seqlens_q, longest_q, len(q))
    keys = _boundaries("k", cu_seqlens_k, longest_k, len(k) if block_table is None else None)
    padding = int(queries[0]), len(q) - int(queries[-1])
    q, queries = _between(q, queries), queries - queries[0]
    if block_table is None:
        k, v = _between(k, keys), _between(v, keys)
        result = _attend(q, k, v, queries, keys - keys[0], options)
    else:
        table = read_block_table(block_table, len(keys) - 1)
        result = _attend_to_blocks(q, k, v, queries, np.diff(keys), table, options)
    if not any(padding):
        return result
    if not options["return_lse"]:
        return pad(result, (0, 0, 0, 0, *padding))
    return pad(result[0], (0, 0, 0, 0, *padding)), pad(result[1], (0, 0, *padding), value=-np.inf)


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
    return attention_varlen(q, k, v, torch.from_numpy(queries), torch.from_numpy(keys), **options)


def _between(x: Tensor, starts: Integers) -> Tensor:
    # The gradient of a slice is a copy, so a whole tensor is not sliced.
    return x if starts[-1] - starts[0] == len(x) else x[starts[0] : starts[-1]]


def _boundaries(side: str, given: Tensor, longest: int, tokens: int | None) -> Integers:
    name = f"cu_seqlens_{side}"
    starts = np.array(_core.integers(name, given))
    if starts.min() < 0 or (starts[1:] < starts[:-1]).any():
        raise ValueError(f"{name} is {starts}, but must not be negative or decrease")
    if tokens is not None and starts[-1] > tokens:
        raise ValueError(f"{name} ends at {starts[-1]}, but {side} has {tokens} tokens")
    if (actual := np.diff(starts).max(initial=0)) > longest:
        raise ValueError(f"max_seqlen_{side} is {longest}, but a sequence has {actual} tokens")
    return starts
