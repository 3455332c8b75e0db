"""Bahdanau's attention against its formula, with the whole L x S x D array in float64."""

import itertools

import numpy as np
import pytest
from children import linux_only, run
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import MARGIN, eps, floor, sums_type
from support import (
    BF16,
    F16,
    F32,
    F64,
    TYPES,
    assert_same,
    assert_within,
    each_target,
    every_path,
    every_type,
    inputs,
    normal,
    options_for,
)

from fastattn import additive_attention, additive_attention_weights

OPTIONS = ("causal", "mask", "key_mask", "bias", "window", "q_offset", "kv_lengths")
PAIRS = list(itertools.combinations_with_replacement(OPTIONS, 2))


def arrays(path="many", dtype=F32, **sizes):
    q, k, v = (x[..., 0, :, :] for x in inputs(path, dtype, H=1, **sizes))
    return q, k, v, normal(q.shape[-1], dtype=dtype, seed=7)


def chosen(names, q, k):
    options = options_for(names, q[:, None], k[:, None])
    return {name: x[:, 0] if name in ("mask", "bias") else x for name, x in options.items()}


def exact_weights(q, k, w, bias=0.0, mask=True, **options):
    """Return the weights, and the most that the terms of one score add up to."""
    q, k, w, bias = (np.asarray(x).astype(F64) for x in (q, k, w, bias))
    scores = np.tanh(q[..., :, None, :] + k[..., None, :, :]) @ w + bias
    scores = np.where(mask & visible_keys(*scores.shape[-2:], **options), scores, -np.inf)
    terms = np.exp(scores - scores.max(-1, keepdims=True, initial=-1e300))
    size = np.abs(w).sum() + np.abs(bias[np.isfinite(bias)]).max(initial=0)
    return terms / np.maximum(terms.sum(-1, keepdims=True), 1), size


def visible_keys(L, S, causal=False, window=(None, None), **arrays):
    j, lengths = np.arange(S), np.asarray(arrays.get("kv_lengths", S))
    p = np.asarray(arrays.get("q_offset", lengths - L))[..., None, None] + np.arange(L)[:, None]
    left, right = (np.inf if side is None else side for side in window)
    band = (p - left <= j) & (j <= p + (0 if causal else right)) & (j < lengths[..., None, None])
    return band & (np.atleast_1d(arrays.get("key_mask", True)) != 0)[..., None, :]


def check(q, k, v, w, **options):
    """Compare both functions with float64 on every target, within a first-order error bound."""
    weights, size = exact_weights(q, k, w, **options)
    # As in oracle.py: a weight carries the error of its own score, and that of its row's sum.
    error = MARGIN * eps(sums_type(q.dtype)) * (2 + size + size) * weights
    wide = v.astype(F64)
    for target in each_target():
        out = additive_attention(q, k, v, w, **options)
        assert out.dtype == q.dtype and out.flags.c_contiguous
        assert_within(out, weights @ wide, error @ np.abs(wide), f"result on {target}")
        got = additive_attention_weights(q, k, w, **options)
        assert_within(got, weights, error + floor(q.dtype), f"weights on {target}")


def test_an_example_small_enough_to_follow():
    q, k, v, w = [[0.5, 0]], [[-0.5, 0], [0.5, 0], [50, -50]], [[1], [2], [4]], [2, 1]
    terms = np.exp([0, 2 * np.tanh(1), 2 - 1])
    np.testing.assert_allclose(additive_attention_weights(q, k, w), [terms / terms.sum()], 1e-14)
    np.testing.assert_allclose(additive_attention(q, k, v, w), [terms @ v / terms.sum()], 1e-14)


@every_type
@every_path
def test_every_type_and_path(dtype, path):
    check(*arrays(path, dtype))


@pytest.mark.parametrize("D", [1, 3, 17, 128, 257])
@pytest.mark.parametrize(("L", "S"), [(1, 1), (1, 70), (17, 33), (66, 5)])
def test_sizes(L, S, D):
    check(*arrays(L=L, S=S, D=D, Dv=7, batch=()))


@pytest.mark.parametrize("path", ["many", "few"])
@pytest.mark.parametrize("names", PAIRS, ids="+".join)
def test_every_option_and_pair(names, path):
    q, k, v, w = arrays(path, D=5)
    check(q, k, v, w, **chosen(names, q, k))


@settings(max_examples=30)
@given(
    st.tuples(st.integers(1, 70), st.integers(3, 140), st.integers(1, 20)),
    st.sampled_from(TYPES),
    st.sets(st.sampled_from(OPTIONS)),
    st.sampled_from([np.asarray, np.asfortranarray, np.flip, lambda x: x.repeat(2, -1)[..., ::2]]),
)
def test_any_sizes_options_and_strides(sizes, dtype, names, view):
    q, k, v, w = map(view, arrays(dtype=dtype, **dict(zip("LSD", sizes, strict=True))))
    check(q, k, v, w, **chosen(sorted(names), q, k))


def test_batch_axes_and_masks_broadcast():
    q, k, v, w = normal(3, 1, 6, 4), normal(2, 9, 4), normal(9, 5), normal(4)
    check(q, k, v, w, mask=normal(3, 1, 1, 9) > -1, key_mask=(normal(2, 9) > -1).astype(int))
    check(q, k, v, w, mask=normal(9) > 0, bias=normal(6, 1), kv_lengths=[9, 4])
    check(q[0, 0], k[0], v, w, mask=normal(6, 9) > 0, causal=True)


@pytest.mark.parametrize("sizes", [{"L": 0}, {"S": 0}, {"batch": (0,)}], ids=str)
def test_empty_axes(sizes):
    check(*arrays(**sizes))


