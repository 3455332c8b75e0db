"""Hard cases of arithmetic: NaN, overflow, long sums, and the conversions of half types."""

import numpy as np
import pytest
from oracle import Dense, eps
from support import (
    BF16,
    F16,
    F32,
    F64,
    PATHS,
    assert_same,
    assert_within,
    check,
    check_forward,
    every_path,
    every_type,
    everything,
    inputs,
    normal,
    two_paths,
)

import fastattn


def assert_nan_only_in(rows, got, clean):
    """`rows` indexes (batch, head, query), and the arrays are [result, lse, dq]."""
    poisoned = np.zeros(clean[1].shape, bool)
    poisoned[rows] = True
    assert all(np.isnan(x[poisoned]).all() for x in got[:2])
    assert_same([x[~poisoned] for x in got[:3]], [x[~poisoned] for x in clean[:3]])


@every_type
@every_path
def test_causal_with_scale_zero_is_the_running_mean(path, dtype, target):
    q, k, v = inputs(path, dtype, Hkv=2, D=4)
    L, S = PATHS[path]
    mean = v.astype(F64).cumsum(axis=2) / np.arange(1, S + 1)[:, None]
    error = Dense(q, k, v, causal=True, scale=0).out_error(target)
    assert_within(fastattn.attention(q, k, v, causal=True, scale=0), mean[:, :, -L:], error)


@every_type
@every_path
@pytest.mark.parametrize("scale", [0, -1])
def test_causal_with_a_scale_that_is_not_positive(scale, path, dtype):
    check(*inputs(path, dtype, D=4), causal=True, scale=scale)


@every_type
@two_paths
@pytest.mark.parametrize("S", [3, 300, 2100])
def test_a_nan_query_spoils_only_its_row(S, path, dtype, target):
    q, k, v = inputs(path, dtype, S=S, D=4)
    clean = everything(q, k, v)
    q[1, 0, 1, 3] = np.nan
    got = everything(q, k, v)
    assert_nan_only_in((1, 0, 1), got, clean)
    assert np.isnan(got[2][1, 0, 1]).all()
    assert_same([x[0] for x in got[3:]], [x[0] for x in clean[3:]])


NAN_BITS = {
    F64: [0x7FFFFFFFFFFFFFFF, 0x7FF8000000000001, 0xFFF0000000000001],
    F32: [0x7FFFFFFF, 0x7FC00001, 0xFFFFFFFF, 0x7F800001],
    F16: [0x7FFF, 0x7E01, 0xFC01],
    BF16: [0x7FFF, 0x7FC1, 0xFF81],
}


@every_type
@every_path
@pytest.mark.parametrize("where", ["q", "k", "v", "bias"])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_no_nan_payload_turns_finite(where, path, dtype, target):
    q, k, v = inputs(path, dtype, batch=(), H=1, D=4)
    arrays = {"q": q, "k": k, "v": v, "bias": np.zeros((1, *PATHS[path]), dtype)}
    spoilt = {"q": np.s_[0, 1], "k": np.s_[:], "v": np.s_[..., 2], "bias": np.s_[0, 1]}[where]
    want = np.zeros(q.shape, bool)
    want[spoilt] = True
    for bits in NAN_BITS[dtype]:
        arrays[where].view(f"u{dtype.itemsize}")[0, 1, 2] = bits
        for options in ({}, {"softcap": 3.0}):
            assert (np.isnan(fastattn.attention(**arrays, **options)) == want).all(), hex(bits)


@every_type
@every_path
@pytest.mark.parametrize("key", [0, -1])
def test_an_infinite_bias_makes_its_row_nan(key, path, dtype, target):
    q, k, v = inputs(path, dtype, D=4)
    bias = np.zeros((2, 2, *PATHS[path]), dtype)
    clean = everything(q, k, v, bias=bias)
    bias[0, 1, 1, key] = np.inf
    assert_nan_only_in((0, 1, 1), everything(q, k, v, bias=bias), clean)


@every_type
@every_path
def test_a_nan_is_not_lost_when_it_is_the_only_visible_score(path, dtype, target):
    q, k, v = inputs(path, dtype, D=4)
    k[:, :, 77] = np.nan
    out, lse = fastattn.attention(q, k, v, key_mask=np.arange(k.shape[2]) == 77, return_lse=True)
    assert np.isnan(out).all() and np.isnan(lse).all()


@every_type
@every_path
@pytest.mark.parametrize("fill", [200, 3e4, -3e4])
def test_huge_equal_scores_give_the_mean(fill, path, dtype, target):
    q, k, v = inputs(path, dtype)
    even = Dense(q, k, v, scale=0)
    out, _, dq, dk, dv = everything(np.full_like(q, abs(fill)), np.full_like(k, fill), v)
    assert_within(out, even.out, even.out_error(target))
    assert_within(dv, *even.gradients(normal(*out.shape, dtype=dtype, seed=6), target)["v"])
    assert not np.isnan(dq).any() and not np.isnan(dk).any()


@every_type
@every_path
@pytest.mark.parametrize("keys", [np.s_[:20], np.s_[-20:]], ids=["first", "last"])
def test_the_maximum_jumps(keys, path, dtype):
    q, k, v = inputs(path, dtype, D=8)
    k[:, :, keys] *= dtype.type(300)
    check(q, k, v)


@every_path
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("rise", [-200, -3, 3, 200])
def test_the_maximum_creeps(rise, dtype, path):
    check(*inputs(path, dtype, D=4), bias=np.linspace(0, rise, PATHS[path][1], dtype=dtype))


@every_type
@two_paths
@pytest.mark.parametrize("scale", [0, 1, -1e4, 1e20])
def test_one_key_gives_v_exactly(scale, path, dtype, target):
    q, k, v = inputs(path, dtype, S=1)
    assert_same(fastattn.attention(q, k, v, scale=scale), np.broadcast_to(v, q.shape))


