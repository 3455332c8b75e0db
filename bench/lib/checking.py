"""No time is reported for a wrong result."""

import functools
from typing import Any

import numpy as np

from .problems import TOLERANCE, Array, Form, Problem


class Wrong(Exception):
    """A result is wrong."""


def require_close(what: str, got: Any, want: Any, tolerance: float = TOLERANCE["float32"]) -> float:
    """Return the largest difference, as a share of the largest value. Raise past `tolerance`."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    return _within(what, np.abs(got - want).max() / np.abs(want).max(), tolerance)


def rms_error(got: Any, want: Any) -> float:
    """Return the root mean square of the difference, over that of `want`."""
    want = np.asarray(want)
    want = want.astype(np.promote_types(want.dtype, np.float64))
    return float(np.sqrt(((np.asarray(got, want.dtype) - want) ** 2).sum() / (want**2).sum()))


def require_rms(what: str, got: Any, want: Any, tolerance: float) -> float:
    return _within(what, rms_error(got, want), tolerance)


def _within(what: str, error: float, tolerance: float) -> float:
    if not error <= tolerance:
        raise Wrong(f"{what} is off by {error:.1e}, past {tolerance:.1e}")
    return float(error)


def same_bits(a: Any, b: Any) -> bool:
    """Compare two arrays, or two tuples of arrays."""
    if isinstance(a, tuple):
        return all(same_bits(x, y) for x, y in zip(a, b, strict=True))
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def exact_passes(arrays: list[Array], causal: bool) -> list[Array]:
    """Return the textbook result, dq, dk and dv for q, k, v and d_out, in a wider type."""
    wide = np.longdouble if arrays[0].dtype == np.float64 else np.float64
    q, k, v, d_out = (x.astype(wide) for x in arrays)
    scale = 1 / np.sqrt(wide(q.shape[-1]))
    scores = scale * (q @ k.swapaxes(-1, -2))
    if causal:
        scores[..., ~np.tri(*scores.shape[-2:], dtype=bool)] = -np.inf
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    out = weights @ v
    d_weights = d_out @ v.swapaxes(-1, -2)
    d_dots = scale * weights * (d_weights - (d_out * out).sum(axis=-1, keepdims=True))
    return [out, d_dots @ k, d_dots.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ d_out]


class Checker:
    """Checks our result on construction, then each baseline's.

    The float64 definition is too slow for whole results. It judges a sample of rows, and the
    row where a baseline is furthest from us; so a fault anywhere shows, and is blamed on its owner.
    """

    def __init__(self, problem: Problem, ours: Form, who: str = "fastattn") -> None:
        self.who = who
        self.expected = functools.cache(problem.expected)
        self.tolerance = TOLERANCE[problem.k.dtype.name]
        (B, H, L, _), lengths = problem.q.shape, problem.query_lengths
        self.padding = np.arange(L) >= lengths[:, None, None]
        draw = np.random.default_rng(0).integers
        self.rows = [(0, 0, 0), (B - 1, H - 1, lengths[-1] - 1)]
        self.rows += [(b, draw(H), draw(lengths[b])) for b in draw(B, size=6)]
        self.ours = self._result(ours)
        self._require_ours_right([*self.rows, self._furthest(self.ours, 0)])

    def fault(self, baseline: Form) -> str | None:
        """Run a baseline once, and say what is wrong with its result, if anything."""
        result = self._result(baseline)
        furthest = self._furthest(result, self.ours)
        self._require_ours_right([furthest])
        return self._fault(result, [*self.rows, furthest])

    def _result(self, form: Form) -> Array:
        result = form.read(form.call())
        return result.astype(np.float32) if result.itemsize < 4 else result

    def _furthest(self, result: Array, other: Array | int) -> tuple[int, ...]:
        gaps = np.where(self.padding, -1, np.abs(result - other).max(axis=-1))
        return np.unravel_index(gaps.argmax(), gaps.shape)  # a NaN counts as the largest

    def _fault(self, result: Array, rows: list[tuple[int, ...]]) -> str | None:
        for row in rows:
            expected = self.expected(*row)
            error = np.abs(result[row] - expected).max() / np.abs(expected).max()
            if not error <= self.tolerance:
                return f"row {tuple(map(int, row))} is wrong by {error:.1e} of its largest value"
        return None

    def _require_ours_right(self, rows: list[tuple[int, ...]]) -> None:
        if fault := self._fault(self.ours, rows):
            raise Wrong(f"{self.who}'s result fails the check: {fault}")
