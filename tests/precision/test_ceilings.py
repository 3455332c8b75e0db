"""The lower precisions keep their ceilings, on hard inputs and with every option."""

from functools import partial

import numpy as np
import pytest
from lower import check_ceiling, every_precision, long_inputs
from support import BF16, F16, OPTIONS, normal, options_for

import fastattn
from fastattn import GridBias, KVCache, Mask, RelativeBias

pytestmark = every_precision


def check(q, k, v, precision, rounds=True, **options):
    check_ceiling(partial(fastattn.attention, q, k, v, **options), precision, rounds=rounds)


@pytest.mark.parametrize(
    "D", [1, 7, 8, 13, 16, 24, 32, 59, 64, 72, 96, 128, 136, 200, 256, 576, 1100]
)
def test_head_sizes(precision, D):
    rounds = 16 <= D <= 1024
    check(*long_inputs(batch=(), D=D, Dv=16 + D % 50 if rounds else D), precision, rounds=rounds)


@pytest.mark.parametrize("deviation", [0, 0.1, 1, 2, 2.5, 3, 3.5, 4, 8, 16, 50, 150, 1e4])
@pytest.mark.parametrize(("S", "D"), [(192, 32), (1000, 64), (400, 128)])
def test_scores_of_any_deviation(precision, deviation, S, D):
    q, k, v = long_inputs(batch=(), S=S, D=D)
    check(q, k, v, precision, rounds=0 < deviation < 100, scale=deviation / D**0.5)


@pytest.mark.parametrize("size", [10, 1e3, 1e4, 1e6])
@pytest.mark.parametrize("causal", [False, True])
def test_a_large_vector_added_to_all_keys(precision, size, causal):
    q, k, v = long_inputs(D=64)
    check(q, k + np.float32(size) * normal(64), v, precision, rounds=size < 1e4, causal=causal)


@pytest.mark.parametrize("where", ["q", "k", "v", "qk", "kv", "qkv"])
@pytest.mark.parametrize("factor", [10, 100])
@pytest.mark.parametrize("D", [40, 64, 128])
def test_one_large_feature(precision, where, factor, D):
    arrays = dict(zip("qkv", long_inputs(batch=(), D=D), strict=True))
    for name in where:
        arrays[name][..., 5] *= factor
    check(*arrays.values(), precision, rounds="qk" not in where)


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize("factor", [3, 5, 6, 7, 8, 30, 1000])
@pytest.mark.parametrize("every", [20, 50])
def test_a_few_large_tokens(precision, name, factor, every):
    arrays = dict(zip("qkv", long_inputs(D=64), strict=True))
    arrays[name][..., 3::every, :] *= factor
    check(*arrays.values(), precision, rounds=False)


def test_a_large_value_that_has_little_weight(precision):
    q, k, v = long_inputs(D=64)
    q[..., 0], k[..., 0] = 4, 0
    k[..., 3::50, 0] = -30
    v[..., 3::50, :] *= 1000
    check(q, k, v, precision, rounds=False)


def add_sinks(q, k, v, keys, score=9, shrink=0.01):
    """Give these keys a high score in every row, and short values."""
    q[..., 0], k[..., 0] = 4, 0
    k[..., keys, 0] = score * q.shape[-1] ** 0.5 / 4
    v[..., keys, :] *= shrink


@pytest.mark.parametrize("keys", [0, 1, 63, 100, 255, [5, 6, 130], range(70, 90)], ids=str)
@pytest.mark.parametrize("shrink", [0.01, 0.2, 0.45])
def test_sinks_that_have_most_weight_and_little_value(precision, keys, shrink):
    q, k, v = long_inputs(batch=(), D=64, S=256)
    add_sinks(q, k, v, keys, shrink=shrink)
    check(q, k, v, precision, rounds=shrink == 0.01 and np.size(keys) == 1)


@pytest.mark.parametrize("D", [16, 64])
def test_a_large_feature_in_keys_and_a_larger_one_in_values(precision, D):
    """Most rows take one of a few values, and now and then those are all small."""
    for seed in range(60):
        q, k, v = (normal(1, n, D, seed=3 * seed + i) for i, n in enumerate([96, 256, 256]))
        k[..., 5] *= 10
        v[..., 5] *= 100
        check(q, k, v, precision, rounds=False)


@pytest.mark.parametrize("gap", [0.01, 0.1, 0.5])
def test_values_that_nearly_cancel(precision, gap):
    q, k, v = long_inputs(D=64)
    k[..., 1::2, :] = k[..., ::2, :] + gap * k[..., 1::2, :]
    v[..., 1::2, :] = -v[..., ::2, :]
    check(q, k, v, precision, rounds=False)


@pytest.mark.parametrize("seed", range(100))
def test_sinks_and_outliers_anywhere(precision, seed):
    rng = np.random.default_rng(seed)
    S, D = rng.choice([200, 330, 700, 4000], p=[0.3, 0.3, 0.3, 0.1]), rng.choice([16, 40, 64, 128])
    q, k, v = (rng.standard_normal((1, n, D), np.float32) for n in (96, S, S))
    if rng.random() < 0.6:
        keys = rng.choice(S, rng.choice([1, 2, 8]))
        add_sinks(q, k, v, keys, rng.uniform(5, 12), 10 ** rng.uniform(-2.5, 0))
    for x in q, k, v:
        if rng.random() < 0.4:
            x[..., rng.integers(D)] *= rng.choice([3, 10, 100])
        if rng.random() < 0.4:
            x[:, rng.choice(x.shape[1], rng.choice([1, 3, 10]))] *= rng.choice([0.1, 3, 7, 30])
    check(q, k, v, precision, rounds=False, causal=rng.random() < 0.3)


