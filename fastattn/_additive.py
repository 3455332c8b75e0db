"""Bahdanau's additive attention."""

from __future__ import annotations

from . import _core
from ._biases import BiasInput
from ._mask import MaskInput
from ._types import Input, Result, Window


def additive_attention(
    q: Input,
    k: Input,
    v: Input,
    w: Input,
    *,
    causal: bool = False,
    mask: MaskInput | None = None,
    key_mask: Input | None = None,
    bias: BiasInput | None = None,
    window: Window | None = None,
    q_offset: Input | None = None,
    kv_lengths: Input | None = None,
    threads: int | None = None,
) -> Result:
    """Attend with the scores ``sum(w * tanh(q[i] + k[j]))``, in linear memory.

    Parameters
    ----------
    q : array_like, (..., L, D)
    k : array_like, (..., S, D)
    v : array_like, (..., S, Dv)
    w : array_like, (D,)
        Like `bias`, it never promotes the result.
    causal, mask, key_mask, bias, window, q_offset, kv_lengths, threads
        As in `attention`, but with no head axis: a mask broadcasts to (..., L, S). A `Mask`
        drops a head axis of size 1.

    Returns
    -------
    ndarray, (..., L, Dv)

    Examples
    --------
    >>> import fastattn
    >>> fastattn.additive_attention([[0.0]], [[0.0], [9.0]], [[0.0], [1.0]], [1.0]).round(4)
    array([[0.7311]])
    """
    result: Result = _core.attention(q, k, v, locals())
    return result


def additive_attention_weights(
    q: Input,
    k: Input,
    w: Input,
    *,
    rows: Input | slice | None = None,
    causal: bool = False,
    mask: MaskInput | None = None,
    key_mask: Input | None = None,
    bias: BiasInput | None = None,
    window: Window | None = None,
    q_offset: Input | None = None,
    kv_lengths: Input | None = None,
    threads: int | None = None,
) -> Result:
    """Return the softmax weights that `additive_attention` gives each key.

    Parameters
    ----------
    q, k, w, causal, mask, key_mask, bias, window, q_offset, kv_lengths, threads
        As in `additive_attention`.
    rows : sequence of int or slice, optional
        The queries to return, which keep their positions. The default is all of them.

    Returns
    -------
    ndarray, (..., rows, S)

    Examples
    --------
    >>> import fastattn
    >>> fastattn.additive_attention_weights([[0.0]], [[0.0], [9.0]], [1.0]).round(4)
    array([[0.2689, 0.7311]])
    """
    return _core.weights(q, k, locals())
