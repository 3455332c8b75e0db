"""Which of one rank's queries see which of another's keys. Every rank works out the same answer.

With ``balanced=True``, three ranks hold a sequence like this, so that under a causal mask each has
the same work in every step::

    tokens   0 ...................... end
    rank     | 0 | 1 | 2 | 2 | 1 | 0 |
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from .._kernel import Options


class Run(NamedTuple):
    """Consecutive tokens of the sequence that lie on one rank."""

    first: int
    end: int
    shift: int  # from a position in the sequence to an index in the rank's tensors


class Block(NamedTuple):
    """One call of the kernel. The ranges are indices in the tensors of the two ranks."""

    queries: range
    keys: range
    q_offset: int


class Schedule:
    def __init__(self, lengths: Sequence[int], balanced: bool, options: Options) -> None:
        self._runs = _balanced_runs(lengths) if balanced else _plain_runs(lengths)
        left, right = options.get("window", (None, None))
        self._left: int = sum(lengths) if left is None else left
        self._right: int = 0 if options.get("causal") else sum(lengths) if right is None else right

    def blocks(self, viewer: int, owner: int) -> list[Block]:
        """List the blocks in which a query of `viewer` sees a key of `owner`."""
        found = []
        for q, k in itertools.product(self._runs[viewer], self._runs[owner]):
            queries = range(max(q.first, k.first - self._right), min(q.end, k.end + self._left))
            keys = range(max(k.first, q.first - self._left), min(k.end, q.end + self._right))
            if queries and keys:
                q_offset = queries.start - keys.start
                found.append(Block(shifted(queries, q.shift), shifted(keys, k.shift), q_offset))
        return found

    def wanted(self, viewer: int, owner: int) -> range:
        """Return the keys that must travel: the shortest range that holds every block's."""
        keys = [block.keys for block in self.blocks(viewer, owner)]
        return range(
            min((x.start for x in keys), default=0), max((x.stop for x in keys), default=0)
        )


def shifted(tokens: range, by: int) -> range:
    return range(tokens.start + by, tokens.stop + by)


def _plain_runs(lengths: Sequence[int]) -> list[list[Run]]:
    edges = itertools.accumulate(lengths, initial=0)
    return [[Run(first, end, -first)] for first, end in itertools.pairwise(edges)]


def _balanced_runs(lengths: Sequence[int]) -> list[list[Run]]:
    if len(set(lengths)) > 1 or lengths[0] % 2:
        raise ValueError(
            f"the ranks hold {list(lengths)} tokens, but with balanced=True each must hold the "
            "same even number"
        )
    size, runs = lengths[0] // 2, []
    for rank in range(len(lengths)):
        early, late = rank * size, (2 * len(lengths) - 1 - rank) * size
        runs.append([Run(early, early + size, -early), Run(late, late + size, size - late)])
    return runs
