"""Attention maps."""

from __future__ import annotations

from . import _core
from ._biases import BiasInput
from ._mask import MaskInput
from ._types import Input, Layout, Precision, Result, Window


def attention_weights(
    q: Input,
    k: Input,
    *,
    rows: Input | slice | None = None,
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
    layout: Layout = "HLD",
    precision: Precision = "highest",
    threads: int | None = None,
) -> Result:
    """Return the softmax weights that `attention` gives each key.

    Parameters
    ----------
    q, k : array_like
        As in `attention`.
    rows : sequence of int or slice, optional
        The queries to return, which keep their positions. The default is all of them.
    causal, scale, mask, key_mask, bias, window, q_offset, kv_lengths
        As in `attention`. Masks and biases still have a row for every query.
    softcap, alibi_slopes, sinks, layout, threads
        As in `attention`. With `sinks`, a row sums to less than 1.
    precision : {"highest", "high", "low"}
        Accepted, and always exact.

    Returns
    -------
    ndarray, (..., H, rows, S)
        In either layout.

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> x = np.zeros((4, 8))
    >>> fastattn.attention_weights(x, x, causal=True, rows=[1])
    array([[0.5, 0.5, 0. , 0. ]])
    """
    return _core.weights(q, k, locals())
