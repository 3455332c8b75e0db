"""Attention on dense arrays."""

from __future__ import annotations

from typing import Any

from . import _core
from ._biases import BiasInput
from ._mask import MaskInput
from ._types import Input, Layout, Precision, Window


def attention(
    q: Input,
    k: Input,
    v: Input,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: MaskInput | None = None,
    key_mask: Input | None = None,
    bias: BiasInput | None = None,
    window: Window | None = None,
    q_offset: Input | None = None,
    kv_lengths: Input | None = None,
    softcap: float | None = None,
    alibi_slopes: Input | None = None,
    sinks: Input | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    layout: Layout = "HLD",
    precision: Precision = "highest",
    return_lse: bool = False,
    out: Input | None = None,
    threads: int | None = None,
) -> Any:
    """Compute ``softmax(scale * q @ k.T) @ v`` without building the L x S scores.

    Query ``i`` has the position ``p = q_offset + i``. The score of key ``j`` is scaled, then
    capped, then biased, then masked. All options combine. A row that sees no key gives 0.

    Parameters
    ----------
    q : array_like, (..., H, L, D)
    k : array_like, (..., Hkv, S, D)
    v : array_like, (..., Hkv, S, Dv)
        NumPy arrays with any strides, lists, or CPU arrays that speak DLPack, in float32, float64,
        float16 or bfloat16. Batch axes broadcast, and a 2-D array is one head. Query head ``h``
        reads KV head ``h // (H // Hkv)``.
    causal : bool
        Keep ``j <= p``.
    scale : float, optional
        Any finite number. The default is ``1 / sqrt(D)``.
    mask : array_like of bool, or Mask, optional
        Broadcasts to (..., H, L, S). True keeps the key.
    key_mask : array_like of bool or 0/1 integers, optional
        Padding, (..., S) over the batch axes. True or 1 keeps the key.
    bias : array_like of float, RelativeBias or GridBias, optional
        Broadcasts to (..., H, L, S), and is added to the scores. ``-inf`` hides the key.
    window : (left, right), optional
        Keep ``p - left <= j <= p + right``. None leaves a side open.
    q_offset : int or array_like of int, optional
        Broadcasts to the batch axes. The default, ``S - L``, makes the queries the last
        positions; PyTorch's ``is_causal`` is ``q_offset=0``. With `kv_lengths`, it defaults to
        ``kv_lengths - 1`` for one query, and several queries that use positions require it.
    kv_lengths : int or array_like of int, optional
        Broadcasts to the batch axes. Keep ``j < kv_lengths``; later keys are never read.
    softcap : float, optional
        Replace a score ``s`` by ``softcap * tanh(s / softcap)``.
    alibi_slopes : array_like, optional
        Broadcasts to (..., H). Add ``-slope * abs(p - j)``.
    sinks : array_like, optional
        Broadcasts to (..., H). One more logit in each row's softmax, whose value is zero.
    dropout : float
        The share of weights to drop, below 1. The rest are scaled by ``1 / (1 - dropout)``.
    seed : int, optional
        Fixes the pattern of `dropout`. None draws a fresh one.
    layout : {"HLD", "LHD"}
        With "LHD", `q`, `k`, `v` and the result have their tokens before their heads.
    precision : {"highest", "high", "low"}
        A ceiling on the error, under which the fastest arithmetic is used: rounding only, 2e-3, or
        4e-2 of the result's root mean square. float64 is always exact.
    return_lse : bool
        Also return the natural log of each row's softmax denominator.
    out : array, optional
        Receives the result. It may be strided, and must overlap no input.
    threads : int, optional
        The default is `get_num_threads`. No bit of the result depends on it.

    Returns
    -------
    result : ndarray, (..., H, L, Dv)
        In the promoted type of `q`, `k` and `v`.
    lse : ndarray, ``result.shape[:-1]``
        Only with `return_lse`. It is float32, or float64 for float64 input.

    Examples
    --------
    >>> import fastattn
    >>> q = [[1, 0, 2], [2, 2, 2], [2, 1, 3]]
    >>> k = [[0, 1, 1], [4, 4, 0], [2, 3, 1]]
    >>> v = [[1, 2, 3], [2, 8, 0], [2, 6, 3]]
    >>> fastattn.attention(q, k, v, scale=1)[0].round(4)
    array([1.9366, 6.6831, 1.5951])
    >>> fastattn.attention(q, k, v, causal=True)[0]
    array([1., 2., 3.])
    """
    values = (causal, scale, mask, key_mask, bias, window, q_offset, kv_lengths, softcap,
              alibi_slopes, sinks, dropout, seed, layout, precision, return_lse, out,
              threads)  # fmt: skip
    return _core.attention_in_order(q, k, v, values, _ORDER)


_ORDER = _core.option_order(attention.__kwdefaults__ or ())