@pytest.mark.parametrize("size", [1e-30, 1e-15, 1e-6, 1e6, 1e15, 1e30])
def test_numbers_of_any_size(precision, size):
    q, k, v = long_inputs(batch=())
    check(q * size, k / size, v * size, precision, rounds=1e-7 < size < 1e7)


@pytest.mark.parametrize("D", [16, 64, 72, 128, 256])
@pytest.mark.parametrize("pattern", ["flat", "random", "spikes"])
def test_parallel_tokens_overflow_no_sum(precision, D, pattern):
    """Every query and key is one line or minus it, and all weights are nearly equal."""
    line = {"flat": np.ones(D), "random": normal(D), "spikes": 3.0 * (np.arange(D) % 16 < 2)}
    q, k, v = long_inputs(batch=(), D=D)
    q, k = (np.sign(x[..., :1]) * line[pattern].astype(np.float32) for x in (q, k))
    for scale in 0.01, 0.5:
        check(q, k, np.sign(k[..., :1]) + 0.5 + v / 8, precision, scale=scale / D)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_half_types(precision, dtype):
    q, k, v = long_inputs(dtype)
    check(q, k, v, precision, causal=True)
    check(q.astype(np.float32), k, v, precision)


def test_layouts_and_strides(precision):
    q, k, v = long_inputs()
    tokens_first = (np.ascontiguousarray(x.swapaxes(1, 2)) for x in (q, k, v))
    check(*tokens_first, precision, layout="LHD", causal=True)
    check(*(np.asfortranarray(x) for x in (q, k, v)), precision)
    check(q[..., ::-2], k[:1, :, ::-1, ::2], v[..., 1:], precision)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("S", [450, 1100])
def test_each_option(precision, name, S):
    q, k, v = long_inputs(S=S)
    q *= 2 ** np.linspace(-1, 2, 7, dtype=np.float32)[np.arange(100) % 7, None]  # rows get sorted
    options = options_for([name], q, k)
    check(q, k, v, precision, rounds="mask" not in name, **options)
    if S == 450:
        add_sinks(q, k, v, 201)
        check(q, k, v, precision, rounds=False, **options)


@pytest.mark.parametrize("seed", range(12))
def test_options_together(precision, seed):
    rng = np.random.default_rng(seed)
    q, k, v = long_inputs(H=4, Hkv=2, L=rng.integers(40, 90), S=rng.integers(200, 1200))
    options = options_for([name for name in OPTIONS if rng.random() < 0.3], q, k)
    check(q, k, v, precision, rounds=False, **options)


@pytest.mark.parametrize("shift", [-900, -150, 150, 5000])
def test_a_large_bias(precision, shift):
    q, k, v = long_inputs()
    check(q, k, v, precision, bias=normal(100, 330) + shift)


def test_structured_masks_and_biases(precision):
    q, k, v = long_inputs(L=768, S=768, batch=(1,), D=32)
    ids = np.repeat([0, 1, 0], [300, 200, 268])
    blocks = np.random.default_rng(0).random((4, 4)) < 0.6
    for mask in Mask.documents(ids), Mask.from_blocks(blocks, 192, 768, 768):
        check(q, k, v, precision, mask=mask)
        check(q, k, v, precision, mask=mask.to_dense(), causal=True)
    check(q, k, v, precision, key_mask=np.arange(768)[None] >= 70)
    check(q, k, v, precision, bias=RelativeBias(normal(2, 65)))
    check(q, k, v, precision, bias=GridBias(normal(2, 768, 24), normal(2, 768, 32)))


def test_packed_sequences(precision):
    q, k, v = (normal(700, 2, 32, seed=seed) for seed in range(3))
    call = partial(fastattn.attention_varlen, q, k, v, [0, 3, 3, 400, 700], causal=True)
    check_ceiling(call, precision)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8", "int4"])
def test_caches(precision, dtype):
    q, k, v = long_inputs(S=700, D=64)
    cache = KVCache(2, 1, 64, dtype=dtype)
    cache.append(k, v)
    check_ceiling(partial(cache.attend, q, q_offset=600), precision)


@pytest.mark.parametrize("P", [1, 16, 110])
def test_pages(precision, P):
    q, k, v = long_inputs()
    order = np.random.default_rng(0).permutation(660 // P + 2)
    pages = [np.zeros((len(order), 1, P, 40), np.float32) for _ in "kv"]
    table = order[: 2 * (330 // P)].reshape(2, -1)
    held = table.shape[1] * P
    for pool, x in zip(pages, (k, v), strict=True):
        pool[table, 0] = x[:, 0, :held].reshape(2, -1, P, 40)
    call = partial(fastattn.attention_paged, q, *pages, table, [held, held])
    check_ceiling(call, precision)
    plain = fastattn.attention(q, k[:, :, :held], v[:, :, :held], precision=precision)
    np.testing.assert_array_equal(call(precision=precision), plain)
