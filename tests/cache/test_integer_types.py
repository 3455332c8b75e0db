"""int8 and int4: their ceilings on error and size, and what they refuse."""

import numpy as np
import pytest
from support import F32, F64, assert_same, each_target, inputs, normal, options_for

from fastattn import KVCache, _core, reference

ERROR = {"int8": 1.2e-2, "int4": 0.18}
SIZE = {"int8": 0.30, "int4": 0.18}
# What the integer products may add to the error of the stored numbers.
ARITHMETIC = {"int8": 2e-4, "int4": 3e-2}
TOP_CODE = {"int8": 255, "int4": 15}
PAGE = _core.PAGE_TOKENS

both = pytest.mark.parametrize("dtype", ERROR)


def error(got, want):
    return np.sqrt(np.mean((got - want) ** 2) / np.mean(want**2))


def holding(k, v, dtype):
    cache = KVCache(len(k), k.shape[1], k.shape[3], value_dim=v.shape[3], dtype=dtype)
    cache.append(k, v)
    return cache


@both
@pytest.mark.parametrize(("H", "L", "D"), [(8, 1, 64), (3, 4, 128), (2, 40, 80)])
@pytest.mark.parametrize("constant", [0, 300])
def test_the_error_is_under_its_ceiling(dtype, H, L, D, constant):
    q, k, v = inputs(H=H, L=L, S=1500, D=D)
    k = k + constant * normal(D)
    want = reference.attention(q, k, v)
    for _ in each_target():
        got = holding(k, v, dtype).attend(q, causal=False)
        assert ERROR[dtype] / 4 < error(got, want) < ERROR[dtype]


@both
@pytest.mark.parametrize("D", [64, 65, 72, 128])
def test_the_size_is_under_its_ceiling(dtype, D):
    x = np.broadcast_to(F32.type(1), (1, 1, 4096, D))
    caches = [holding(x, x, name) for name in (dtype, "float32")]
    for _ in range(2 * PAGE):
        assert caches[0].nbytes <= SIZE[dtype] * caches[1].nbytes
        for cache in caches:
            cache.append(x[:, :, :1], x[:, :, :1])


@both
@pytest.mark.parametrize(("D", "Dv"), [(1, 1), (7, 21), (64, 40), (130, 3), (300, 136)])
def test_a_stored_number_is_within_half_a_step(dtype, D, Dv, target):
    k = normal(1, 2, 3 * PAGE, D) * np.geomspace(1e-20, 1e20, D, dtype=F32)
    v = normal(1, 2, 3 * PAGE, Dv) * np.geomspace(1e-20, 1e20, 3 * PAGE, dtype=F32)[:, None]
    keys, values = holding(k, v, dtype).read()
    assert (keys.dtype, values.dtype) == (F32, F32)
    by_page = k.reshape(2, 3, PAGE, D)
    steps = np.ptp(by_page, axis=2, keepdims=True) / TOP_CODE[dtype]
    assert (np.abs(keys.reshape(by_page.shape) - by_page) <= 0.505 * steps).all()
    # A value's centre is rounded to bfloat16, which widens its range.
    ranges = np.ptp(v, axis=3, keepdims=True) + np.abs(v).max(axis=3, keepdims=True) / 128
    assert (np.abs(values - v) <= 0.505 * ranges / TOP_CODE[dtype] + 2e-7 * np.abs(v)).all()


@both
@pytest.mark.parametrize("constant", [0, 1e3, 1e7])
def test_the_first_key_is_kept(dtype, constant, target):
    k = normal(2, 2, 3 * PAGE, 40) + F32.type(constant)
    keys, _ = holding(k, k, dtype).read()
    rounding = 2e-7 * (constant + 10)
    np.testing.assert_allclose(keys[:, :, 0], k[:, :, 0], rtol=0, atol=rounding)
    assert np.abs(keys - k).max() <= 0.505 * np.ptp(k, axis=2).max() / TOP_CODE[dtype] + rounding


@both
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 7, 16, 50])
@pytest.mark.parametrize(("D", "Dv"), [(1, 1), (7, 21), (64, 40), (300, 136)])
def test_the_products_agree_with_what_is_stored(dtype, rows, D, Dv):
    q, k, v = inputs(H=rows, L=1, S=4 * PAGE + 9, D=D, Dv=Dv)
    cache = holding(k, v + 1, dtype)
    want = reference.attention(q, *cache.read())
    for _ in each_target():
        assert error(cache.attend(q, causal=False), want) < ARITHMETIC[dtype]
        assert error(cache.attend(q.astype(F64), causal=False), want) < 1e-6


