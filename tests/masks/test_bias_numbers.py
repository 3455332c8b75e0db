"""Extreme caps, masks that are written as a bias, and long sums into one gradient."""

import numpy as np
import pytest
from support import F32, F64, assert_same, check, each_target, everything, inputs, normal

import fastattn
from fastattn import RelativeBias


@pytest.mark.parametrize("L", [1, 40])
@pytest.mark.parametrize(
    ("dtype", "size", "softcap"), [(F32, 1e21, 1e30), (F32, 1e37, 1e300), (F64, 1e200, 1e300)]
)
def test_a_huge_cap_keeps_huge_scores_apart(dtype, size, softcap, L):
    q, k, v = (
        np.ones((L, 1), dtype),
        np.array([[size], [2 * size]], dtype),
        np.array([[0], [1]], dtype),
    )
    for _ in each_target():
        assert (fastattn.attention(q, k, v, softcap=softcap) == 1).all()
        assert (fastattn.attention(q, k, v, softcap=size / 100) == 0.5).all()


@pytest.mark.parametrize("softcap", [1e-300, 1e-25, 1e25, 3e38, 1e300])
def test_extreme_caps_on_ordinary_scores(softcap):
    with np.errstate(over="ignore"):
        check(*inputs(), softcap=softcap)


I, J = np.arange(150)[:, None], np.arange(600)  # noqa: E741
KEPT = {
    "causal": J <= I + 200,
    "window": (J <= I + 400) & (J > I + 270),
    "left padding": J >= 301,
    "empty rows": (J < 200) & (I < 140),
}


@pytest.mark.parametrize("dtype", [F32, F64, np.float16])
@pytest.mark.parametrize("low", [None, -np.inf, -1e4])
@pytest.mark.parametrize("name", KEPT)
def test_skipping_faint_keys_changes_no_bit(name, low, dtype):
    q, k, v = inputs(batch=(1,), dtype=F64 if dtype == F64 else F32, L=150, S=600, D=8)
    bias = np.where(KEPT[name], 0, low or np.finfo(dtype).min).astype(dtype)
    if name == "window":
        bias += normal(150, 600, dtype=dtype)
    # Slopes of 0 change no score, but forbid the skipping.
    assert_same(everything(q, k, v, bias=bias), everything(q, k, v, bias=bias, alibi_slopes=0.0))


@pytest.mark.parametrize("name", KEPT)
def test_faint_keys_against_the_dense_definition(name):
    bias = np.where(KEPT[name], 0, -2e3).astype(F32)
    check(*inputs(batch=(1,), H=1, L=150, S=600, D=8), bias=bias)


@pytest.mark.parametrize("poison", ["k", "v", "score", "hidden witness", "d_out", "sinks"])
def test_a_faint_key_still_shows_what_it_must(poison):
    q, k, v = inputs(batch=(), H=1, L=150, S=600, D=8)
    options = {"bias": np.where(J < 100, 0, -1e4).astype(F32)}
    d_out = np.ones_like(q)
    if poison in "kv":
        {"k": k, "v": v}[poison][0, 500, 0] = np.nan
    elif poison == "score":
        q[:], k[0, 500] = 1, 1e4
    elif poison == "hidden witness":
        options["key_mask"] = (J >= 100) | (J == 0)
        options["bias"][0] = -np.inf
    elif poison == "sinks":
        options["sinks"] = np.nan
    else:
        d_out[0, 7] = np.nan
    results = []
    for more in ({}, {"alibi_slopes": 0.0}):
        out, pullback = fastattn.attention_vjp(q, k, v, **options, **more)
        results.append([out, *pullback(d_out)])
    assert_same(*results)
    assert (results[0][3][0, 500] != 0).any() or poison == "v"


@pytest.mark.parametrize(
    ("name", "batch", "L"),
    [
        ("bias", 1, 200_000),
        ("table", 1, 200_000),
        *((name, 20_000, 2) for name in ("q", "k", "v", "bias", "table", "sinks")),
    ],
)
def test_a_long_sum_into_a_broadcast_gradient_is_accurate(name, batch, L):
    def gradient(dtype, batch, L):
        q, k, v = (normal(1, n, 4, seed=n).astype(dtype) for n in (1, 4, 4))
        q = q.repeat(L, axis=1)
        arrays = {"q": q, "k": k, "v": v + 1}
        operands = [
            x if n == name else np.broadcast_to(x, (batch, *x.shape)) for n, x in arrays.items()
        ]
        bias = RelativeBias(np.zeros(1, dtype)) if name == "table" else np.zeros(4, dtype)
        out, pullback = fastattn.attention_vjp(*operands, bias=bias, sinks=np.zeros(1, dtype))
        (found,) = pullback(np.ones_like(out), wrt=["bias" if name == "table" else name])
        return found.table if name == "table" else found

    # Every row adds the same term, which is the worst case for rounding.
    want = gradient(F64, 1, 2) * (batch * L // 2)
    assert np.abs(gradient(F32, batch, L) - want).max() < 1e-6 * np.abs(want).max()