@pytest.mark.parametrize(
    ("types", "result"), [((F32, F16, F16), F32), ((F16, BF16, F16), F32), ((F32, F64, F32), F64)]
)
def test_types_promote(types, result):
    *qkv, w = arrays()
    mixed = [x.astype(t) for x, t in zip(qkv, types, strict=True)]
    got = additive_attention(*mixed, w)
    assert_same(got, additive_attention(*(x.astype(result) for x in mixed), w))


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("path", ["many", "few"])
@pytest.mark.parametrize("size", [1e-4, 5, 40, 400, 1e30])
def test_tanh_over_its_whole_range(dtype, path, size):
    q, k, v, w = arrays(path, dtype, D=6)
    check(q * dtype.type(size), k * dtype.type(size), v, w)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("path", ["many", "few"])
@pytest.mark.parametrize("shift", [8, 30, 60, 1000])
def test_large_queries_and_keys_that_cancel(dtype, path, shift):
    q, k, v, w = arrays(path, dtype, D=6)
    check(q + shift, k - shift, v, w)


@pytest.mark.parametrize("path", ["many", "few"])
def test_large_weights_and_infinite_features(path):
    q, k, v, w = arrays(path, D=6)
    check(q, k, v, w * 100)
    q[0, 1, 2], k[1, 3, 0] = np.inf, -np.inf
    check(q, k, v, w)


@pytest.mark.parametrize("path", ["many", "few"])
def test_rows_with_no_visible_key_are_zero(path):
    q, k, v, w = arrays(path, D=4)
    first = np.arange(q.shape[-2])[:, None] == 0
    for options in {"mask": ~first}, {"bias": np.where(first, -np.inf, 0)}, {"kv_lengths": [0, 9]}:
        check(q, k, v, w, **options)
        assert not additive_attention(q, k, v, w, **options)[0, 0].any()


@every_path
@pytest.mark.parametrize("poison", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("how", ["mask", "key_mask", "bias", "kv_lengths", "causal"])
def test_hidden_keys_change_nothing(target, path, poison, how):
    q, k, v, w = arrays(path, D=4)
    (L, _), n = q.shape[1:], k.shape[1] - 11
    keep = np.arange(k.shape[1]) < n
    values = {"bias": np.where(keep, 0, -np.inf), "kv_lengths": n, "causal": True}
    options = {how: values.get(how, keep), "q_offset": n - L}
    want = additive_attention(q, k, v, w, **options), additive_attention_weights(q, k, w, **options)
    k[:, n:] = v[:, n:] = poison
    got = additive_attention(q, k, v, w, **options), additive_attention_weights(q, k, w, **options)
    assert_same(got, want)


@every_path
def test_a_nan_reaches_only_the_rows_that_see_it(target, path):
    q, k, v, w = arrays(path, D=4)
    want = additive_attention(q, k, v, w, causal=True)
    q[0, 1, 2] = k[1, -1, 3] = want[0, 1] = want[1, -1] = np.nan
    assert_same(additive_attention(q, k, v, w, causal=True), want)


@pytest.mark.parametrize(("L", "S"), [(200, 300), (1, 20000)])
def test_bits_depend_on_neither_threads_nor_other_batch_entries(target, L, S):
    q, k, v, w = arrays(L=L, S=S, D=8)
    want = additive_attention(q, k, v, w, threads=1)
    assert_same(additive_attention(q, k, v, w, threads=3), want)
    q[1] *= 1000
    k[1] *= 1000
    assert_same(additive_attention(q, k, v, w, threads=2)[0], want[0])


def test_rows_keep_their_positions():
    q, k, _, w = arrays(dtype=F64)
    options, rows = chosen(["causal", "mask", "bias"], q, k), [36, 0, 5, 5]
    want = exact_weights(q, k, w, **options)[0][:, rows]
    assert_within(additive_attention_weights(q, k, w, rows=rows, **options), want, 1e-14)


@linux_only
def test_memory_is_linear():
    code = """
import numpy as np, fastattn
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
x = np.ones((4096, 2), np.float32)
before = peak()
assert np.allclose(fastattn.additive_attention(x, x, x, x[0], threads=2), 1)
print(peak() - before)
"""
    assert int(run(code)) < 10_000  # KiB; the scores alone would take 65,536


@pytest.mark.parametrize(
    ("change", "error", "name"),
    [
        ({"w": np.ones(5)}, ValueError, "w"),
        ({"w": np.ones((2, 4))}, ValueError, "w"),
        ({"w": 1.0}, ValueError, "w"),
        ({"w": None}, TypeError, "w"),
        ({"w": np.ones(4, complex)}, TypeError, "w"),
        ({"q": np.ones(4)}, ValueError, "q"),
        ({"k": np.ones((2, 6, 5))}, ValueError, "k"),
        ({"k": np.ones((3, 6, 4))}, ValueError, "k"),
        ({"v": np.ones((2, 7, 4))}, ValueError, "v"),
        ({"mask": np.ones((3, 6), int)}, TypeError, "mask"),
        ({"mask": np.ones((2, 1, 3, 6), bool)}, ValueError, "mask"),
        ({"bias": np.ones((3, 7))}, ValueError, "bias"),
        ({"kv_lengths": [7, 1]}, ValueError, "kv_lengths"),
        ({"kv_lengths": [6, 1], "causal": True}, ValueError, "q_offset"),
        ({"scale": 1.0}, TypeError, "scale"),
    ],
)
def test_bad_arguments_are_named(change, error, name):
    arguments = dict(zip("qkvw", arrays(L=3, S=6, D=4), strict=True)) | change
    with pytest.raises(error, match=rf"\b{name}\b"):
        additive_attention(**arguments)
    if name != "v":
        del arguments["v"]
        with pytest.raises(error, match=rf"\b{name}\b"):
            additive_attention_weights(**arguments)
