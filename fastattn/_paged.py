"""Attention on keys and values that lie in the caller's pages."""

from __future__ import annotations

from typing import Any

from . import _core
from ._biases import BiasInput
from ._mask import MaskInput
from ._types import Input, Layout, Precision, Window


def attention_paged(
    q: Input,
    k_pages: Input,
    v_pages: Input,
    page_table: Input,
    kv_lengths: Input,
    *,
    cu_seqlens_q: Input | None = None,
    causal: bool = False,
    scale: float | None = None,
    mask: MaskInput | None = None,
    key_mask: Input | None = None,
    bias: BiasInput | None = None,
    window: Window | None = None,
    q_offset: Input | None = None,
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
    """Attend to keys and values that an engine keeps in pages, which are read in place.

    Key ``j`` of sequence ``b`` is row ``j % P`` of page ``page_table[b, j // P]``. Where the pages
    lie changes no bit of the result. There is no gradient.

    Parameters
    ----------
    q : array_like, (batch, H, L, D), or (tokens, H, D) with `cu_seqlens_q`
    k_pages : array_like, (pages, Hkv, P, D)
    v_pages : array_like, (pages, Hkv, P, Dv)
        Of any float type and with any strides, for any P from 1 up.
    page_table : array_like of int, (batch, pages for each sequence)
        An entry that no key needs is never read, and may hold anything.
    kv_lengths : array_like of int, (batch,)
        The number of keys in each sequence.
    cu_seqlens_q : array_like of int, (batch + 1,), optional
        Running totals of the sequences' query counts, from 0 to the token count.
    q_offset : int or array_like of int, optional
        The position of each sequence's first query. By default the queries are its last tokens.
    mask, key_mask, bias
        As in `attention`, over ``kv_lengths.max()`` keys. They need a 4-D `q`.
    layout : {"HLD", "LHD"}
        With "LHD", pages are (pages, P, Hkv, D) and a 4-D `q` is (batch, L, H, D).
    causal, scale, window, softcap, alibi_slopes, sinks
        As in `attention`.
    dropout, seed, precision, return_lse, out, threads
        As in `attention`.

    Returns
    -------
    result : ndarray, shaped like `q` with a last axis of Dv
    lse : ndarray, shaped like `q` without its last axis
        Only with `return_lse`.

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> v_pages = np.array([1.0, 2.0, 10.0, 20.0, 100.0, 200.0]).reshape(3, 1, 2, 1)
    >>> q, k_pages = np.zeros((2, 1, 1, 1)), np.zeros_like(v_pages)
    >>> fastattn.attention_paged(q, k_pages, v_pages, [[2, 0], [1, -1]], [4, 2]).ravel()
    array([75.75, 15.  ])
    """
    options = dict(locals())
    for name in ("k_pages", "v_pages", "page_table", "kv_lengths"):
        del options[name]
    return _core.attention_paged(q, k_pages, v_pages, page_table, kv_lengths, options)
