"""Generating through a KVCache equals one causal call on the whole sequence."""

import copy
import itertools
import pickle
import signal
import sys

import numpy as np
import pytest
from children import posix_only
from oracle import Dense
from support import (
    BF16,
    F16,
    F32,
    F64,
    TYPES,
    assert_same,
    assert_within,
    each_target,
    every_type,
    inputs,
    normal,
    options_for,
)
from views import VIEWS

import fastattn
from fastattn import KVCache

NAMES = ["scale", "mask", "key_mask", "bias", "window", "softcap", "alibi_slopes", "sinks"]
SCHEDULES = {"tokens": range(71), "chunks": [0, 33, 34, 34, 36, 39, 44, 53, 70]}


def generate(cache, q, k, v, cuts, **options):
    steps = []
    for a, b in itertools.pairwise(cuts):
        cache.append(k[:, :, a:b], v[:, :, a:b])
        parts = {"mask": np.s_[..., a:b, :b], "bias": np.s_[..., a:b, :b], "key_mask": np.s_[:, :b]}
        own = {name: x[parts[name]] if name in parts else x for name, x in options.items()}
        steps.append(cache.attend(q[:, :, a:b], **own))
    return np.concatenate(steps, axis=2)


def contents(cache, head_dim):
    """Return what a user can see of a cache: its lengths, and attention for a few queries."""
    q = normal(len(cache.lengths), 2, 3, head_dim)
    return [cache.lengths, cache.attend(q), cache.attend(q[:, :, :2], causal=False)]


def filled(dtype=F32, **keywords):
    """Return a cache of lengths [3, 2] whose last append had three tokens."""
    cache = KVCache(2, 2, 4, dtype=dtype, **keywords)
    cache.append(normal(2, 2, 3, 4), normal(2, 2, 3, 4, seed=1), [3, 2])
    return cache


@every_type
@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("names", [(), *([name] for name in NAMES), NAMES], ids="+".join)
def test_generation_equals_one_causal_call(names, schedule, dtype):
    q, k, v = inputs(dtype=dtype, H=4, Hkv=2, L=70, S=70, D=9, Dv=5)
    options = options_for(names, q, k)
    dense = Dense(q, k, v, causal=True, **options)
    for target in each_target():
        cache = KVCache(2, 2, 9, value_dim=5, dtype=dtype)
        got = generate(cache, q, k, v, SCHEDULES[schedule], **options)
        assert got.dtype == dtype
        assert_within(got, dense.out, dense.out_error(target), f"on {target}")


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("prompt", [509, 2045])
def test_float32_queries_across_a_chunk_boundary(prompt, dtype, target):
    q, k, v = inputs(H=4, L=6, S=prompt + 6, D=8)
    cache = KVCache(2, 1, 8, dtype=dtype)
    cache.append(k[:, :, :prompt], v[:, :, :prompt])
    got = generate(cache, q, k[:, :, prompt:], v[:, :, prompt:], range(7), sinks=5.0)
    dense = Dense(q, k.astype(dtype), v.astype(dtype), causal=True, sinks=5.0)
    assert got.dtype == F32
    assert_within(got, dense.out, dense.out_error(target))


@every_type
@pytest.mark.parametrize("n", [3, 40])
def test_a_padded_batch(n, dtype, target):
    q, k, v = inputs(dtype=dtype, batch=(3,), L=n + 1, S=n + 1, D=6)
    lengths = np.array([n, 2, 0])
    real = (np.arange(n) < lengths[:, None])[:, None, :, None]
    cache = KVCache(3, 1, 6, dtype=dtype)
    padded = [np.where(real, x[:, :, :n], dtype.type(np.nan)) for x in (q, k, v)]
    cache.append(*padded[1:], lengths)
    prefill, lse = cache.attend(padded[0], sinks=1.0, return_lse=True)
    cache.append(k[:, :, n:], v[:, :, n:])
    step = cache.attend(q[:, :, n:], sinks=1.0)
    assert_same(cache.lengths, lengths + 1)
    assert not np.isnan(lse).any()
    for b, length in enumerate(lengths):
        dense = Dense(*(x[b][:, [*range(length), n]] for x in (q, k, v)), causal=True, sinks=1.0)
        got = np.concatenate([prefill[b, :, :length], step[b]], axis=1)
        assert_within(got, dense.out, dense.out_error(target))
        assert (prefill[b, :, length:] == 0).all()


