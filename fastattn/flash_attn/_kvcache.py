"""FlashAttention's decoding step, which writes to the caller's cache and then attends to it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .. import _core
from ..torch._bypass import outside_graphs
from ..torch._kernel import Options
from ._arguments import (
    AXES,
    Integers,
    as_flash_lse,
    attend,
    check_floats,
    one_for_each,
    translate,
    whole,
    without_autocast,
)
from ._pages import attend_to_pages, check_blocks, places, read_block_table
from ._rotary import check_tables, rotate


@outside_graphs
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Write new keys and values into a cache, and attend to it in place. There is no gradient.

    A call that is refused writes nothing.

    Parameters
    ----------
    q : Tensor, (B, L, H, D)
    k_cache, v_cache : Tensor
        ``(rows, room, Hkv, D)``, or with `block_table`, ``(blocks, P, Hkv, D)`` for any P.
    k, v : Tensor, (B, n, Hkv, D), optional
        They are written from `cache_seqlens` on, which is then required, and is not changed.
    rotary_cos, rotary_sin : Tensor, (positions, rotary_dim / 2), optional
        They rotate `k` from position `cache_seqlens` on, and likewise `q`. Without `causal` or a
        window, every query is rotated as the first is.
    cache_seqlens : int or Tensor of (B,), optional
        Where each sequence's keys end. By default the cache is full.
    cache_batch_idx : Tensor, (B,), optional
        Each sequence's row of the cache.
    cache_leftpad : Tensor, (B,), optional
        Where each sequence's keys begin.
    block_table : Tensor, (B, most blocks), optional
        The blocks of each sequence. It excludes the previous two.
    softmax_scale, causal, window_size, softcap, alibi_slopes
        As in `flash_attn_func`.
    rotary_interleaved : bool
        Whether a feature is paired with its neighbour, or with the one ``rotary_dim / 2`` away.
    num_splits : int
        A hint for a GPU, which changes no result. Our plan chooses its own splits.
    return_softmax_lse : bool

    Returns
    -------
    out : Tensor, (B, L, H, D)
    softmax_lse : Tensor, (B, H, L)
        Only with ``return_softmax_lse=True``. It is ``+inf`` for a row that sees no key.

    Examples
    --------
    >>> import torch
    >>> from fastattn.flash_attn import flash_attn_with_kvcache
    >>> keys, values = torch.zeros(2, 1, 4, 1, 1)
    >>> q = k = torch.zeros(1, 1, 1, 1)
    >>> flash_attn_with_kvcache(q, keys, values, k, k + 6, cache_seqlens=2).item()
    2.0
    >>> values.flatten().tolist()
    [0.0, 0.0, 6.0, 0.0]
    """
    new = _check_tensors(q, k_cache, v_cache, k, v)
    batch, queries, heads, features = q.shape
    table = _table(k_cache, batch, cache_batch_idx, cache_leftpad, block_table)
    room = table.shape[1] * k_cache.shape[1]
    if cache_seqlens is None and k is not None:
        raise ValueError("cache_seqlens is required with k and v, to say where they go")
    starts = _starts(cache_seqlens, batch, room, new)
    ends = starts + new
    if block_table is not None:
        check_blocks(table, ends, k_cache)
    whole("num_splits", num_splits)
    sizes = {"keys": room, "batch": batch, "heads": heads}
    options = translate(softmax_scale, causal, window_size, softcap, alibi_slopes, **sizes)
    options |= {
        "q_offset": torch.from_numpy(ends - queries),
        "return_lse": bool(return_softmax_lse),
    }
    _core.check_options(options)
    if cache_leftpad is not None:
        first = one_for_each("cache_leftpad", cache_leftpad, batch, starts)
        options["key_mask"] = torch.from_numpy(np.arange(ends.max(initial=0)) >= first[:, None])

    inputs = [x for x in (q, k_cache, v_cache, k, v) if x is not None]
    with torch.no_grad(), without_autocast():
        positions = starts[:, None] + np.arange(new)
        if rotary_cos is not None or rotary_sin is not None:
            if rotary_cos is None or rotary_sin is None or k is None:
                raise ValueError("rotary_cos and rotary_sin need each other, and k and v")
            # FlashAttention gives the queries their own positions only where a rule uses them.
            steps = np.arange(queries) * (options["causal"] or "window" in options)
            q_positions = starts[:, None] + steps
            last = max(positions.max(initial=-1), q_positions.max(initial=-1))
            check_tables(features, last + 1, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
            q, k = (
                rotate(x, rotary_cos[rows], rotary_sin[rows], rotary_interleaved)
                for x, rows in (
                    (q, torch.from_numpy(q_positions)),
                    (k, torch.from_numpy(positions)),
                )
            )
        if k is not None and v is not None:
            where = places(table, np.arange(batch)[:, None], positions, k_cache.shape[1])
            with torch.inference_mode():  # in which the cache may have been made
                k_cache[where], v_cache[where] = k, v
        if room and (block_table is not None or cache_batch_idx is not None):
            result = attend_to_pages(q, k_cache, v_cache, table, ends, options)
        else:
            result = _attend_to_rows(q, k_cache, v_cache, ends, options)
        out, lse = (result[0], as_flash_lse(result[1])) if return_softmax_lse else (result, None)
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        out = _NoGradient.apply([out], *inputs)  # type: ignore[no-untyped-call]
    return out if lse is None else (out, lse)


def _check_tensors(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None
) -> int:
    """Check all that the kernels would, since they run after the write. Count the new tokens."""
    check_floats(AXES, q=q, k_cache=k_cache, v_cache=v_cache)
    shape, kv_heads = tuple(k_cache.shape), k_cache.shape[2]
    if v_cache.shape[:3] != shape[:3] or not v_cache.shape[3]:
        raise ValueError(f"v_cache has shape {tuple(v_cache.shape)}, but k_cache has {shape}")
    if not (kv_heads and q.shape[2] % kv_heads == 0 and q.shape[3] == shape[3] > 0):
        raise ValueError(
            f"q has shape {tuple(q.shape)}, but must have the features of k_cache, {shape}, and a "
            "multiple of its heads"
        )
    if k is None and v is None:
        return 0
    if k is None or v is None:
        raise ValueError("k and v must be given together")
    check_floats(AXES, q=q, k=k, v=v)
    for name, x, cache in ("k", k, k_cache), ("v", v, v_cache):
        if x.shape != (wanted := (len(q), k.shape[1], *cache.shape[2:])):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have shape {wanted}")
    return k.shape[1]


def _table(
    k_cache: Tensor, batch: int, rows: Tensor | None, leftpad: object, block_table: Tensor | None
) -> Integers:
    """Return each sequence's blocks. Without `block_table`, a row of the cache is one block."""
    if block_table is not None:
        if rows is not None or leftpad is not None:
            raise ValueError("block_table excludes cache_batch_idx and cache_leftpad")
        return read_block_table(block_table, batch)
    if rows is not None:
        return one_for_each("cache_batch_idx", rows, batch, len(k_cache) - 1)[:, None]
    if len(k_cache) < batch:
        raise ValueError(f"k_cache has {len(k_cache)} rows, but q has a batch of {batch}")
    return np.arange(batch, dtype=np.int64)[:, None]


def _starts(cache_seqlens: int | Tensor | None, batch: int, room: int, new: int) -> Integers:
    given = _core.integers("cache_seqlens", room if cache_seqlens is None else cache_seqlens)
    starts = one_for_each(
        "cache_seqlens", given if given.ndim else given.repeat(batch), batch, room
    )
    if starts.max(initial=0) + new > room:
        raise ValueError(
            f"cache_seqlens is {starts}, so {new} more tokens do not fit in the cache's {room}"
        )
    return starts


def _attend_to_rows(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, ends: Integers, options: Options
) -> Any:
    longest = int(ends.max(initial=0))
    k, v = (
        x[: len(q), :longest] if longest else x.new_empty((len(q), 0, *x.shape[2:]))
        for x in (k_cache, v_cache)
    )
    return attend(q, k, v, options | {"kv_lengths": torch.from_numpy(ends), "layout": "LHD"})


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, but no backward pass go on with part missing."""

    @staticmethod
    def forward(ctx: Any, result: list[Tensor], *inputs: Tensor) -> Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            "flash_attn_with_kvcache has no backward pass: train with flash_attn_func"
        )