@every_type
@pytest.mark.parametrize("L", [1, 20])
def test_a_long_sum_does_not_drift(L, dtype, target):
    S, tenth = 262_144, np.array(0.1).astype(dtype)
    q, k, v = np.ones((L, 2), dtype), np.ones((S, 2), dtype), np.full((S, 2), tenth)
    out, lse = fastattn.attention(q, k, v, scale=1, return_lse=True)
    # At most a rounding for every few hundred keys: 1e-4 in float32.
    drift = 1e-4 * eps(lse.dtype) / eps(F32)
    assert_within(out, np.full((L, 2), tenth), 0.1 * drift)
    assert_within(lse, np.full(L, 2 + np.log(S)), drift)


@pytest.mark.parametrize("L", [1, 40])
def test_float16_sums_do_not_overflow(L, target):
    q, k, v = np.zeros((L, 8), F16), np.zeros((4096, 8), F16), np.full((4096, 8), 100, F16)
    assert (fastattn.attention(q, k, v) == 100).all()


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_half_gradients_are_summed_in_float32(dtype, target):
    """A half-precision total of ones would stall at 2048 or 256."""
    q, k = np.zeros((16, 4, 64, 1), dtype), np.zeros((1, 1, 1, 1), dtype)
    out, pullback = fastattn.attention_vjp(q, k, k)
    assert pullback(np.ones_like(out), wrt=("v",))[0].item() == 4096


@every_type
@pytest.mark.parametrize("L", [1, 20])
def test_the_sink_counts_once_in_a_split_cache(L, dtype, target):
    S = 20_000
    q, k, v = np.zeros((L, 4), dtype), np.zeros((S, 4), dtype), np.ones((S, 4), dtype)
    out, lse = fastattn.attention(q, k, v, sinks=np.log(S), return_lse=True)
    error = 2 * eps(lse.dtype) * np.log(2 * S)
    assert_within(out, np.full((L, 4), 0.5), error)
    assert_within(lse, np.full(L, np.log(2 * S)), error)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("L", [1, 32])
def test_the_exponential_is_accurate_over_its_whole_range(L, dtype, target):
    """With scores of 0 and x, and values of 0 and 1, the result is the logistic function."""
    x = -np.geomspace(1e-3, 70 if dtype == F32 else 670, 8192, dtype=dtype).reshape(-1, 1, L, 1)
    pair = np.array([[0], [1]], dtype)
    want = np.exp(x.astype(F64)) / (1 + np.exp(x.astype(F64)))
    # Beside its own 3 eps, it may round x * log2(e): that moves x by a unit in the last place.
    error = (3 + np.abs(x)) * eps(dtype) * want
    assert_within(fastattn.attention(x, pair, pair, scale=1), want, error)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("L", [1, 20])
def test_every_half_value_is_loaded_and_stored_exactly(L, dtype, target):
    v = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1, 1, 64)
    with np.errstate(invalid="ignore"):
        v = np.where(np.isnan(v) | (np.abs(v.astype(F32)) < np.finfo(F32).tiny), dtype.type(0), v)
    for q_type in (dtype, F32):
        out = fastattn.attention(np.zeros((L, 1), q_type), np.zeros((1, 1), dtype), v)
        assert_same(out, np.broadcast_to(v, out.shape).astype(q_type))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("L", [1, 20])
def test_half_results_round_ties_to_even(L, dtype, target):
    bits = np.arange(0x2000, 0x6000, dtype=np.uint16).reshape(-1, 1, 1, 64)
    v = np.concatenate([bits, bits + 1], axis=2).view(dtype)
    out = fastattn.attention(np.zeros((L, 1), dtype), np.zeros((2, 1), dtype), v)
    assert (out.view(np.uint16) == bits + bits % 2).all()


@every_type
@two_paths
def test_huge_offsets_and_windows_do_not_overflow(path, dtype):
    q, k, v = inputs(path, dtype, D=4)
    for q_offset in (2**62, 2**62 + 60, -(2**62), -(2**62) + 60):
        check(q, k, v, q_offset=q_offset, window=(2**62, 2**62))
    check_forward(q, k, v, q_offset=[2**62, -(2**62)], causal=True)
    check_forward(q, k, v, q_offset=2**32 + 5, window=(2**32 - 20, 2**31))
    check_forward(q, k, v, window=(2**63 - 1, 2**63 - 1))


@two_paths
def test_offsets_at_the_ends_of_int64(path, target):
    q, k, v = inputs(path)
    out = fastattn.attention(q, k, v, causal=True, q_offset=[2**63 - 1, -(2**63)])
    assert_same(out[0], fastattn.attention(q, k, v)[0])
    assert (out[1] == 0).all()


@two_paths
def test_alibi_measures_distances_past_int32(path):
    check_forward(*inputs(path, F64), alibi_slopes=1e-3, q_offset=[2**33, -(2**33)])


@two_paths
@pytest.mark.parametrize("power", [-140, -126, 128, 140])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_scale_that_float32_cannot_hold(sign, power, path, target):
    """Powers of two move between the scale and the inputs without changing a bit."""
    q, k, v = inputs(path)
    factor = F32.type(2.0 ** (-power / 2))
    out, lse, dq, dk, dv = everything(q * factor, k * factor, v, scale=sign * 2.0**power)
    assert_same([out, lse, dq * factor, dk * factor, dv], everything(q, k, v, scale=sign))


def test_the_largest_scale_leaves_zero_scores_alone(target):
    q, k, v = inputs()
    assert_same(fastattn.attention(0 * q, k, v, scale=1e308), fastattn.attention(0 * q, k, v))