def test_attend_takes_the_options_of_attention():
    q, k, v = (x.swapaxes(1, 2) for x in inputs(L=5, S=5))
    cache = KVCache(2, 1, 20)
    cache.append(k, v, layout="LHD")
    for options in ({"causal": False}, {"q_offset": [1, -1]}, {"dropout": 0.5, "seed": 3}):
        options |= {"layout": "LHD", "return_lse": True, "threads": 2}
        want = fastattn.attention(q, k, v, **{"causal": True} | options)
        out = np.empty(q.shape, F32)
        got = cache.attend(q, out=out, **options)
        assert got[0] is out
        assert_same(got, want)


@pytest.mark.parametrize(("given", "dtype"), list(itertools.product(TYPES, TYPES)), ids=str)
def test_append_rounds_to_the_caches_type(given, dtype, target):
    v = (normal(8, 1, 1, 101, dtype=F32) * np.logspace(-7, 4, 101, dtype=F32)).astype(given)
    cache = KVCache(8, 1, 1, value_dim=101, dtype=dtype)
    cache.append(np.zeros((8, 1, 1, 1), given), v)
    assert_same(cache.attend(np.zeros((8, 1, 1, 1))), v.astype(F32).astype(dtype).astype(F64))


@pytest.mark.parametrize("view", VIEWS)
def test_append_copies_from_any_strides(view):
    q, k, v = inputs(Hkv=2, L=9, S=9)
    cache, given = KVCache(2, 2, 20), [VIEWS[view](x) for x in (k, v)]
    cache.append(*given)
    for x in given:
        x.flags.writeable = True
        x[...] = np.nan
    assert_same(cache.attend(q), fastattn.attention(q, k, v, causal=True))


@pytest.mark.parametrize(
    ("batch", "leading"), [(1, ()), (1, (2,)), (1, (3, 2)), (2, (2,)), (2, (1, 2)), (2, (3, 2, 2))]
)
def test_queries_broadcast_against_the_cache(batch, leading):
    q, k, v = normal(*leading, 2, 5), normal(batch, 1, 70, 5), normal(batch, 1, 70, 3)
    cache, lengths = KVCache(batch, 1, 5, value_dim=3), np.array([70, 9])[:batch]
    cache.append(k, v, lengths)
    dense = Dense(q, k, v, kv_lengths=lengths)
    assert_within(cache.attend(q, causal=False), dense.out, dense.out_error("generic"))


@pytest.mark.parametrize(("batch", "heads"), [(0, 2), (2, 0)])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_cache_without_sequences_or_heads(batch, heads, dtype):
    cache, x = KVCache(batch, heads, 4, dtype=dtype), normal(batch, heads, 200, 4)
    cache.append(x, x)
    cache = pickle.loads(pickle.dumps(cache))
    assert cache.attend(x).shape == x.shape
    assert cache.read()[0].shape == (batch, heads, 200 if batch else 0, 4)
    assert cache.nbytes == 0


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float64", "int8", "int4"])
def test_a_dtype_is_known_by_its_name(name):
    cache = KVCache(1, 1, 4, dtype=name)
    assert (cache.dtype, cache.sliding_window) == (name, None)
    if name != "int4":
        assert KVCache(1, 1, 4, dtype=np.dtype(name)).dtype == name
    for member in ("dtype", "nbytes", "sliding_window"):
        with pytest.raises(AttributeError):
            setattr(cache, member, getattr(cache, member))


def test_a_dtype_may_be_pytorchs():
    torch = pytest.importorskip("torch")
    for name in ("float32", "float16", "bfloat16", "float64", "int8"):
        assert KVCache(1, 1, 4, dtype=getattr(torch, name)).dtype == name
    with pytest.raises(TypeError, match="dtype"):
        KVCache(1, 1, 4, dtype=torch.int32)


def test_an_empty_cache():
    cache = KVCache(2, 1, 4, value_dim=3)
    assert_same(cache.lengths, np.zeros(2, np.int64))
    assert_same(cache.attend(normal(2, 2, 5, 4), causal=False), np.zeros((2, 2, 5, 3), F32))


