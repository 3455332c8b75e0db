"""No time is reported for a wrong result."""

from __future__ import annotations

import functools

import numpy as np

from .problems import TOLERANCE, Array, Form, Problem


class Checker:
    """Checks our result on construction, then each peer's.

    The float64 definition is too slow for whole results. It judges a sample of rows, and the
    row where a peer is furthest from us; so a fault anywhere shows, and is blamed on its owner.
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

    def fault(self, peer: Form) -> str | None:
        """Run a peer once, and say what is wrong with its result, if anything."""
        result = self._result(peer)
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
            raise SystemExit(f"{self.who}'s result fails the check: {fault}")
