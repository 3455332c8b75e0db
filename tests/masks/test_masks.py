"""Hard cases of visibility: empty rows, hidden poison, and masks of every shape."""

import math

import numpy as np
import pytest
from oracle import Dense, eps, sums_type
from support import (
    F32,
    F64,
    PATHS,
    assert_same,
    assert_within,
    check,
    every_path,
    every_type,
    everything,
    inputs,
    normal,
    peak_allocation,
    two_paths,
)

import fastattn


def hide_with(how, keep):
    return {"mask": keep} if how == "mask" else {"bias": np.where(keep, 0, -np.inf).astype(F32)}


@every_type
@every_path
@pytest.mark.parametrize("how", ["mask", "bias"])
def test_a_hidden_row_is_zero_and_leaves_the_others_alone(how, path, dtype, target):
    q, k, v = inputs(path, dtype, D=8)
    keep = np.ones(PATHS[path], bool)
    whole = everything(q, k, v, **hide_with(how, keep))
    keep[1] = False
    out, lse, dq, *rest = got = everything(q, k, v, **hide_with(how, keep))
    assert (out[:, :, 1] == 0).all() and (dq[:, :, 1] == 0).all()
    assert (lse[:, :, 1] == -np.inf).all()
    assert all(np.isfinite(x).all() for x in rest)
    assert_same([np.delete(x, 1, 2) for x in got[:3]], [np.delete(x, 1, 2) for x in whole[:3]])

    q[:, :, 1] = np.nan
    assert_same(everything(q, k, v, **hide_with(how, keep)), got)


@every_type
@every_path
@pytest.mark.parametrize("how", ["kv_lengths", "key_mask"])
def test_an_empty_sequence_is_zero(how, path, dtype, target):
    q, k, v = inputs(path, dtype, D=8)
    lengths = np.array([0, k.shape[2]])
    value = lengths if how == "kv_lengths" else np.arange(k.shape[2]) < lengths[:, None]
    out, lse, *gradients = got = everything(q, k, v, **{how: value})
    assert all((x[0] == 0).all() for x in (out, *gradients)) and (lse[0] == -np.inf).all()
    assert_same([x[1] for x in got], [x[1] for x in everything(q, k, v)])


@every_type
@pytest.mark.parametrize(("L", "S"), [(5, 2), (150, 37)])
def test_causal_with_more_queries_than_keys(L, S, dtype):
    q, k, v = inputs(dtype=dtype, L=L, S=S)
    check(q, k, v, causal=True)
    out, lse, dq, _, _ = (x[:, :, : L - S] for x in everything(q, k, v, causal=True))
    assert (out == 0).all() and (dq == 0).all() and (lse == -np.inf).all()


@every_type
@every_path
def test_the_lse_of_a_hidden_row_is_its_sink(path, dtype, target):
    sinks = np.array([1.5, -300.0])
    out, lse, *gradients = everything(*inputs(path, dtype, D=4), mask=False, sinks=sinks)
    assert all((x == 0).all() for x in (out, *gradients))
    assert (lse == sinks[:, None]).all()


@every_type
@every_path
@pytest.mark.parametrize("how", ["mask", "key_mask", "bias"])
def test_left_padding_is_as_if_cut_off(how, path, dtype, target):
    cut = 2500 if "split" in path else 200
    q, k, v = inputs(path, dtype, S=cut + 70, D=8)
    keep = np.arange(cut + 70) >= cut
    options = {"key_mask": keep} if how == "key_mask" else hide_with(how, keep)
    out, _, dq, dk, dv, *_ = everything(q, k, v, **options)
    dense = Dense(q, k[:, :, cut:], v[:, :, cut:])
    wanted = dense.gradients(normal(*out.shape, dtype=dtype, seed=6), target)
    assert_within(out, dense.out, dense.out_error(target))
    for name, got in {"q": dq, "k": dk[:, :, cut:], "v": dv[:, :, cut:]}.items():
        assert_within(got, *wanted[name], name)
    assert (dk[:, :, :cut] == 0).all() and (dv[:, :, :cut] == 0).all()