def test_no_array_is_shared_with_the_caller():
    cache, lengths, indices = KVCache(2, 2, 4), np.array([3, 2]), np.array([0, 1])
    cache.append(normal(2, 2, 3, 4), normal(2, 2, 3, 4, seed=1), lengths)
    cache.reorder(indices)
    lengths[:] = indices[:] = cache.lengths[:] = 0
    assert_same(contents(cache, 4), contents(filled(), 4))
    lengths[:] = 1
    cache.truncate(lengths)
    lengths[:] = 2
    assert cache.lengths.tolist() == [1, 1]


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_is_independent(clone):
    cache = filled(capacity=50)
    other = clone(cache)
    assert_same(contents(other, 4), contents(cache, 4))
    other.truncate(0)
    other.append(normal(2, 2, 5, 4), normal(2, 2, 5, 4))
    assert_same(contents(cache, 4), contents(filled(), 4))


@pytest.mark.parametrize("L", [1, 20])
def test_truncated_tokens_leave_no_trace(L, target):
    q, k, v = inputs(L=L, S=100, D=5)
    cache = KVCache(2, 1, 5)
    cache.append(k, v, [100, 30])
    want = cache.attend(q, causal=False)
    cache.append(np.full_like(k, np.nan), np.full_like(v, np.inf))
    cache.truncate([100, 30])
    assert_same(cache.attend(q, causal=False), want)


@pytest.mark.parametrize(
    "options", [{}, {"causal": False, "window": (1, 1)}, {"causal": False, "alibi_slopes": 1.0}]
)
def test_positions_are_never_guessed(options):
    cache, q = filled(), normal(2, 2, 3, 4)
    with pytest.raises(ValueError, match="q_offset"):
        cache.attend(q[:, :, :1], **options)
    cache.truncate(2)
    with pytest.raises(ValueError, match="q_offset"):
        cache.attend(q, **options)
    assert cache.attend(q, q_offset=0, **options).shape == q.shape


@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize(
    ("dtype", "given", "largest", "too_large"),
    [(F16, F32, 65519, 65520), (F16, BF16, 65280, -65536), (F16, F64, -65519.999, 1e300),
     (BF16, F32, 3.39e38, 3.4e38), (F32, F64, 3.4e38, -3.5e38)],
    ids=str,
)  # fmt: skip
def test_overflow_is_an_error(dtype, given, largest, too_large, name, target):
    cache = filled(dtype)
    before = contents(cache, 4)
    arrays = {"k": np.zeros((2, 2, 9, 4), given), "v": np.zeros((2, 2, 9, 4), given)}
    arrays[name][1, 1, 8, 3] = too_large
    with pytest.raises(ValueError, match=rf"\b{name}\b.*{dtype.name}"):
        cache.append(**arrays)
    assert_same(contents(cache, 4), before)

    cache.append(**arrays, lengths=[9, 8])
    for allowed in (largest, np.inf, np.nan):
        arrays[name][1, 1, 8, 3] = allowed
        cache.append(**arrays)
    assert cache.lengths.tolist() == [39, 37]


X = normal(2, 2, 5, 4)
REFUSED = {
    "k": [
        lambda cache, k=k: cache.append(k, X)
        for k in (X[..., :3], X[:, :1], X[[0, 1, 1]], X[0, 0], X.astype(complex), None)
    ],
    "v": [
        lambda cache, v=v: cache.append(X, v)
        for v in (X[..., :3], X[:, :1], X[:, :, :4], X[:, :, :1], "text")
    ],
    "lengths": [
        *(lambda cache, n=n: cache.append(X, X, n) for n in ([5, 6], [-1, 0], [1] * 3, [1.0, 2.0])),
        *(lambda cache, n=n: cache.truncate(n) for n in (3, [3, 3], -1, [1] * 3, 0.5, None, 2**70)),
    ],
    "layout": [
        lambda cache: cache.append(X, X, layout="BSHD"),
        lambda cache: cache.attend(X, causal=False, layout="BSHD"),
    ],
    "precision": [lambda cache: cache.attend(X, causal=False, precision="best")],
    "indices": [
        lambda cache, i=i: cache.reorder(i)
        for i in ([0, 2], [-3], [0.0], [[0, 1]], [True, False], None, 0, [2**70])
    ],
    "kv_lengths": [lambda cache: cache.attend(X, causal=False, kv_lengths=1)],
    "q": [lambda cache, q=q: cache.attend(q, causal=False) for q in (X[..., :3], X[:, :1], None)],
    "mask": [lambda cache: cache.attend(X[:, :, :3], mask=np.ones(4, bool))],
}