@both
@pytest.mark.parametrize("L", [2, 37])
@pytest.mark.parametrize(
    "name",
    ["causal", "scale", "mask", "key_mask", "bias", "window", "softcap", "alibi_slopes", "sinks",
     "dropout"],
)  # fmt: skip
def test_every_option(dtype, L, name):
    q, k, v = inputs(L=L, S=700)
    options = {"causal": False, "q_offset": 500, "return_lse": True} | options_for([name], q, k)
    cache = holding(k, v, dtype)
    want = reference.attention(q, *cache.read(), **options)
    for a, b in zip(cache.attend(q, **options), want, strict=True):
        assert error(a, b) < ARITHMETIC[dtype]


@both
def test_the_largest_products_do_not_overflow(dtype, target):
    """Every multiplier is the largest, and so is every code of all but one token."""
    k = np.ones((1, 1, 3 * PAGE, 512), F32)
    k[:, :, ::PAGE] = -1
    q, v = np.full((1, 4, 1, 512), 0.05, F32), np.where(np.arange(512) == 0, -k, k)
    cache = holding(k, v, dtype)
    want = reference.attention(q, *cache.read())
    assert error(cache.attend(q, causal=False), want) < 1e-5


@both
@pytest.mark.parametrize("size", [0, 1e-30, 8e37])
def test_extreme_magnitudes(dtype, size, target):
    q, k, v = inputs(L=1, S=3 * PAGE)
    cache = holding(k, np.sign(v) * F32.type(size), dtype)
    cache.truncate(PAGE)
    assert np.isfinite(cache.read()[1]).all()
    # Sums are normalised last, in any type, so near float32's limit few keys may have weight.
    options = {
        "causal": False,
        "scale": 1.0,
        "key_mask": np.arange(PAGE) < (3 if size > 1 else PAGE),
    }
    want = reference.attention(q, *cache.read(), **options)
    np.testing.assert_allclose(cache.attend(q, **options), want, 0, 2 * ARITHMETIC[dtype] * size)


@both
def test_a_query_that_is_not_finite_spoils_only_its_row(dtype, target):
    q, k, v = inputs(H=4, L=1, S=3 * PAGE)
    cache = holding(k, v, dtype)
    cache.truncate(2 * PAGE)
    want = cache.attend(q, causal=False)
    q[0, 1, 0, 3], want[0, 1] = np.nan, np.nan
    assert_same(cache.attend(q, causal=False), want)


@both
def test_the_newest_tokens_are_exact_and_drafts_leave_no_trace(dtype):
    _, k, v = inputs(S=400)
    cache = holding(k[:, :, :150], v[:, :, :150], dtype)
    for start in range(150, 400, 25):
        cache.append(*normal(2, 2, 1, PAGE, 20) * 100)
        cache.truncate(start)
        cache.append(k[:, :, start : start + 25], v[:, :, start : start + 25])
    cache.append(k[:, :, :PAGE], v[:, :, :PAGE])
    k, v = (np.concatenate([x, x[:, :, :PAGE]], axis=2) for x in (k, v))
    assert_same(cache.read(), holding(k, v, dtype).read())
    assert_same([x[:, :, -PAGE:] for x in cache.read()], [k[:, :, -PAGE:], v[:, :, -PAGE:]])


@both
@pytest.mark.parametrize("name", ["k", "v"])
@pytest.mark.parametrize("token", [0, 199])
@pytest.mark.parametrize("bad", [F32.type(np.nan), np.float16(-np.inf), F32.type(1e38), 1e300])
def test_a_value_that_cannot_be_stored(dtype, name, token, bad, target):
    cache = holding(*normal(2, 2, 1, 70, 9), dtype)
    before = cache.read()
    arrays = {x: np.zeros((2, 1, 200, 9), type(bad)) for x in "kv"}
    arrays[name][1, 0, token, 8] = bad
    with pytest.raises(ValueError, match=rf"^{name} holds.*{dtype}"):
        cache.append(**arrays)
    assert_same(cache.read(), before)
    cache.append(**arrays, lengths=[200, token])
