"""Dense float64 attention with analytic gradients, and a bound on each element's rounding error.

A score of magnitude m carries an error of about eps * m, which the exponential turns into a
relative error of its weight. The bounds carry that through each product with absolute values, so
they are tight for tame inputs and widen only where the problem itself is ill-conditioned.
"""

import ml_dtypes
import numpy as np

from fastattn import reference

# How many times the first-order estimate an error may be. Sums of many terms need the margin.
MARGIN = 2
# The kernel sets that multiply bfloat16 as it is. They round the weights and the score gradients to
# that type, and their exponential has this relative error.
BFLOAT16_SETS = ("avx512-bf16", "amx", "neon-mm", "plain-pairs", "plain-tiles")
ROUGH_EXP = 1.1e-4


def eps(dtype):
    return float(ml_dtypes.finfo(dtype).eps)


def result_type(*arrays):
    types = {np.dtype("f8" if x.dtype.kind in "biu" else x.dtype.name) for x in arrays}
    if len(types) == 1:
        return types.pop()
    return np.dtype("f8" if np.dtype("f8") in types else "f4")


def sums_type(dtype):
    return np.dtype("f8" if dtype == np.float64 else "f4")


def sum_to(x, shape):
    """Undo broadcasting."""
    x = x.sum(axis=tuple(range(x.ndim - len(shape))))
    return x.sum(axis=tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def _wide(x):
    return np.asarray(x).astype(np.float64)


class Dense:
    """One call, worked out with whole L x S matrices. Inputs are finite, but for a -inf bias."""

    def __init__(self, q, k, v, *, layout="HLD", dropout=0.0, seed=None, **options):
        self.dtype = result_type(q, k, v)
        self.unit = MARGIN * eps(sums_type(self.dtype))
        self.layout, self.options = layout, options
        self.ndim = max(q.ndim, k.ndim, v.ndim)
        self.inputs = {"q": q, "k": k, "v": v}
        q, k, v = (self._heads_first(x) for x in (q, k, v))
        self.batch = np.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
        self.group = q.shape[-3] // k.shape[-3]
        self.q = np.broadcast_to(q, self.batch + q.shape[-3:])
        self.k, self.v = (x.repeat(self.group, axis=-3) for x in (k, v))

        scores, size = self._scores(**options)
        sink = _wide(options.get("sinks", -np.inf))[..., None, None]
        top = np.maximum(scores.max(axis=-1, keepdims=True, initial=-np.inf), sink)
        top[top == -np.inf] = 0
        terms, sink_term = np.exp(scores - top), np.exp(sink - top)
        total = terms.sum(axis=-1, keepdims=True) + sink_term
        total[total == 0] = 1
        self.weights, self.sink_weight = terms / total, sink_term / total

        sink_size = np.abs(np.where(np.isfinite(sink), sink, 0))
        row_size = (self.weights * size).sum(axis=-1, keepdims=True) + self.sink_weight * sink_size
        self.weights_error = self.unit * self.weights * (2 + size + row_size)
        self.sink_error = self.unit * self.sink_weight * (2 + sink_size + row_size)
        self._lse_error = self._as_given(self.unit * (2 + row_size + np.log(total)))[..., 0]

        self.kept = 1.0
        if dropout:
            H, L, S = scores.shape[-3:]
            heads = np.ndindex(int(np.prod(self.batch)), H)
            kept = [reference._survivors(seed, b, h, L, S, dropout) for b, h in heads]
            self.kept = np.reshape(kept, scores.shape) / (1 - dropout)
        self._out = (self.weights * self.kept) @ self.v
        self._out_size = (self.weights * self.kept) @ np.abs(self.v)
        self._out_error = (self.weights_error * self.kept) @ np.abs(self.v)
        self.out = self._as_given(self._out)

    def _scores(self, causal=False, scale=None, window=None, softcap=None, **arrays):
        (L, D), S = self.q.shape[-2:], self.k.shape[-2]
        self.scale = D**-0.5 if scale is None else scale
        s = self.scale * (self.q @ self.k.swapaxes(-1, -2))
        size = abs(self.scale) * (np.abs(self.q) @ np.abs(self.k).swapaxes(-1, -2))
        # Where the terms share a sign, the D partial sums are large too, and each is rounded.
        size = np.maximum(size, min(D, 128) ** 0.5 / 2 * np.abs(s))
        self.cap_slope = 1.0
        if softcap is not None:
            t = np.tanh(s / softcap)
            s, self.cap_slope = softcap * t, 1 - t * t
        lengths = np.asarray(arrays.get("kv_lengths", S)).astype(np.int64)
        offset = np.asarray(arrays.get("q_offset", lengths - L)).astype(np.int64)
        j = np.arange(S)
        behind = offset[..., None, None, None] + np.arange(L)[:, None] - j
        keep = (j < lengths[..., None, None, None]) & arrays.get("mask", True)
        if "key_mask" in arrays:
            keep = keep & (np.atleast_1d(arrays["key_mask"]) != 0)[..., None, None, :]
        left, right = window or (None, None)
        if causal:
            keep = keep & (behind >= 0)
        if left is not None:
            keep = keep & (behind <= left)
        if right is not None:
            keep = keep & (behind >= -right)
        if "alibi_slopes" in arrays:
            penalty = _wide(arrays["alibi_slopes"])[..., None, None] * np.abs(_wide(behind))
            s, size = s - penalty, size + np.abs(penalty)
        if "bias" in arrays:
            bias = _wide(arrays["bias"])
            s, size = s + bias, size + np.where(bias == -np.inf, 0, np.abs(bias))
        return np.where(keep, s, -np.inf), size

    def _heads_first(self, x):
        if x.ndim == 2:
            return _wide(x)[None]
        return _wide(x).swapaxes(-3, -2) if self.layout == "LHD" else _wide(x)

    def _as_given(self, x, ndim=None):
        if (ndim or self.ndim) == 2:
            return x[0]
        return x.swapaxes(-3, -2) if self.layout == "LHD" else x

    def _like_input(self, name, x):
        if name in self.options:
            return sum_to(x, np.shape(self.options[name]))
        given = self.inputs[name]
        if name != "q":
            x = x.reshape(*self.batch, x.shape[-3] // self.group, self.group, *x.shape[-2:]).sum(-3)
        return self._as_given(sum_to(x, self._heads_first(given).shape), given.ndim)

    def _rounds(self, target):
        return target in BFLOAT16_SETS and self.dtype == ml_dtypes.bfloat16

    def _product_rounding(self, target):
        return eps(self.dtype) / 2 + 2 * ROUGH_EXP if self._rounds(target) else 0.0

    def lse_error(self, target):
        return self._lse_error + ROUGH_EXP * self._rounds(target)

    def out_error(self, target):
        return self._as_given(self._out_error + self._product_rounding(target) * self._out_size)

    def gradients(self, d_out, target="generic"):
        """Return {name: (gradient, error bound)} for each input that has a gradient."""
        d_out, w = self._heads_first(d_out), self.weights
        d_weights = d_out @ self.v.swapaxes(-1, -2) * self.kept
        d_size = np.abs(d_out) @ np.abs(self.v).swapaxes(-1, -2) * self.kept
        delta = (d_out * self._out).sum(axis=-1, keepdims=True)
        delta_size = (np.abs(d_out) * self._out_size).sum(axis=-1, keepdims=True)
        # The backward pass may read the result as it was stored.
        stored = self._out_error + self._product_rounding(target) * self._out_size
        stored += eps(self.dtype) / 2 * np.abs(self._out) + floor(self.dtype)
        delta_error = (np.abs(d_out) * stored).sum(axis=-1, keepdims=True)

        d_scores = w * (d_weights - delta)
        error = self.weights_error * (d_size + delta_size) + w * delta_error
        rounding, rough = self._product_rounding(target), ROUGH_EXP * self._rounds(target)
        d_dots = d_scores * self.cap_slope * self.scale
        dots_error = error * abs(self.scale) + rounding * np.abs(d_dots)
        pairs = {
            "q": (d_dots @ self.k, dots_error @ np.abs(self.k)),
            "k": (d_dots.swapaxes(-1, -2) @ self.q, dots_error.swapaxes(-1, -2) @ np.abs(self.q)),
            "v": (
                (w * self.kept).swapaxes(-1, -2) @ d_out,
                ((self.weights_error + rounding * w) * self.kept).swapaxes(-1, -2) @ np.abs(d_out),
            ),
        }
        if "bias" in self.options:
            pairs["bias"] = d_scores, error + rough * np.abs(d_scores)
        if "sinks" in self.options:
            sink_error = self.sink_error * delta_size
            sink_error += self.sink_weight * (delta_error + rough * np.abs(delta))
            pairs["sinks"] = -(self.sink_weight * delta).sum((-2, -1)), sink_error.sum((-2, -1))
        return {name: [self._like_input(name, x) for x in pair] for name, pair in pairs.items()}


def floor(dtype):
    """Return the absolute error that underflow may cost: weights below the normal range are 0."""
    flushed = np.finfo(sums_type(dtype)).tiny / eps(sums_type(dtype))
    return max(float(flushed), float(ml_dtypes.finfo(dtype).smallest_subnormal) / 2)
