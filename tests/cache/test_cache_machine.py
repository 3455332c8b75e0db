"""Any sequence of operations on a KVCache, against a list of plain arrays."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from oracle import Dense
from support import F32, TYPES, assert_within, each_target

from fastattn import KVCache

HEADS, KV_HEADS, D, DV = 4, 2, 3, 5
OPTIONS = [{}, {"window": (3, 0)}, {"alibi_slopes": 0.3, "sinks": 1.0}, {"causal": False}]


class Sequence(NamedTuple):
    k: np.ndarray
    v: np.ndarray
    newest: int = 0  # how many of its tokens the last append brought

    @property
    def length(self):
        return self.k.shape[1]


class CacheMachine(RuleBasedStateMachine):
    @initialize(
        batch=st.integers(1, 3),
        dtype=st.sampled_from(TYPES),
        capacity=st.none() | st.integers(0, 9),
    )
    def create(self, batch, dtype, capacity):
        self.cache = KVCache(batch, KV_HEADS, D, value_dim=DV, dtype=dtype, capacity=capacity)
        empty = Sequence(np.empty((KV_HEADS, 0, D), dtype), np.empty((KV_HEADS, 0, DV), dtype))
        self.sequences, self.dtype, self.appended = [empty] * batch, dtype, None
        self.rng = np.random.default_rng(0)

    def random(self, *shape):
        return self.rng.standard_normal((len(self.sequences), *shape), F32)

    @rule(
        n=st.integers(0, 3) | st.integers(4, 80),
        ragged=st.booleans(),
        layout=st.sampled_from(["HLD", "LHD"]),
        data=st.data(),
    )
    def append(self, n, ragged, layout, data):
        k, v = self.random(KV_HEADS, n, D), self.random(KV_HEADS, n, DV)
        counts = [data.draw(st.integers(0, n)) if ragged else n for _ in self.sequences]
        for b, (old, count) in enumerate(zip(self.sequences, counts, strict=True)):
            k[b, :, count:] = v[b, :, count:] = np.nan
            grown = [
                np.concatenate([held, new[b, :, :count].astype(self.dtype)], axis=1)
                for held, new in [(old.k, k), (old.v, v)]
            ]
            self.sequences[b] = Sequence(*grown, count)
        if layout == "LHD":
            k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        self.cache.append(k, v, counts if ragged else None, layout=layout)
        self.appended = n

    @rule(n=st.integers(1, 80))
    def refuse_an_append(self, n):
        k, v = self.random(KV_HEADS, n, D), self.random(KV_HEADS, n, DV).astype(float)
        if self.dtype == v.dtype:
            v = v[:, :, 1:]
        v[-1, -1, -1:, -1] = 1e300
        with pytest.raises(ValueError, match=r"\bv\b"):
            self.cache.append(k, v)

    @rule(alike=st.booleans(), data=st.data())
    def truncate(self, alike, data):
        lengths = [data.draw(st.integers(0, s.length)) for s in self.sequences]
        self.cache.truncate(min(lengths) if alike else lengths)
        for b, (k, v, _) in enumerate(self.sequences):
            n = min(lengths) if alike else lengths[b]
            self.sequences[b] = Sequence(k[:, :n], v[:, :n])
        self.appended = None

    @rule(data=st.data())
    def reorder(self, data):
        index = st.integers(0, len(self.sequences) - 1)
        indices = data.draw(st.lists(index, min_size=1, max_size=4))
        self.cache.reorder(indices)
        self.sequences = [self.sequences[i] for i in indices]

    def compare(self, L, real_rows, offsets, **options):
        q = self.random(HEADS, L, D)
        results = {target: self.cache.attend(q, **options) for target in each_target()}
        for b, (k, v, _) in enumerate(self.sequences):
            own = {"causal": True} | options | {"q_offset": offsets[b]}
            dense = Dense(q[b, :, : real_rows[b]], k, v, **own)
            for target, out in results.items():
                assert_within(out[b, :, : real_rows[b]], dense.out, dense.out_error(target))
                assert (out[b, :, real_rows[b] :] == 0).all()

    @precondition(lambda self: self.appended is not None)
    @rule(options=st.sampled_from(OPTIONS))
    def attend_for_the_newest_tokens(self, options):
        newest = [s.newest for s in self.sequences]
        self.compare(
            self.appended, newest, [s.length - s.newest for s in self.sequences], **options
        )

    @rule(L=st.integers(1, 12), options=st.sampled_from(OPTIONS), data=st.data())
    def attend_at_given_positions(self, L, options, data):
        L += self.appended == L
        offsets = [data.draw(st.integers(-2, s.length)) for s in self.sequences]
        self.compare(L, [L] * len(offsets), offsets, q_offset=offsets, **options)

    @invariant()
    def lengths_agree(self):
        assert self.cache.lengths.tolist() == [s.length for s in self.sequences]

    def teardown(self):
        if hasattr(self, "cache"):
            L, batch = 1 + (self.appended == 1), len(self.sequences)
            self.compare(L, [L] * batch, [0] * batch, causal=False)


TestCache = CacheMachine.TestCase
TestCache.settings = settings(
    max_examples=settings.default.max_examples // 2, stateful_step_count=20
)