@pytest.mark.parametrize(
    ("name", "number"), [(name, i) for name, bad in REFUSED.items() for i in range(len(bad))]
)
def test_a_refused_call_changes_nothing(name, number):
    cache = filled(capacity=3)
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        REFUSED[name][number](cache)
    assert_same(contents(cache, 4), contents(filled(), 4))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *itertools.product(
            ["batch", "kv_heads", "head_dim", "value_dim", "capacity", "sliding_window"],
            [-1, 1.5, "2"],
        ),
        ("sliding_window", 0),
        *itertools.product(["head_dim", "value_dim"], [0, 2**21, 2**70]),
        *itertools.product(
            ["dtype"], ["int16", "uint8", None, "complex64", "half precision", ">f4", 3]
        ),
    ],
)
def test_a_bad_constructor_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        KVCache(**{"batch": 1, "kv_heads": 1, "head_dim": 4, name: value})


def interrupted_at(line, call):
    """Raise KeyboardInterrupt before the package's `line`-th line. False if there are fewer."""
    lines = itertools.count()

    def trace(frame, event, _):
        ours = frame.f_globals.get("__name__", "").startswith("fastattn")
        if ours and event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize(
    "change",
    [
        lambda cache: cache.append(X, X, [1, 5]),
        lambda cache: cache.append(*[normal(2, 2, 600, 4)] * 2),
        lambda cache: cache.truncate(1),
        lambda cache: cache.reorder([1, 1, 0]),
        lambda cache: cache.reorder([1, 0]),
    ],
    ids=["append", "grow", "truncate", "widen", "swap"],
)
def test_an_interruption_at_any_line_changes_nothing(change):
    want = contents(filled(), 4)
    for line in itertools.count():
        cache = filled(capacity=8)
        if not interrupted_at(line, lambda cache=cache: change(cache)):
            break
        assert_same(contents(cache, 4), want)
    assert line > 0


@posix_only
def test_a_signal_during_a_long_append_changes_nothing():
    cache, x = filled(), np.broadcast_to(np.float16(1), (2, 2, 2**24, 4))
    before = signal.signal(signal.SIGPROF, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_PROF, 0.01)
            cache.append(x, x)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)
    assert_same(contents(cache, 4), contents(filled(), 4))


def test_more_tokens_than_memory_change_nothing():
    cache, x = filled(), np.broadcast_to(np.float32(1), (2, 2, 2**50, 4))
    with pytest.raises(MemoryError):
        cache.append(x, x)
    assert_same(contents(cache, 4), contents(filled(), 4))


@pytest.mark.parametrize("queries", [2, 3, 4])
def test_a_call_that_gives_q_offset_has_no_padding_rows(queries):
    q, k, v = inputs(L=queries, S=3)
    cache = fastattn.KVCache(2, 1, 20)
    cache.append(k, v, lengths=[3, 1])
    for causal in (False, True):
        dense = Dense(q, k, v, causal=causal, q_offset=0, kv_lengths=[3, 1])
        got = cache.attend(q, causal=causal, q_offset=0)
        assert_within(got, dense.out, dense.out_error("generic"))


@pytest.mark.parametrize("dtype", ["float32", "int4"])
@pytest.mark.parametrize(
    "shape", [(100_000, 800, 1000), (100_000, 8000, 30), (1, 2**20, 16_000)], ids=str
)
def test_an_append_that_cannot_fit_fails_at_once(shape, dtype):
    x = np.broadcast_to(np.float32(1), (*shape, 2**12))
    cache = fastattn.KVCache(*shape[:2], 2**12, dtype=dtype)
    with pytest.raises(MemoryError):
        cache.append(x, x)
    assert not cache.lengths.any()
