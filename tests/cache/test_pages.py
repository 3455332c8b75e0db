"""What pages are for: memory that follows the tokens, forks, sliding windows and packed calls."""

import copy
import threading

import numpy as np
import pytest
from children import isolated, linux_only, status
from oracle import Dense
from support import F32, assert_same, assert_within, inputs, normal

import fastattn
from fastattn import KVCache, _core

PAGE = _core.PAGE_TOKENS
some_types = pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int4"])


def holding(n, dtype="float32", *, batch=1, **keywords):
    cache = KVCache(batch, 2, 8, dtype=dtype, **keywords)
    grow(cache, n)
    return cache


def grow(cache, n, seed=0):
    k, v = normal(2, len(cache.lengths), 2, n, 8, seed=seed)
    cache.append(k, v)


def addresses(cache):
    return [[page.address for page in own] for own in _core.pages_of(cache._cell.contents)]


def test_nbytes_follows_the_tokens_and_not_the_capacity():
    page = PAGE * 2 * (8 + 8) * 4
    cache = KVCache(3, 2, 8, capacity=10**9)
    assert cache.nbytes == 0
    cache.append(*normal(2, 3, 2, 10 * PAGE, 8), [10 * PAGE, 1, 0])
    assert cache.nbytes == 11 * page
    before = _core.live_pages()
    cache.truncate([PAGE + 1, 0, 0])
    assert (cache.nbytes, before - _core.live_pages()) == (2 * page, 9)


@linux_only
@isolated
def test_one_long_sequence_does_not_size_the_others():
    x, before = np.broadcast_to(F32.type(1), (64, 8, 8192, 64)), status("VmRSS")
    cache = KVCache(64, 8, 64)
    cache.append(x, x, [8192] + [16] * 63)
    cache.append(x[:, :, :1], x[:, :, :1])
    assert 36e6 < (status("VmRSS") - before) * 1024 < 80e6
    cache.truncate(0)
    assert (status("VmRSS") - before) * 1024 < 25e6


def test_growth_moves_no_page():
    cache = holding(PAGE + 3)
    for step in range(2 * PAGE):
        (before,) = addresses(cache)
        grow(cache, 1 + step % 3)
        assert addresses(cache)[0][: len(before)] == before


def test_rejected_drafts_move_no_page():
    cache = holding(PAGE + 3)
    before = addresses(cache)
    for _ in range(3):
        grow(cache, 4)
        cache.truncate(cache.lengths - 3)
    assert addresses(cache) == before


@some_types
def test_forks_share_every_page_that_they_do_not_write(dtype):
    cache = holding(20 * PAGE + 5, dtype)
    (prompt,), alone = addresses(cache), cache.nbytes
    cache.reorder([0] * 8)
    assert (cache.nbytes, addresses(copy.copy(cache))) == (alone, [prompt] * 8)
    grow(cache, 1)
    assert all(own[:-1] == prompt[:-1] for own in addresses(cache))
    assert len({own[-1] for own in addresses(cache)}) == 8


@some_types
@pytest.mark.parametrize("prompt", [5, PAGE, 3 * PAGE - 1])
def test_a_fork_is_as_if_alone(prompt, dtype):
    forks = holding(prompt, dtype)
    forks.reorder([0, 0, 0])
    steps = [normal(2, 3, 2, n, 8) for n in (1, 2, 70)]
    for k, v in steps:
        forks.append(k, v)
    for b in range(3):
        alone = holding(prompt, dtype)
        for k, v in steps:
            alone.append(k[b], v[b])
        assert_same([x[b] for x in forks.read()], [x[0] for x in alone.read()])


def test_reorder_and_truncate_admit_a_sequence():
    cache = holding(100)
    old = cache.read()
    cache.reorder([0, 0])
    cache.truncate([100, 0])
    k, v = normal(2, 2, 2, 7, 8)
    cache.append(k, v, [0, 7])
    assert_same([x[:1] for x in cache.read()], old)
    assert_same([x[1, :, :7] for x in cache.read()], [k[1], v[1]])
    assert not any(x[1, :, 7:].any() for x in cache.read())


