"""Attention on sequences that are packed end to end."""

from __future__ import annotations

from typing import Any

from . import _core
from ._types import Input, Precision, Window


def attention_varlen(
    q: Input,
    k: Input,
    v: Input,
    cu_seqlens_q: Input,
    cu_seqlens_k: Input | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    q_offset: Input | None = None,
    softcap: float | None = None,
    alibi_slopes: Input | None = None,
    sinks: Input | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    precision: Precision = "highest",
    return_lse: bool = False,
    out: Input | None = None,
    threads: int | None = None,
) -> Any:
    """Attend within each of several sequences of different lengths, with no padding.

    Parameters
    ----------
    q : array_like, (query tokens, H, D)
    k : array_like, (key tokens, Hkv, D)
    v : array_like, (key tokens, Hkv, Dv)
    cu_seqlens_q, cu_seqlens_k : array_like of int, (sequences + 1,)
        Running totals of the lengths, from 0 to the token count. The keys' default to the queries'.
    causal, scale, window, q_offset, softcap, alibi_slopes, sinks
        As in `attention`, with the sequences as the one batch axis. Positions restart in each
        sequence, and `q_offset` defaults to its own ``S - L``.
    dropout, seed, precision, return_lse, out, threads
        As in `attention`.

    Returns
    -------
    result : ndarray, (query tokens, H, Dv)
    lse : ndarray, (query tokens, H)
        Only with `return_lse`.

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> x = np.zeros((5, 1, 1))
    >>> v = np.array([1.0, 3.0, 10.0, 20.0, 30.0]).reshape(5, 1, 1)
    >>> fastattn.attention_varlen(x, x, v, [0, 2, 5]).ravel()
    array([ 2.,  2., 20., 20., 20.])
    """
    return _core.attention(q, k, v, locals())
