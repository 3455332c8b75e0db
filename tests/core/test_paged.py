"""attention_paged gives the bits of the same keys in plain arrays, wherever its pages lie."""

import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    F16,
    F32,
    OPTIONS,
    TYPES,
    assert_same,
    each_target,
    every_path,
    every_type,
    inputs,
    normal,
    options_for,
    peak_allocation,
)
from views import stored_as

import fastattn
from fastattn import attention_paged, reference

# Orders in memory of the axes (pages, heads, tokens, features).
ORDERS = [(0, 1, 2, 3), (0, 2, 1, 3), (0, 1, 3, 2), (3, 2, 1, 0), (1, 0, 2, 3)]


def paginate(k, v, lengths, P, seed=0):
    """Scatter (B, Hkv, S, D) arrays over pages. What no key needs is NaN, or out of range."""
    B, Hkv, S, _ = k.shape
    width = -(-S // P)
    table = np.random.default_rng(seed).permutation(B * width + 2)[: B * width].reshape(B, width)
    pages = [np.full((B * width + 2, Hkv, P, x.shape[3]), np.nan, x.dtype) for x in (k, v)]
    for b, length in enumerate(lengths):
        j = np.arange(length)
        for to, x in zip(pages, (k, v), strict=True):
            to[table[b, j // P], :, j % P] = x[b, :, :length].swapaxes(0, 1)
        table[b, -(-length // P) :] = -(2**62)
    return *pages, table, np.array(lengths)


def plain(q, k, v, lengths, **options):
    lengths = np.array(lengths)
    options.setdefault("q_offset", lengths - q.shape[2])
    return fastattn.attention(q, k, v, kv_lengths=lengths, return_lse=True, **options)


def test_the_definition(target):
    q, k, v = inputs(L=3, S=50, H=4, Hkv=2, D=16, Dv=24)
    got = attention_paged(q, *paginate(k, v, [50, 17], 16), causal=True)
    for b, length in enumerate([50, 17]):
        want = reference.attention(q[b], k[b, :, :length], v[b, :, :length], causal=True)
        np.testing.assert_allclose(got[b], want, atol=2e-6)


@every_path
@pytest.mark.parametrize("name", [name for name in OPTIONS if name != "kv_lengths"])
def test_every_option(path, name):
    q, k, v = inputs(path, H=4, Hkv=2, D=16)
    lengths, options = [k.shape[2], k.shape[2] - 37], options_for([name], q, k)
    pages = paginate(k, v, lengths, 16)
    for _ in each_target():
        got = attention_paged(q, *pages, return_lse=True, **options)
        assert_same(got, plain(q, k, v, lengths, **options))


@given(st.data())
def test_any_pages_give_the_bits_of_plain_arrays(data):
    def draw(*choices):
        return data.draw(st.sampled_from(choices))

    lengths = data.draw(st.lists(st.integers(0, 300) | st.just(700), min_size=1, max_size=3))
    Hkv, D, Dv = draw(1, 2, 9), draw(1, 3, 8, 20, 64), draw(1, 4, 16, 23, 64)
    sizes = {"H": Hkv * draw(1, 2, 3, 7), "Hkv": Hkv, "L": draw(1, 1, 2, 30), "D": D, "Dv": Dv}
    q, k, v = inputs(dtype=draw(*TYPES), batch=(len(lengths),), S=max(*lengths, 1), **sizes)
    options = draw({}, {"causal": True}, {"window": (141, 0)})
    k_pages, v_pages, *rest = paginate(k, v, lengths, draw(1, 3, 8, 16, 20, 64, 200))
    k_pages, v_pages = stored_as(k_pages, draw(*ORDERS)), stored_as(v_pages, draw(*ORDERS))
    threads = draw(1, 3)
    for _ in each_target():
        got = attention_paged(
            q, k_pages, v_pages, *rest, return_lse=True, threads=threads, **options
        )
        assert_same(got, plain(q, k, v, lengths, **options))


@every_path
@every_type
def test_tokens_first(path, dtype):
    q, k, v = inputs(path, dtype, H=6, Hkv=3, D=32)
    lengths = [k.shape[2] - 5, k.shape[2]]
    *pages, table, _ = paginate(k, v, lengths, 16)
    arrays = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in (q, *pages)]
    got = attention_paged(*arrays, table, lengths, causal=True, layout="LHD", return_lse=True)
    assert_same([x.swapaxes(1, 2) for x in got], plain(q, k, v, lengths, causal=True))


@pytest.mark.parametrize("layout", ["HLD", "LHD"])
def test_packed_queries_mix_prompts_with_single_tokens(layout, target):
    counts, lengths = [1, 40, 0, 3, 2], [700, 40, 9, 130, 0]
    _, k, v = inputs(batch=(5,), S=700, Hkv=2, D=16)
    q, starts = normal(sum(counts), 4, 16), np.cumsum([0, *counts])
    *pages, table, _ = paginate(k, v, lengths, 16)
    if layout == "LHD":
        pages = [np.ascontiguousarray(x.swapaxes(1, 2)) for x in pages]
    options = {"causal": True, "sinks": normal(4), "return_lse": True}
    got = attention_paged(q, *pages, table, lengths, cu_seqlens_q=starts, layout=layout, **options)
    k, v = (
        np.concatenate([x[b, :, :n].swapaxes(0, 1) for b, n in enumerate(lengths)]) for x in (k, v)
    )
    assert_same(
        got, fastattn.attention_varlen(q, k, v, starts, np.cumsum([0, *lengths]), **options)
    )


@pytest.mark.parametrize("precision", ["high", "low"])
def test_a_lower_precision_is_that_of_plain_arrays(precision, target):
    q, k, v = inputs(L=300, S=600, D=64)
    got = attention_paged(q, *paginate(k, v, [600, 411], 16), precision=precision, return_lse=True)
    assert_same(got, plain(q, k, v, [600, 411], precision=precision))


def test_sequences_share_pages_of_mixed_types():
    q, k_pages, v_pages = normal(3, 2, 1, 8), normal(4, 1, 4, 8, dtype=F16), normal(4, 1, 4, 8)
    v_pages, table = v_pages.astype(BF16)[::-1], np.array([[0, 1, 2], [0, 1, 3], [2, 2, 2]], "u1")
    k, v = (x[table].swapaxes(1, 2).reshape(3, 1, 12, 8) for x in (k_pages, v_pages))
    assert_same(attention_paged(q, k_pages, v_pages, table, 11), plain(q, k, v, [11] * 3)[0])


def test_nothing_to_attend_to():
    q, none = normal(2, 2, 1, 8), np.zeros((0, 1, 4, 8), F32)
    out, lse = attention_paged(q, none, none, np.zeros((2, 0), int), [0, 0], return_lse=True)
    assert out.shape == q.shape and not out.any() and (lse == -np.inf).all()
    assert attention_paged(q[:0], none, none, np.zeros((0, 3), int), []).shape == (0, 2, 1, 8)


def test_pages_are_not_copied():
    q, pages, table = normal(1, 2, 1, 64), normal(256, 2, 16, 64), np.arange(256)[None]
    assert peak_allocation(lambda: attention_paged(q, pages, pages, table, [4096])) < 20_000


def test_a_table_that_changes_during_calls_is_refused_or_used_as_it_was():
    q, k, v = inputs(L=1, S=2000, D=16)
    k_pages, v_pages, table, lengths = paginate(k, v, [2000, 2000], 16)
    want, entry = attention_paged(q, k_pages, v_pages, table, lengths), table[1, -1]
    finished = threading.Event()

    def spoil():
        while not finished.is_set():
            table[1, -1], lengths[0] = 2**40, 2**40
            finished.wait(1e-5)
            table[1, -1], lengths[0] = entry, 2000
            finished.wait(1e-5)

    thread = threading.Thread(target=spoil)
    thread.start()
    try:
        served = 0
        while served < 30:
            try:
                assert_same(attention_paged(q, k_pages, v_pages, table, lengths), want)
                served += 1
            except ValueError as error:
                assert "page_table" in str(error)
    finally:
        finished.set()
        thread.join()


PAGES = np.zeros((5, 2, 4, 8), F32)
GOOD = {
    "q": np.zeros((2, 4, 1, 8), F32),
    "k_pages": PAGES,
    "v_pages": PAGES,
    "page_table": [[0, 1], [4, -1]],
    "kv_lengths": [8, 4],
}
PACKED = {"q": np.zeros((3, 4, 8), F32), "cu_seqlens_q": [0, 1, 3]}


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"page_table": [[0, 5], [4, 0]]}, ValueError, r"page_table\[0, 1\] is 5.* 5 pages"),
        ({"kv_lengths": [8, 5]}, ValueError, r"page_table\[1, 1\] is -1"),
        ({"page_table": np.full((2, 2), 2**64 - 1, "u8")}, ValueError, "page_table"),
        ({"kv_lengths": [9, 4]}, ValueError, "page_table has shape.*3 columns.*kv_lengths"),
        ({"kv_lengths": [2**63 - 1, 4]}, ValueError, "page_table has shape"),
        ({"kv_lengths": [8, -1]}, ValueError, "kv_lengths holds -1"),
        ({"kv_lengths": [8, 4, 4]}, ValueError, "kv_lengths has shape"),
        ({"kv_lengths": [8.0, 4.0]}, TypeError, "kv_lengths must hold integers"),
        ({"kv_lengths": None}, TypeError, "kv_lengths"),
        ({"page_table": np.zeros((2, 2))}, TypeError, "page_table must hold integers"),
        ({"page_table": [0, 1]}, ValueError, "page_table has shape"),
        ({"page_table": [[0, 1]]}, ValueError, "page_table has shape"),
        ({"k_pages": PAGES[0]}, ValueError, "k_pages has shape"),
        ({"k_pages": PAGES[:, :, :0]}, ValueError, "P at least 1"),
        ({"v_pages": PAGES[:4]}, ValueError, "k_pages has shape.*v_pages has shape"),
        ({"v_pages": PAGES.astype("i1")}, TypeError, "v_pages is int8"),
        ({"q": np.zeros((2, 3, 1, 8), F32)}, ValueError, "q has shape.*k_pages"),
        ({"q": np.zeros((2, 4, 1, 7), F32)}, ValueError, "q has shape.*k_pages"),
        ({"q": PACKED["q"]}, ValueError, "cu_seqlens_q"),
        ({"cu_seqlens_q": [0, 1, 2]}, ValueError, "q has shape"),
        ({**PACKED, "cu_seqlens_q": [0, 3]}, ValueError, "cu_seqlens_q"),
        ({**PACKED, "cu_seqlens_q": [0, 4, 3]}, ValueError, "cu_seqlens_q falls"),
        ({**PACKED, "mask": np.ones(8, bool)}, ValueError, "mask needs a 4-D q"),
        ({**PACKED, "key_mask": np.ones(8, bool)}, ValueError, "key_mask needs a 4-D q"),
        ({**PACKED, "bias": np.ones(8)}, ValueError, "bias needs a 4-D q"),
        ({"mask": np.ones(7, bool)}, ValueError, "mask has shape"),
        ({"layout": "NHD"}, ValueError, "layout"),
        ({"precision": "medium"}, ValueError, "precision"),
        ({"out": PAGES.reshape(-1)[:64].reshape(2, 4, 1, 8)}, ValueError, "overlaps k_pages"),
    ],
)
def test_bad_arguments(change, error, words):
    attention_paged(**GOOD)
    with pytest.raises(error, match=words):
        attention_paged(**{**GOOD, **change})