@every_type
@every_path
@pytest.mark.parametrize("huge", ["float32 min", "-1e9", "float64 min", "float64 max"])
def test_a_huge_finite_bias_hides_nothing(huge, path, dtype, target):
    q, k, v = inputs(path, dtype, D=8)
    values = {"float32 min": np.finfo(F32).min, "-1e9": np.float32(-1e9)}
    values |= {"float64 min": np.finfo(F64).min, "float64 max": np.finfo(F64).max}
    bias = np.zeros(PATHS[path], values[huge].dtype)
    bias[1] = values[huge]
    out, pullback = fastattn.attention_vjp(q, k, v, bias=bias)
    if (huge, dtype) != ("-1e9", F64):
        even = Dense(q, k, v, scale=0)
        assert_within(out[:, :, 1], even.out[:, :, 1], even.out_error(target)[:, :, 1])

    # Each row's weights sum to 1, so dv summed over keys is d_out summed over rows.
    d_out = normal(*out.shape, dtype=dtype)
    dq, dk, dv = (x.astype(F64) for x in pullback(d_out))
    assert np.isfinite(dq).all() and np.isfinite(dk).all()
    d_out = d_out.astype(F64)
    error = 4 * eps(sums_type(dtype)) * np.abs(d_out).sum(axis=(1, 2))
    error += eps(dtype) / 2 * np.abs(dv).sum(axis=(1, 2))
    exact = np.apply_along_axis(math.fsum, 1, dv[:, 0])
    assert_within(exact, d_out.sum(axis=(1, 2)), error)


def hidden_from_all(how, L, S):
    """Return options, and the keys that they hide from every query."""
    j = np.arange(S)
    scattered = j % 7 == 3
    return {
        "mask": (hide_with("mask", np.tile(~scattered, (L, 1))), scattered),
        "bias": (hide_with("bias", ~scattered), scattered),
        "key_mask": ({"key_mask": ~scattered}, scattered),
        "causal": ({"causal": True, "q_offset": S - L - 9}, j >= S - 9),
        "window": ({"window": (50, 2), "q_offset": 61}, (j < 11) | (j > 62 + L)),
        "kv_lengths": ({"kv_lengths": S - 9}, j >= S - 9),
    }[how]


@every_type
@every_path
@pytest.mark.parametrize("how", ["mask", "bias", "key_mask", "causal", "window", "kv_lengths"])
def test_what_is_hidden_changes_nothing(how, path, dtype, target):
    q, k, v = inputs(path, dtype, batch=(1,), D=5)
    options, hidden = hidden_from_all(how, *PATHS[path])
    k[:, :, hidden] = v[:, :, hidden] = 0
    want = everything(q, k, v, **options)
    huge = 6e4 if dtype == np.float16 else 1e38
    for in_k, in_v in [(np.nan, 0), (0, np.nan), (np.inf, -np.inf), (0, huge), (huge, huge)]:
        k[:, :, hidden], v[:, :, hidden] = in_k, in_v
        assert_same(everything(q, k, v, **options), want)


@every_path
def test_what_is_hidden_changes_nothing_beside_other_options(path, target):
    q, k, v = inputs(path, D=5)
    options, hidden = hidden_from_all("mask", *PATHS[path])
    bias = normal(*PATHS[path])
    options |= {"softcap": 2.0, "sinks": np.ones(2), "dropout": 0.2, "seed": 1, "bias": bias}
    want = everything(q, k, v, **options)
    k[:, :, hidden] = v[:, :, hidden] = np.nan
    bias[0, hidden], bias[1, hidden] = np.nan, np.inf
    assert_same(everything(q, k, v, **options), want)


@every_type
@every_path
@pytest.mark.parametrize("how", ["mask", "bias", "causal", "window"])
@pytest.mark.parametrize("where", ["k", "v"])
def test_poison_reaches_only_the_row_that_sees_it(where, how, path, dtype, target):
    q, k, v = inputs(path, dtype, batch=(1,), D=5)
    L, S = PATHS[path]
    options = {"causal": {"causal": True}, "window": {"window": (70, 0)}}.get(how)
    options = options or hide_with(how, np.tri(L, S, S - L, dtype=bool))
    want = everything(q, k, v, **options)
    {"k": k, "v": v}[where][:, :, -1] = np.nan
    got = everything(q, k, v, **options)
    assert np.isnan(got[0][:, :, -1]).all()
    assert_same([x[:, :, :-1] for x in got[:3]], [x[:, :, :-1] for x in want[:3]])


@every_type
@every_path
def test_d_out_of_a_hidden_row_changes_nothing(path, dtype, target):
    q, k, v = inputs(path, dtype, batch=(1,), D=5)
    options = {"mask": np.arange(q.shape[2])[:, None] != 1, "sinks": np.ones(2)}
    out, pullback = fastattn.attention_vjp(q, k, v, **options)
    d_out, wrt = normal(*out.shape, dtype=dtype), ("q", "k", "v", "sinks")
    want = pullback(d_out, wrt)
    d_out[:, 0, 1], d_out[:, 1, 1] = np.nan, np.inf
    assert_same(pullback(d_out, wrt), want)


