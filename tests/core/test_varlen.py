"""Packed batches equal one call for each sequence."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracle import Dense
from support import (
    F32,
    TYPES,
    assert_same,
    assert_within,
    each_target,
    every_pair,
    every_type,
    normal,
)
from views import VIEWS

import fastattn
from fastattn import reference

CHOICES = {
    "causal": True,
    "scale": -0.4,
    "window": (20, 3),
    "q_offset": 2,
    "softcap": 1.5,
    "alibi_slopes": np.array([0.3, 0.1, 0.03, 0.0]),
    "sinks": np.array([0.0, 1.0, 2.0, 3.0]),
}


def starts(lengths):
    return np.cumsum([0, *lengths])


def packed(q_lengths, k_lengths, dtype=F32):
    L, S = sum(q_lengths), sum(k_lengths)
    return [normal(*shape, dtype=dtype) for shape in [(L, 4, 9), (S, 2, 9), (S, 2, 6)]]


def check_packed(q, k, v, q_lengths, k_lengths, per_sequence=None, **options):
    cu_q, cu_k, per_sequence = starts(q_lengths), starts(k_lengths), per_sequence or {}
    got = {
        target: fastattn.attention_varlen(
            q, k, v, cu_q, cu_k, return_lse=True, **options, **per_sequence
        )
        for target in each_target()
    }
    for out, lse in got.values():
        assert (out.shape, out.dtype.name, lse.shape) == ((len(q), 4, 6), q.dtype.name, (len(q), 4))
    for b in range(len(q_lengths)):
        rows, keys = slice(*cu_q[b : b + 2]), slice(*cu_k[b : b + 2])
        own = {"layout": "LHD"} | options | {name: x[b] for name, x in per_sequence.items()}
        dense = Dense(q[rows], k[keys], v[keys], **own)
        want, want_lse = reference.attention(q[rows], k[keys], v[keys], return_lse=True, **own)
        for target, (out, lse) in got.items():
            assert_within(out[rows], want, dense.out_error(target), f"sequence {b} on {target}")
            assert_within(lse[rows], want_lse, dense.lse_error(target), f"lse {b} on {target}")


@every_pair(CHOICES)
def test_every_pair_of_options(pair):
    lengths = [0, 40, 1, 0, 3, 9, 5, 0], [0, 70, 140, 6, 3, 2, 0, 0]
    check_packed(*packed(*lengths), *lengths, **{name: CHOICES[name] for name in pair})


@every_type
@pytest.mark.parametrize(
    "lengths", [([70, 2, 0, 130], [70, 2, 0, 130]), ([1, 2, 1], [4500, 17, 2100])], ids=str
)
def test_prefill_and_decode_in_every_type(lengths, dtype):
    check_packed(*packed(*lengths, dtype), *lengths, causal=True, sinks=CHOICES["sinks"])


def test_options_for_each_sequence():
    lengths = [30, 2, 11], [30, 50, 4]
    own = {"q_offset": np.array([-3, 20, 0]), "sinks": normal(3, 4), "alibi_slopes": normal(3, 4)}
    check_packed(*packed(*lengths), *lengths, own, causal=True)


@given(
    st.lists(st.tuples(st.integers(0, 4) | st.integers(0, 70), st.integers(0, 150)), max_size=4),
    st.sampled_from(TYPES),
    st.sampled_from(list(VIEWS)),
    st.sets(st.sampled_from(list(CHOICES))),
)
def test_any_lengths(pairs, dtype, view, names):
    lengths = [L for L, _ in pairs], [S for _, S in pairs]
    arrays = map(VIEWS[view], packed(*lengths, dtype))
    check_packed(*arrays, *lengths, **{name: CHOICES[name] for name in names})


@pytest.mark.parametrize("kind", [list, np.int32, np.uint16, np.int64])
def test_the_keys_boundaries_default_to_the_queries(kind):
    q, k, v = packed([5, 30], [5, 30])
    cu = [0, 5, 35] if kind is list else np.array([0, 0, 5, 5, 35], kind)[::2]
    want = fastattn.attention_varlen(q, k, v, [0, 5, 35], [0, 5, 35])
    assert_same(fastattn.attention_varlen(q, k, v, cu), want)


@pytest.mark.parametrize("L", [2, 30])
def test_dropout_numbers_sequences_as_a_batch(L, target):
    q, k, v = packed([L] * 3, [50] * 3)
    out = fastattn.attention_varlen(q, k, v, starts([L] * 3), starts([50] * 3), dropout=0.5, seed=4)
    dense = Dense(
        *(x.reshape(3, -1, *x.shape[1:]) for x in (q, k, v)), layout="LHD", dropout=0.5, seed=4
    )
    assert_within(out.reshape(dense.out.shape), dense.out, dense.out_error(target))


def test_out():
    q, k, v = packed([5, 30], [5, 30])
    out = np.full((35, 4, 12), np.nan, F32)[..., ::2]
    assert fastattn.attention_varlen(q, k, v, [0, 5, 35], out=out) is out
    assert_same(out, fastattn.attention_varlen(q, k, v, [0, 5, 35]))


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize(
    "bad",
    [[0, 7, 5, 10], [1, 4, 6, 10], [0, 4, 6, 11], [0, 4, 6, 9], [0, -1, 6, 10], [], [[0, 10]], 10],
    ids=str,
)
def test_broken_boundaries(bad, name):
    good = {"cu_seqlens_q": [0, 4, 6, 10], "cu_seqlens_k": [0, 4, 6, 10]}
    with pytest.raises(ValueError, match=name):
        fastattn.attention_varlen(*packed([10], [10]), **good | {name: np.array(bad, int)})


Q, K, V = packed([10], [10])


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"cu_seqlens_q": [0.0, 4.5, 10.0]}, TypeError, "cu_seqlens_q"),
        # These two fall only before they wrap.
        ({"cu_seqlens_q": np.uint8([0, 7, 5, 10])}, ValueError, "cu_seqlens_q"),
        ({"cu_seqlens_q": np.int64([0, 2**63 - 1, -5, 10])}, ValueError, "cu_seqlens_q"),
        ({"cu_seqlens_k": [0, 10]}, ValueError, "cu_seqlens_k"),
        ({"k": K[:8], "v": V[:8]}, ValueError, "cu_seqlens_k"),
        ({"q": Q[None], "k": K[None], "v": V[None]}, ValueError, "q"),
        ({"v": V[:8]}, ValueError, "v"),
        ({"causal": True, "q_offset": [0, 0, 0]}, ValueError, "q_offset"),
    ],
)
def test_other_bad_arguments(change, error, name):
    with pytest.raises(error, match=rf"\b{name}\b"):
        fastattn.attention_varlen(**{"q": Q, "k": K, "v": V, "cu_seqlens_q": [0, 4, 10]} | change)
