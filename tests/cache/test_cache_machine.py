"""Any sequence of operations on caches that share pages, against lists of plain arrays."""

import copy
import pickle
from dataclasses import dataclass, replace

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from oracle import Dense
from support import F32, TYPES, assert_within, each_target

from fastattn import KVCache, _core

HEADS, KV_HEADS, PAGE = 4, 2, _core.PAGE_TOKENS
OPTIONS = [{}, {"window": (3, 0)}, {"alibi_slopes": 0.3, "sinks": 1.0}, {"causal": False}]
CLONES = [copy.copy, copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]
# For numbers from -1 to 1: how far one coding may move them, and the integer products a result.
CODING = {"int8": 4.1e-3, "int4": 6.8e-2}
ARITHMETIC = {"int8": 2e-4, "int4": 3e-2}


@dataclass(frozen=True)
class Sequence:
    k: np.ndarray
    v: np.ndarray
    newest: int = 0  # how many of its tokens the last append brought
    freed: int = 0

    @property
    def length(self):
        return self.k.shape[1]


@dataclass
class Model:
    cache: KVCache
    sequences: list
    appended: int | None = None


class CacheMachine(RuleBasedStateMachine):
    """The rules change `self.models[0]`. Every model is checked after each."""

    @initialize(
        batch=st.integers(1, 3),
        dtype=st.sampled_from([*TYPES, *CODING]),
        window=st.sampled_from([None, None, 1, 5, PAGE + 1, 150]),
        sizes=st.sampled_from([(3, 5), (16, 16), (16, 21)]),  # narrow, read in place, and packed
    )
    def create(self, batch, dtype, window, sizes):
        D, DV = self.D, self.DV = sizes
        self.pages_before = _core.live_pages()
        cache = KVCache(batch, KV_HEADS, D, value_dim=DV, dtype=dtype, sliding_window=window)
        self.name, self.window = cache.dtype, window
        self.dtype = F32 if self.name in CODING else dtype
        empty = Sequence(*(np.empty((KV_HEADS, 0, n), self.dtype) for n in (D, DV)))
        self.models = [Model(cache, [empty] * batch)]
        self.rng = np.random.default_rng(0)

    @property
    def now(self):
        return self.models[0]

    def random(self, *shape):
        return self.rng.uniform(-1, 1, (len(self.now.sequences), *shape)).astype(F32)

    def first_needed(self, position):
        return max(0, position - self.window + 1) if self.window else 0

    @rule(
        n=st.integers(0, 3) | st.integers(60, 70) | st.integers(4, 200),
        ragged=st.booleans(),
        layout=st.sampled_from(["HLD", "LHD", "packed"]),
        data=st.data(),
    )
    def append(self, n, ragged, layout, data):
        now, k, v = self.now, self.random(KV_HEADS, n, self.D), self.random(KV_HEADS, n, self.DV)
        counts = [data.draw(st.integers(0, n)) if ragged else n for _ in now.sequences]
        for b, (old, count) in enumerate(zip(now.sequences, counts, strict=True)):
            k[b, :, count:] = v[b, :, count:] = np.nan
            grown = [
                np.concatenate([held, new[b, :, :count].astype(self.dtype)], axis=1)
                for held, new in [(old.k, k), (old.v, v)]
            ]
            freed = self.first_needed(old.length) // PAGE * PAGE
            now.sequences[b] = Sequence(*grown, count, freed)
        if layout != "HLD":
            k, v = k.swapaxes(1, 2), v.swapaxes(1, 2)
        if layout == "packed":
            k, v = (x[np.arange(n) < np.array(counts)[:, None]] for x in (k, v))
        now.cache.append(k, v, counts if ragged or layout == "packed" else None, layout=layout)
        now.appended = max(counts) if layout == "packed" else n
        if self.name in CODING:
            self.accept_rounding()

    def accept_rounding(self):
        """An append may code tokens. From then on they must stay as it left them."""
        stored = self.now.cache.read()
        for b, s in enumerate(self.now.sequences):
            k, v = (x[b, :, : s.length] for x in stored)
            for got, want in [(k, s.k), (v, s.v)]:
                assert np.abs(got - want)[:, s.freed :].max(initial=0) <= CODING[self.name]
            self.now.sequences[b] = replace(s, k=k, v=v)

    @rule(n=st.integers(1, 200))
    def refuse_an_append(self, n):
        k, v = self.random(KV_HEADS, n, self.D), self.random(KV_HEADS, n, self.DV).astype(float)
        if self.dtype == v.dtype:
            v = v[:, :, 1:]
        v[-1, -1, -1:, -1] = 1e300
        with pytest.raises(ValueError, match=r"\bv\b"):
            self.now.cache.append(k, v)

    @rule(data=st.data())
    def truncate(self, data):
        now = self.now
        choices = [
            st.integers(0, s.length) | st.sampled_from([0, s.length, s.length - s.newest])
            for s in now.sequences
        ]
        cuts = list(zip(now.sequences, map(data.draw, choices), strict=True))
        if any(n and self.first_needed(n) < s.freed for s, n in cuts):
            assert any(0 < n < s.length - s.newest for s, n in cuts)
            with pytest.raises(ValueError, match="freed"):
                now.cache.truncate([n for _, n in cuts])
            return
        now.cache.truncate([n for _, n in cuts])
        now.sequences = [Sequence(s.k[:, :n], s.v[:, :n], 0, n and s.freed) for s, n in cuts]
        now.appended = None

    @rule(data=st.data())
    def reorder(self, data):
        index = st.integers(-1, len(self.now.sequences) - 1)
        indices = data.draw(st.lists(index, min_size=1, max_size=4))
        self.now.cache.reorder(indices)
        self.now.sequences = [self.now.sequences[i] for i in indices]

    @rule(clone=st.sampled_from(CLONES))
    def fork(self, clone):
        now = self.now
        self.models = [Model(clone(now.cache), list(now.sequences), now.appended), *self.models[:2]]

    @precondition(lambda self: len(self.models) > 1)
    @rule(keep=st.booleans())
    def turn_to_another(self, keep):
        self.models = self.models[1:] + self.models[:keep]

    def compare(self, L, real_rows, offsets, **options):
        q = self.random(HEADS, L, self.D)
        results = {target: self.now.cache.attend(q, **options) for target in each_target()}
        own = {"causal": True} | options
        if self.window:
            left, right = options.get("window", (self.window, None))
            own["window"] = (min(left, self.window - 1), right)
        for b, s in enumerate(self.now.sequences):
            dense = Dense(q[b, :, : real_rows[b]], s.k, s.v, **own | {"q_offset": offsets[b]})
            for target, out in results.items():
                error = dense.out_error(target) + ARITHMETIC.get(self.name, 0)
                assert_within(out[b, :, : real_rows[b]], dense.out, error)
                assert (out[b, :, real_rows[b] :] == 0).all()

    @precondition(lambda self: self.now.appended is not None)
    @rule(options=st.sampled_from(OPTIONS))
    def attend_for_the_newest_tokens(self, options):
        newest = [s.newest for s in self.now.sequences]
        offsets = [s.length - s.newest for s in self.now.sequences]
        self.compare(self.now.appended, newest, offsets, **options)

    @rule(L=st.integers(1, 12), options=st.sampled_from(OPTIONS), data=st.data())
    def attend_at_given_positions(self, L, options, data):
        L += self.now.appended == L
        offsets = [
            data.draw(st.integers(s.freed + self.window - 1 if s.freed else -2, s.length))
            for s in self.now.sequences
        ]
        self.compare(L, [L] * len(offsets), offsets, q_offset=offsets, **options)

    @invariant()
    def every_cache_holds_its_tokens(self):
        for model in self.models:
            assert model.cache.lengths.tolist() == [s.length for s in model.sequences]
            for name, got in zip("kv", model.cache.read(), strict=True):
                want = np.zeros_like(got)
                for b, s in enumerate(model.sequences):
                    want[b, :, s.freed : s.length] = getattr(s, name)[:, s.freed :]
                assert got.dtype == self.dtype and np.array_equal(got, want)

    @invariant()
    def every_page_is_in_use(self):
        in_use = {
            page.address
            for model in self.models
            for own in _core.pages_of(model.cache._cell.contents)
            for page in own
        }
        assert _core.live_pages() - self.pages_before <= len(in_use)

    def teardown(self):
        self.models = []


TestCache = CacheMachine.TestCase
TestCache.settings = settings(max_examples=settings.default.max_examples, stateful_step_count=25)