@some_types
def test_copies_change_on_different_threads(dtype):
    q = normal(1, 4, 1, 8)

    def work(cache, seed):
        results = []
        for step in range(60):
            grow(cache, 1 + (seed + step) % 7, seed)
            if step % 5 == 0:
                cache = copy.copy(cache)
                cache.truncate(cache.lengths - 1 - seed)
            results.append(cache.attend(q, causal=False))
        return results

    base, got = holding(2 * PAGE + 9, dtype), {}
    before = base.read()
    threads = [
        threading.Thread(target=lambda i=i: got.update({i: work(copy.copy(base), i)}))
        for i in range(4)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for i in range(4):
        assert_same(got[i], work(holding(2 * PAGE + 9, dtype), i))
    assert_same(base.read(), before)


@some_types
def test_a_refused_append_leaves_those_that_share_its_pages(dtype):
    cache = holding(PAGE + 9, dtype)
    other, before = copy.copy(cache), cache.read()
    bad = np.full((1, 2, 300, 8), 7.0)
    bad[0, 1, -1, -1] = 1e300
    with pytest.raises(ValueError, match=r"^v holds"):
        cache.append(np.ones_like(bad), bad)
    assert_same([*cache.read(), *other.read()], [*before, *before])
    grow(other, 1)
    assert_same(cache.read(), before)


@some_types
def test_a_sequence_has_the_same_bits_beside_any_other(dtype):
    q, k, v = inputs(H=16, L=1, S=3000, D=16)
    results = []
    for neighbour in (1000, 3000, 1):
        cache = KVCache(2, 1, 16, dtype=dtype)
        cache.append(k, v, [1000, neighbour])
        results.append(cache.attend(q, causal=False)[0])
    assert_same(results[1:], results[:1] * 2)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_a_long_append_is_the_same_on_any_threads(dtype):
    """It takes several waves, and huge pages."""
    k = np.broadcast_to(normal(1, 1, 300 * PAGE + 1, 64), (1, 4, 300 * PAGE + 1, 64))
    before, results = fastattn.get_num_threads(), []
    try:
        for threads in (1, 3):
            fastattn.set_num_threads(threads)
            cache = KVCache(1, 4, 64, dtype=dtype)
            cache.append(k, k)
            results.append(cache.read())
    finally:
        fastattn.set_num_threads(before)
    for a, b in zip(*results, strict=True):
        assert np.array_equal(a, b)
        assert np.abs(a - k).max() <= (0.03 if dtype == "int8" else 0)


@pytest.mark.parametrize("W", [1, 2, PAGE, PAGE + 1, 100])
@pytest.mark.parametrize(
    "options", [{}, {"causal": False}, {"window": (5, 0)}, {"causal": False, "window": (None, 2)}]
)
def test_a_sliding_window_bounds_what_a_query_sees(W, options):
    q, k, v = inputs(L=400, S=400, D=8)
    cache = KVCache(2, 1, 8, sliding_window=W)
    left, right = options.get("window", (None, None))
    ours = {"causal": True} | options | {"window": (min(W - 1, left or W), right)}
    start = 0
    for n in (150, 1, 1, 40, 1, 127, 1, 79):
        new = np.s_[:, :, start : start + n]
        cache.append(k[new], v[new])
        start += n
        dense = Dense(q[new], k[:, :, :start], v[:, :, :start], **ours)
        assert_within(cache.attend(q[new], **options), dense.out, dense.out_error("generic"))
    assert (cache.sliding_window, cache.lengths.tolist()) == (W, [400, 400])


@some_types
def test_a_sliding_window_frees_pages(dtype):
    cache, whole = holding(1000, dtype, sliding_window=200), holding(1000, dtype)
    assert cache.nbytes == whole.nbytes  # the prompt's own queries see all of it
    for step in range(200):
        grow(cache, 1, step)
        grow(whole, 1, step)
        assert len(addresses(cache)[0]) <= 200 // PAGE + 2
    freed = 1000 // PAGE * PAGE
    assert_same([x[:, :, freed:] for x in cache.read()], [x[:, :, freed:] for x in whole.read()])
    assert not any(x[:, :, :freed].any() for x in cache.read())


def test_freed_tokens_cannot_be_asked_for():
    cache, q = holding(300, sliding_window=10), normal(1, 2, 2, 8)
    grow(cache, 500)
    with pytest.raises(ValueError, match=r"lengths.*freed.*265"):
        cache.truncate(264)
    for offset in (264, 0, -(2**63)):
        with pytest.raises(ValueError, match=r"q_offset.*freed"):
            cache.attend(q, q_offset=offset, causal=False)
    with pytest.raises(ValueError, match="q_offset is required"):
        cache.attend(q, causal=False)
    assert_same(cache.attend(q, q_offset=256, window=(0, 0))[:, :, 0], cache.read()[1][:, :, 256])
    cache.truncate(300)
    cache.truncate(265)
    assert cache.attend(q, q_offset=265).any()
    cache.truncate(0)
    grow(cache, 5)
    assert_same(cache.read(), holding(5).read())


@some_types
@pytest.mark.parametrize("window", [None, 50])
def test_packed_calls_are_the_padded_ones(dtype, window):
    q, k, v = (x.swapaxes(1, 2) for x in inputs(batch=(3,), H=4, Hkv=2, L=200, S=200, D=8, Dv=5))
    caches = [KVCache(3, 2, 8, value_dim=5, dtype=dtype, sliding_window=window) for _ in range(2)]
    for lengths in ([200, 0, 3], [1, 70, 1], [0, 0, 0], [1, 1, 1]):
        n = max(lengths)
        real = np.arange(200) < np.array(lengths)[:, None]
        caches[0].append(k[real], v[real], lengths, layout="packed")
        caches[1].append(k[:, :n], v[:, :n], lengths, layout="LHD")
        assert_same(caches[0].read(), caches[1].read())
        key_mask = normal(3, caches[0].lengths.max()) > -1
        options = {"alibi_slopes": normal(3, 4), "key_mask": key_mask, "return_lse": True}
        want = [x[real[:, :n]] for x in caches[0].attend(q[:, :n], layout="LHD", **options)]
        for cache in caches:
            for a, b in zip(cache.attend(q[real], layout="packed", **options), want, strict=True):
                assert (a.dtype, a.shape) == (b.dtype, b.shape)
                np.testing.assert_allclose(a, b, 1e-5, 0.05 if dtype == "int4" else 1e-3)


X = np.ones((5, 2, 8), F32)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("lengths", lambda cache: cache.append(X, X, layout="packed")),
        ("lengths", lambda cache: cache.append(X, X, [6, -1], layout="packed")),
        ("lengths", lambda cache: cache.append(X, X, [2, 2], layout="packed")),
        ("lengths", lambda cache: cache.append(X, X, [1, 2, 2], layout="packed")),
        ("k", lambda cache: cache.append(X[None], X, [2, 3], layout="packed")),
        ("v", lambda cache: cache.append(X, X[:4], [2, 3], layout="packed")),
        ("q", lambda cache: cache.attend(X[:4], layout="packed")),
        ("q", lambda cache: cache.attend(X[None], layout="packed")),
        ("mask", lambda cache: cache.attend(X, layout="packed", mask=np.ones(3, bool))),
        ("bias", lambda cache: cache.attend(X, layout="packed", bias=np.ones(3))),
        ("k", lambda cache: cache.append(X[None, :1], X[None, :1], [2, 3], layout="packed")),
        ("truncate", lambda cache: cache.truncate([2, 3]) or cache.attend(X, layout="packed")),
    ],
)
def test_a_bad_packed_call(name, call):
    cache = KVCache(2, 2, 8)
    cache.append(X, X, [2, 3], layout="packed")
    with pytest.raises(ValueError, match=rf"\b{name}\b"):
        call(cache)
    assert cache.lengths.tolist() == [2, 3]
