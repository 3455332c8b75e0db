"""The definition of attention in plain float64 NumPy: slow, and meant to be read."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._biases import GridBias, RelativeBias, StructuredBias
from ._mask import Mask

__all__ = ["attention"]

_Floats = NDArray[np.float64]


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: ArrayLike | Mask | None = None,
    key_mask: ArrayLike | None = None,
    bias: ArrayLike | RelativeBias | GridBias | None = None,
    window: tuple[int | None, int | None] | None = None,
    q_offset: ArrayLike | None = None,
    kv_lengths: ArrayLike | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    layout: Literal["HLD", "LHD"] = "HLD",
    precision: Literal["highest", "high", "low"] = "highest",
    return_lse: bool = False,
) -> Any:
    """Compute what `fastattn.attention` computes, one head's L x S scores at a time.

    Parameters
    ----------
    q, k, v : array_like
        As in `fastattn.attention`. Their type matters in one place: unless they promote to
        float64, a score is rounded to float32 as its `bias` is added.
    causal, scale, mask, key_mask, bias, window, q_offset, kv_lengths
        As in `fastattn.attention`, which checks them more thoroughly.
    softcap, alibi_slopes, sinks, dropout, seed, layout, return_lse
        Likewise.
    precision : str
        It is checked, and the result is exact whichever it names.

    Returns
    -------
    result : ndarray of float64
    lse : ndarray of float64
        Only with ``return_lse=True``.

    Examples
    --------
    >>> from fastattn import reference
    >>> q = [[1, 0, 2], [2, 2, 2], [2, 1, 3]]
    >>> k = [[0, 1, 1], [4, 4, 0], [2, 3, 1]]
    >>> v = [[1, 2, 3], [2, 8, 0], [2, 6, 3]]
    >>> reference.attention(q, k, v, scale=1)[0].round(4)
    array([1.9366, 6.6831, 1.5951])
    """
    if layout not in ("HLD", "LHD"):
        raise ValueError(f"layout must be 'HLD' or 'LHD', not {layout!r}")
    if not isinstance(precision, str) or precision not in ("highest", "high", "low"):
        raise ValueError(f"precision must be 'highest', 'high' or 'low', not {precision!r}")
    arrays = [np.asarray(x) for x in (q, k, v)]
    wide = any(x.dtype.kind in "biu" or x.dtype.itemsize > 4 for x in arrays)
    ndim = max(x.ndim for x in arrays)
    q, k, v = (_heads_first(x, layout) for x in arrays)
    batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    q, k, v = (np.broadcast_to(x, batch + x.shape[-3:]) for x in (q, k, v))
    (H, L, D), (Hkv, S, Dv) = q.shape[-3:], v.shape[-3:]
    if k.shape[-3:] != (Hkv, S, D) or (H % Hkv if Hkv else H):
        raise ValueError(f"q, k and v do not fit together: {[x.shape for x in arrays]}")

    lengths = np.broadcast_to(S if kv_lengths is None else kv_lengths, batch).astype(np.int64)
    left, right = (None, None) if window is None else window
    if q_offset is None:
        uses_positions = causal or window is not None or alibi_slopes is not None
        uses_positions = uses_positions or isinstance(bias, RelativeBias)
        if kv_lengths is not None and L > 1 and uses_positions:
            raise ValueError(
                "q_offset is required with kv_lengths and several queries: 0 for a right-padded "
                "batch, kv_lengths - L when the queries are each sequence's last tokens"
            )
        q_offset = lengths - L
    offsets = np.broadcast_to(q_offset, batch)
    key_mask = np.broadcast_to(True if key_mask is None else key_mask, (*batch, S))
    if isinstance(mask, Mask):
        surplus = max(len(mask.shape) - len(batch) - 3, 0)
        mask = mask.to_dense().squeeze(tuple(range(surplus)))
    mask = np.broadcast_to(True if mask is None else mask, (*batch, H, L, S))
    slopes = np.broadcast_to(0.0 if alibi_slopes is None else alibi_slopes, (*batch, H))
    sinks = np.broadcast_to(-np.inf if sinks is None else sinks, (*batch, H))
    if dropout and seed is None:
        seed = int(np.random.default_rng().integers(2**64, dtype=np.uint64))

    result, lse = np.zeros((*batch, H, L, Dv)), np.zeros((*batch, H, L))
    for number, b in enumerate(np.ndindex(*batch)):
        # Positions are Python integers, which no offset or window can overflow.
        p = np.arange(L).astype(object)[:, None] + int(offsets[b])
        j = np.arange(S)
        keep = (key_mask[b] != 0) & (j < lengths[b])
        if causal:
            keep = keep & (j <= p.astype(float))
        if left is not None:
            keep = keep & (j >= (p - int(left)).astype(float))
        if right is not None:
            keep = keep & (j <= (p + int(right)).astype(float))
        for h in range(H):
            head, kv_head = (*b, h), (*b, h // (H // Hkv))
            with np.errstate(all="ignore"):
                s = (D**-0.5 if scale is None else scale) * (q[head] @ k[kv_head].T)
                if softcap is not None:
                    s = softcap * np.tanh(s / softcap)
                if alibi_slopes is not None:
                    s = s - float(slopes[head]) * np.abs(p.astype(float) - j)
                visible = keep & mask[head]
                if bias is not None:
                    added = _bias_of_head(bias, mask.shape, head, p)
                    s = _add_bias(s, added, np.float64 if wide else np.float32)
                    visible = visible & (added != -np.inf)
                weights, lse[head] = _softmax(np.where(visible, s, -np.inf), float(sinks[head]))
                if dropout and seed is not None:
                    weights *= _survivors(seed, number, h, L, S, dropout) / (1 - dropout)
                result[head] = _weighted_sum(weights, visible, v[kv_head])

    if ndim == 2:
        result, lse = result[0], lse[0]
    elif layout == "LHD":
        result, lse = result.swapaxes(-3, -2).copy(), lse.swapaxes(-2, -1).copy()
    return (result, lse) if return_lse else result


def _heads_first(x: NDArray[Any], layout: str) -> _Floats:
    if x.ndim == 2:
        return x[None].astype(np.float64)
    return (x.swapaxes(-3, -2) if layout == "LHD" else x).astype(np.float64)


def _bias_of_head(
    bias: ArrayLike | StructuredBias, shape: tuple[int, ...], head: tuple[int, ...], p: NDArray[Any]
) -> _Floats:
    """Return one head's L x S bias. `shape` is (..., H, L, S), and `p` a column of positions."""

    def of_head(x: Any, axes: tuple[int, ...]) -> _Floats:
        return np.array(np.broadcast_to(x, (*axes, np.shape(x)[-1]))[head], np.float64)

    j = np.arange(shape[-1])
    if isinstance(bias, RelativeBias):
        table = of_head(bias.table, shape[:-2])
        n = len(table) // 2
        return np.asarray(table[np.clip(j - p, -n, n).astype(np.int64) + n])
    if isinstance(bias, GridBias):
        by_row, by_column = (of_head(x, shape[:-1]) for x in (bias.by_row, bias.by_column))
        rows, columns = by_row.shape[1], by_column.shape[1]
        if rows * columns != len(j):
            raise ValueError(f"bias has a grid of {rows} by {columns}, but there are {len(j)} keys")
        return _add_bias(by_row[:, j // columns], by_column[:, j % columns], np.float64)
    return np.array(np.broadcast_to(np.asarray(bias), shape)[head], np.float64)


def _add_bias(s: _Floats, bias: _Floats, sums: type[np.floating[Any]]) -> _Floats:
    """Add in the sums' type, where a finite bias stays finite and so never hides a key."""
    top = float(np.finfo(sums).max)
    clamped = np.clip(s + np.clip(bias, -top, top), -top, top)
    return np.where(np.isfinite(s) & np.isfinite(bias), clamped.astype(sums), s + bias)


def _softmax(s: _Floats, sink: float) -> tuple[_Floats, _Floats]:
    """Return each row's weights and log-sum-exp; a row of -inf has weights of 0."""
    top = s.max(axis=1, keepdims=True, initial=sink)
    top = np.where(top == -np.inf, 0.0, top)
    terms = np.exp(s - top)
    total = terms.sum(axis=1, keepdims=True) + np.exp(sink - top)
    return terms / np.where(total == 0, 1.0, total), (top + np.log(total))[:, 0]


def _weighted_sum(weights: _Floats, visible: NDArray[np.bool_], v: _Floats) -> _Floats:
    """Return ``weights @ v``, where a NaN or infinity reaches only the rows that see its key."""
    finite = np.asarray(np.isfinite(v).all(axis=1))
    total = weights @ np.where(finite[:, None], v, 0.0)
    for j in np.flatnonzero(~finite):
        total += np.where(visible[:, j, None], weights[:, j, None] * v[j], 0.0)
    return total


def _mix(z: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of the SplitMix64 generator."""
    z = z + np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return np.asarray(z ^ z >> 31, np.uint64)


def _survivors(seed: int, batch: int, head: int, L: int, S: int, rate: float) -> NDArray[np.bool_]:
    """Return the weights that dropout keeps: a hash of (seed, batch, head, i), then one of j."""
    key = _mix(np.array([[int(seed)]], np.uint64))
    key = _mix(_mix(key + np.uint64(batch)) + np.uint64(head))
    key = _mix(key + np.arange(L, dtype=np.uint64)[:, None])
    x = key.astype(np.uint32) + np.arange(S, dtype=np.uint32) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = x ^ (key >> 32).astype(np.uint32)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return np.asarray(x >> 8 >= int(rate * 2**24))
