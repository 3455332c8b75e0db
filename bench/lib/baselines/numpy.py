"""Attention as two matrix products and a softmax."""

import numpy as np

from ..problems import Array, Form, Problem
from ..timing import Call
from . import Builders


def attention(q: Array, k: Array, v: Array, hidden: Array | None = None) -> Array:
    """Attend (..., G, L, D) queries to (..., S, D) keys, which are read once for all G heads."""
    # BLAS has no half types.
    q, k, v = (x if x.itemsize > 2 else x.astype(np.float32) for x in (q, k, v))
    scores = (q * q.shape[-1] ** -0.5).reshape(*k.shape[:-2], -1, q.shape[-1]) @ k.swapaxes(-1, -2)
    if hidden is not None:
        np.copyto(scores.reshape(*q.shape[:-1], -1), -np.inf, where=hidden)
    scores -= scores.max(axis=-1, keepdims=True)
    np.exp(scores, out=scores)
    return (scores @ v / scores.sum(axis=-1, keepdims=True)).reshape(q.shape)


def forms(problem: Problem, threads: int) -> Builders:
    """NumPy's threads were fixed as it loaded."""
    if problem.options.keys() - {"causal"}:
        return {}
    k, v = problem.k, problem.v
    (B, H, L, D), (_, Hkv, S, _) = problem.q.shape, k.shape
    q = problem.q.reshape(B, Hkv, H // Hkv, L, D)
    hidden = ~np.tri(L, S, S - L, dtype=bool) if problem.causal else None

    def each_head() -> list[Array]:
        return [attention(q[h], k[h], v[h], hidden) for h in np.ndindex(B, Hkv)]

    def form(call: Call) -> Form:
        return Form(call, lambda result: np.reshape(result, problem.q.shape))

    found: Builders = {"each head": lambda: form(each_head)}
    if B * H * L * S <= 2**23:  # larger scores leave the cache, and then the loop is faster
        found["all heads"] = lambda: form(lambda: attention(q, k, v, hidden))
    return found