@every_path
@pytest.mark.parametrize("where", ["q", "k", "d_out"])
def test_a_nan_row_spoils_only_the_gradients_of_its_keys(where, path, target):
    q, k, v = inputs(path, batch=(1,), D=5)
    d_out = normal(*q.shape)

    def dk_and_dv():
        return fastattn.attention_vjp(q, k, v, window=(9, 0))[1](d_out, ("k", "v"))

    want = dk_and_dv()
    {"q": q, "k": k, "d_out": d_out}[where][:, :, -1] = np.nan
    got = dk_and_dv()
    assert all(np.isnan(x[:, :, -10:]).all() for x in got)
    assert_same([x[:, :, :-10] for x in got], [x[:, :, :-10] for x in want])


MASK_SHAPES = ["", "S", "LS", "B11S", "H1S", "L1", "B1LS", "BH11", "transposed", "reversed"]


@every_type
@two_paths
@pytest.mark.parametrize("axes", MASK_SHAPES)
def test_masks_and_biases_broadcast(axes, path, dtype):
    q, k, v = inputs(path, dtype, H=4, Hkv=2, D=4)
    L, S = PATHS[path]
    if axes == "transposed":
        x = normal(S, L, dtype=dtype).T
    elif axes == "reversed":
        x = normal(L, 2 * S, dtype=dtype)
    else:
        x = normal(*({"B": 2, "H": 4, "L": L, "S": S, "1": 1}[c] for c in axes), dtype=dtype)
    mask = np.asarray(x > -0.5)
    if axes == "reversed":
        x, mask = x[::-1, ::-2], mask[::-1, ::-2]
    check(q, k, v, mask=mask)
    check(q, k, v, bias=x)


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_masks_and_biases_are_read_in_place(name):
    q, k, v = inputs(L=512, S=1024, D=1)
    for x in (normal(1024), normal(512, 1), normal(512, 1024), normal(1024, 512).T):
        options = {name: x > 0 if name == "mask" else x.astype(np.float16)}
        assert peak_allocation(lambda o=options: fastattn.attention(q, k, v, **o)) < 100_000


@pytest.mark.parametrize(("L", "S"), [(200, 400), (4, 2300)])
@pytest.mark.parametrize("pattern", ["causal", "blocks", "one seen", "one hidden"])
def test_masks_with_whole_tiles_seen_and_hidden(pattern, L, S):
    i, j = np.arange(L)[:, None], np.arange(S)
    lone = (j == (i * 61 + 127) % S) & (i % 67 == 0)
    mask = {
        "causal": j <= i + S - L,
        "blocks": (i // 64 + j // 128) % 2 == 0,
        "one seen": lone,
        "one hidden": ~lone,
    }[pattern]
    check(*inputs(L=L, S=S, D=4), mask=np.stack([mask, mask[::-1, ::-1]])[:, None])


@two_paths
def test_any_nonzero_byte_of_a_mask_is_true(path, target):
    q, k, v = inputs(path)
    raw = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 128, 255]), PATHS[path])
    want = fastattn.attention(q, k, v, mask=raw != 0)
    assert_same(fastattn.attention(q, k, v, mask=raw.view(bool)), want)


@every_type
@pytest.mark.parametrize("H", [1, 8])
def test_causal_with_kv_lengths_needs_q_offset(H, dtype, target):
    q, k, v = inputs(dtype=dtype, H=H, L=3, S=10)
    with pytest.raises(ValueError, match="q_offset"):
        fastattn.attention(q, k, v, causal=True, kv_lengths=[10, 4])
    out = fastattn.attention(q, k, v, causal=True, kv_lengths=[10, 4], q_offset=[7, 1])
    for b, n in enumerate([10, 4]):
        alone = Dense(q[b], k[b, :, :n], v[b, :, :n], causal=True)
        assert_within(out[b], alone.out, alone.out_error(target))


@every_type
@pytest.mark.parametrize("L", [5, 150])
def test_a_window_of_one_key_returns_v(L, dtype, target):
    q, k, v = inputs(dtype=dtype, Hkv=2, L=L, S=L)
    assert_same(fastattn.attention(q, k, v, window=(0, 0)), v)


@every_type
@two_paths
def test_softcap_does_not_revive_hidden_keys(path, dtype):
    q, k, v = inputs(path, dtype, S=65)
    check(q, k, v, softcap=1)
    for how in ("mask", "bias"):
        check(q, k, v, softcap=1, **hide_with(how, np.arange(65) % 3 == 0))
