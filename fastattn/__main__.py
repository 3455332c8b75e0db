"""Runs a real-sized attention, checks it, and times it beside plain NumPy."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable

import numpy as np

import fastattn
from fastattn._types import Result

_HEADS, _TOKENS, _FEATURES = 12, 1024, 64


def _in_numpy(q: Result, k: Result, v: Result) -> Result:
    scores = q @ k.swapaxes(-1, -2) * np.float32(_FEATURES**-0.5)
    scores += np.where(np.tri(_TOKENS, dtype=bool), np.float32(0), np.float32(-np.inf))
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    result: Result = weights @ v / weights.sum(axis=-1, keepdims=True)
    return result


def _best_time(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _main() -> int:
    fastattn.show_config()
    print(f"\ncausal attention, {_HEADS} heads of {_TOKENS} x {_FEATURES}, float32")
    q, k, v = np.random.default_rng(0).standard_normal((3, _HEADS, _TOKENS, _FEATURES), np.float32)
    # First, because the workers of NumPy's matrix product go on spinning after it.
    ours = _best_time(lambda: fastattn.attention(q, k, v, causal=True), 20)
    theirs = _best_time(lambda: _in_numpy(q, k, v), 3)
    exact = fastattn.reference.attention(q, k, v, causal=True)
    error = float(np.abs(fastattn.attention(q, k, v, causal=True) - exact).max())
    print(f"fastattn {ours * 1e3:7.1f} ms")
    print(f"NumPy    {theirs * 1e3:7.1f} ms, {theirs / ours:.1f} times as long")
    correct = error < 1e-5
    print(f"largest error against float64: {error:.1e} ({'correct' if correct else 'WRONG'})")
    return 0 if correct else 1


if __name__ == "__main__":
    sys.exit(_main())
