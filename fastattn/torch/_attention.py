"""`fastattn.attention` and `fastattn.attention_varlen` for tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._biases import GridBias, RelativeBias
from .._mask import Mask
from .._types import Layout, Precision
from ._arguments import check_inputs, convert, flag
from ._dispatch import attend

_Array = Tensor | Sequence[Any] | float
_Window = tuple[int | None, int | None]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | Mask | None = None,
    key_mask: _Array | None = None,
    bias: Tensor | RelativeBias | GridBias | None = None,
    window: _Window | None = None,
    q_offset: _Array | None = None,
    kv_lengths: _Array | None = None,
    softcap: float | None = None,
    alibi_slopes: _Array | None = None,
    sinks: _Array | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    layout: Layout = "HLD",
    precision: Precision = "highest",
    return_lse: bool = False,
    threads: int | None = None,
) -> Any:
    """Compute `fastattn.attention` on CPU tensors, with autograd.

    Gradients reach `q`, `k`, `v`, `bias` and `sinks`, from the result and from `lse`. In a
    `RelativeBias` or a `GridBias`, they reach its tensors.

    Parameters
    ----------
    q, k, v : Tensor
        ``(..., H, L, D)``, ``(..., Hkv, S, D)`` and ``(..., Hkv, S, Dv)``, read in place. CPU
        autocast casts them as it does for PyTorch's own attention.
    causal, scale, mask, key_mask, bias, window, q_offset, kv_lengths
        As in `fastattn.attention`, with tensors or lists for arrays. The queries are the last
        positions by default; PyTorch's ``is_causal`` is ``causal=True, q_offset=0``.
    softcap, alibi_slopes, sinks, dropout, layout, return_lse
        Likewise.
    precision : {"highest", "high", "low"}
        Likewise, but a call that needs gradients is exact.
    seed : int, optional
        Fixes the dropout pattern. By default it is drawn from PyTorch's generator.
    threads : int, optional
        By default ``torch.get_num_threads()``.

    Returns
    -------
    result : Tensor
        ``(..., H, L, Dv)``, contiguous.
    lse : Tensor
        Only with ``return_lse=True``: the log of each row's softmax denominator.

    Examples
    --------
    >>> import torch
    >>> from fastattn.torch import attention
    >>> q = k = torch.zeros(2, 4)
    >>> v = torch.tensor([[1.0], [3.0]], requires_grad=True)
    >>> result = attention(q, k, v, causal=True)
    >>> result.tolist()
    [[1.0], [2.0]]
    >>> result.sum().backward()
    >>> v.grad.tolist()
    [[1.5], [0.5]]
    """
    check_inputs(q, k, v)
    given = {
        "causal": causal,
        "scale": scale,
        "mask": mask,
        "key_mask": key_mask,
        "bias": bias,
        "window": window,
        "q_offset": q_offset,
        "kv_lengths": kv_lengths,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout": dropout,
        "seed": seed,
        "layout": layout,
        "precision": precision,
        "threads": threads,
    }
    return attend(q, k, v, convert(given), "contiguous", flag("return_lse", return_lse))


def attention_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | Sequence[int],
    cu_seqlens_k: Tensor | Sequence[int] | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: _Window | None = None,
    q_offset: _Array | None = None,
    softcap: float | None = None,
    alibi_slopes: _Array | None = None,
    sinks: _Array | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    precision: Precision = "highest",
    return_lse: bool = False,
    threads: int | None = None,
) -> Any:
    """Compute `fastattn.attention_varlen` on CPU tensors, with autograd.

    Parameters
    ----------
    q, k, v : Tensor
        Sequences packed end to end, as ``(tokens, heads, features)``.
    cu_seqlens_q, cu_seqlens_k : Tensor or list of int
        Where each sequence starts, and then the token count. The keys' defaults to the queries'.
    causal, scale, window, q_offset, softcap, alibi_slopes, sinks, dropout, seed
        As in `fastattn.torch.attention`, for each sequence.
    precision, return_lse, threads
        Likewise.

    Returns
    -------
    result : Tensor
        ``(tokens, H, Dv)``, contiguous.
    lse : Tensor
        Only with ``return_lse=True``: ``(tokens, H)``.

    Examples
    --------
    >>> import torch
    >>> from fastattn.torch import attention_varlen
    >>> q = k = torch.zeros(3, 1, 4)
    >>> v = torch.tensor([1.0, 3.0, 7.0]).reshape(3, 1, 1)
    >>> attention_varlen(q, k, v, [0, 2, 3]).flatten().tolist()
    [2.0, 2.0, 7.0]
    """
    check_inputs(q, k, v)
    if cu_seqlens_q is None:
        raise TypeError("cu_seqlens_q must be integers from 0 to the token count, not None")
    given = {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_q if cu_seqlens_k is None else cu_seqlens_k,
        "causal": causal,
        "scale": scale,
        "window": window,
        "q_offset": q_offset,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "dropout": dropout,
        "seed": seed,
        "precision": precision,
        "threads": threads,
    }
    return attend(q, k, v, convert(given), "contiguous", flag("return_lse", return_lse))
