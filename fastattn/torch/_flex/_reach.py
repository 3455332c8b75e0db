"""Which queries, keys and distances the kept pairs of a `Mask` have."""

from __future__ import annotations

import weakref

import numpy as np

from ..._mask import Mask
from ..._mask_lines import PIECE_RUNS, Bools, pieces, read_runs, run_costs

Reach = tuple[Bools, Bools, Bools]

_KNOWN: weakref.WeakKeyDictionary[Mask, tuple[tuple[int, int], Reach]] = weakref.WeakKeyDictionary()


def reached(mask: Mask, L: int, S: int) -> Reach:
    """Return ``(B, H, L)``, ``(B, H, S)`` and ``(B, H, L + S - 1)``. `B` and `H` may be 1."""
    known = _KNOWN.get(mask)
    if known is None or known[0] != (L, S):
        known = _KNOWN[mask] = (L, S), _find(mask, L, S)
    return known[1]


def _find(mask: Mask, L: int, S: int) -> Reach:
    rows, words, shape = mask._numpy_parts()
    rows = rows.reshape(*[1] * (4 - rows.ndim), *rows.shape[-4:])
    queries, keys, distances = (np.zeros((*rows.shape[:2], n), bool) for n in (L, S, L + S - 1))
    for matrix in np.ndindex(rows.shape[:2]):
        entries = np.broadcast_to(rows[matrix], (L, 3))
        for part in pieces(run_costs(entries), max(4 * PIECE_RUNS, L + S)):
            runs = read_runs(entries[part], words, shape[-1])
            i, starts = np.divmod(runs.starts, shape[-1] + 1)
            ends = starts + (runs.ends - runs.starts if shape[-1] == S else S)
            i += part.start
            queries[matrix][i] = True
            for found, shift in (keys[matrix], 0), (distances[matrix], L - 1 - i):
                opened, closed = (
                    np.bincount(x + shift, None, len(found) + 1) for x in (starts, ends)
                )
                found |= np.cumsum(opened - closed)[:-1] > 0
    return queries, keys, distances
