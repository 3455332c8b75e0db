"""Calls with a Mask, a RelativeBias or a GridBias, against the arrays that those stand for."""

import numpy as np
import pytest
from structures import KINDS, NEIGHBORHOODS, check_structured, dense_neighborhood
from support import (
    F32,
    F64,
    OPTIONS,
    TYPES,
    assert_same,
    inputs,
    normal,
    options_for,
)

import fastattn
from fastattn import GridBias, Mask, RelativeBias, _core, reference


def random_call(rng, S=None):
    H, Hkv = [(1, 1), (2, 2), (4, 2), (3, 1)][rng.integers(4)]
    L = int(rng.choice([1, 3, 25, 70]))
    S = S or int(rng.choice([1, 30, 129, 420]))
    dtype = TYPES[rng.integers(len(TYPES))] if rng.random() < 0.4 else F32
    q, k, v = inputs(dtype=dtype, H=H, Hkv=Hkv, L=L, S=S, D=8)
    options = options_for([name for name in OPTIONS if rng.random() < 0.15], q, k)
    if "kv_lengths" in options:
        options["kv_lengths"] = options["kv_lengths"].clip(0)
        options.setdefault("q_offset", options["kv_lengths"] - L)
    return q, k, v, options


def some_axes(rng, shape):
    shape = tuple(n if rng.random() < 0.7 else 1 for n in shape)
    return shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.4 else shape


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_gives_what_its_array_does(kind):
    rng = np.random.default_rng(1)
    for _ in range(10):
        q, k, v, options = random_call(rng)
        options["mask"] = kind(rng, *q.shape[:3], k.shape[2])[0]
        check_structured(q, k, v, **options)


@pytest.mark.parametrize(("shape", "size", "dilation"), NEIGHBORHOODS)
def test_neighborhood(shape, size, dilation):
    mask = Mask.neighborhood(shape, size, dilation=dilation)
    assert (mask.to_dense() == dense_neighborhood(shape, size, dilation)).all()
    L = mask.shape[0]
    check_structured(*inputs(batch=(1,), H=1, L=L, S=L, D=8), mask=mask)


@pytest.mark.parametrize("n", [0, 1, 20, 600])
def test_relative_bias(n):
    rng = np.random.default_rng(n)
    for _ in range(8):
        q, k, v, options = random_call(rng)
        table = normal(
            *some_axes(rng, q.shape[:2]), 2 * n + 1, dtype=TYPES[rng.integers(len(TYPES))]
        )
        if n and rng.random() < 0.3:
            table[..., -1] = -np.inf
        if rng.random() < 0.3:
            options["mask"] = KINDS[0](rng, *q.shape[:3], k.shape[2])[0]
        check_structured(q, k, v, **{**options, "bias": RelativeBias(table[..., ::-1])})


@pytest.mark.parametrize("grid", [(1, 1), (14, 14), (5, 64), (2, 150), (140, 1), (40, 3)])
def test_grid_bias(grid):
    rng = np.random.default_rng(grid)
    for _ in range(6):
        q, k, v, options = random_call(rng, grid[0] * grid[1])
        # Eighths add up exactly, as the dense bias does.
        parts = [np.round(8 * normal(*some_axes(rng, q.shape[:3]), n)) / 8 for n in grid]
        if rng.random() < 0.3:
            options["mask"] = KINDS[1](rng, *q.shape[:3], k.shape[2])[0]
        check_structured(q, k, v, **{**options, "bias": GridBias(*parts)})


def test_a_relative_bias_for_a_large_group_of_heads():
    q, k, v = inputs(batch=(1,), H=70, L=3, S=140, D=8)
    check_structured(q, k, v, bias=RelativeBias(normal(70, 201)))


@pytest.mark.parametrize("q_offset", [-(2**63), 2**63 - 1])
def test_positions_far_beyond_the_table(q_offset):
    q, k, v = inputs()
    bias = RelativeBias(np.array([-np.inf, 0, 0], F32))
    want = fastattn.attention(q, k, v) * (q_offset < 0)
    assert_same(fastattn.attention(q, k, v, bias=bias, q_offset=q_offset), want)


@pytest.mark.parametrize("L", [1, 40])
def test_two_finite_terms_hide_nothing(L):
    lowest = np.full((L, 3), np.finfo(F32).min, F32)
    q, k, v = inputs(L=L, S=9)
    out = fastattn.attention(q, k, v, bias=GridBias(lowest, lowest))
    np.testing.assert_allclose(
        out, np.broadcast_to(v.mean(-2, keepdims=True), out.shape), atol=1e-6
    )


@pytest.mark.parametrize("L", [2, 60])
def test_what_a_mask_hides_changes_no_bit(L):
    q, k, v = inputs(L=L, S=400)
    hidden = (np.arange(400) % 50 > 40) | (np.arange(400) // 100 == 1)
    mask = Mask.from_dense(~hidden & (np.arange(400) >= np.arange(L)[:, None]))

    def results():
        out, pullback = fastattn.attention_vjp(q, k, v, mask=mask)
        return [out, *pullback(q)]

    clean = results()
    k[..., hidden, :], v[..., hidden, :] = np.nan, np.inf
    assert_same(results(), clean)


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("kind", [RelativeBias, GridBias])
def test_threads_change_no_bit(kind, shared):
    q, k, v = inputs(dtype=F64, H=2, Hkv=2, L=300, S=600, D=8)
    axes = () if shared else (2, 2)
    parts = [normal(*axes, 301)] if kind is RelativeBias else [normal(*axes, 300, 20), normal(30)]
    mask = Mask.from_blocks(normal(2, 1, 6, 12) > 0, 50, 300, 600)

    def results(threads):
        out, pullback = fastattn.attention_vjp(
            q, k, v, mask=mask, bias=kind(*parts), threads=threads
        )
        *gradients, d_bias = pullback(q, wrt=["q", "k", "v", "bias"])
        return [out, *gradients, *d_bias._parts()]

    assert_same(results(5), results(1))


def test_other_functions_take_structures():
    q, k, v = inputs(H=1, L=30, S=30)
    mask, bias = Mask.documents(normal(2, 30).astype(int)), RelativeBias(normal(9))
    distances = np.arange(30) - np.arange(30)[:, None]
    dense = {"mask": mask.to_dense(), "bias": bias.table[distances.clip(-4, 4) + 4]}
    close = {"atol": 1e-6, "rtol": 1e-5}

    rows = [29, 3, 3]
    got = fastattn.attention_weights(q, k, mask=mask, bias=bias, rows=rows)
    np.testing.assert_allclose(got, fastattn.attention_weights(q, k, rows=rows, **dense), **close)

    cache = fastattn.KVCache(2, 1, 20)
    cache.append(k, v)
    got = cache.attend(q, mask=mask, bias=bias)
    np.testing.assert_allclose(got, cache.attend(q, **dense), **close)

    operands = q[:, 0], k[:, 0], v[:, 0], normal(20)
    want = fastattn.additive_attention(*operands, mask=dense["mask"][:, 0], bias=dense["bias"])
    got = fastattn.additive_attention(*operands, mask=mask, bias=bias)
    np.testing.assert_allclose(got, want, **close)


def test_surplus_axes_of_one_are_ignored():
    q, k, v = (x[0, 0] for x in inputs(L=30, S=30))
    mask = Mask.from_rule(lambda b, h, i, j: j <= i, 30, 30)
    for function in (fastattn.attention, reference.attention):
        assert_same(function(q, k, v, mask=mask), function(q, k, v, causal=True))


def test_a_gradient_may_be_asked_for_one_part():
    q, k, v = inputs(L=30, S=30)
    options = {"bias": GridBias(normal(30, 5), normal(30, 6))}
    out, stats = np.empty_like(q), np.empty_like(q[..., :2])
    _core.forward(q, k, v, options, out, None, stats)
    want = fastattn.attention_vjp(q, k, v, **options)[1](q, ["bias"])[0].by_column
    got = np.full_like(want, np.nan)
    _core.backward(q, k, v, options, out, stats, q, None, None, None, None, (None, got), None)
    assert_same(got, want)


@pytest.mark.parametrize("L", [2, 60])
def test_no_content_of_a_mask_is_unsafe(L):
    rng = np.random.default_rng(L)
    q, k, v = inputs(L=L, S=300)
    for _ in range(20):
        rows, words = (rng.integers(-20, 320, shape, np.int32) for shape in [(L, 3), 400])
        for x in (rows, words):
            x[rng.random(x.shape) < 0.05] = rng.choice([-(2**31), 2**31 - 1])
        out, pullback = fastattn.attention_vjp(
            q, k, v, mask=Mask._from_parts(rows, words, (L, 300))
        )
        assert np.abs(out).max() <= np.abs(v).max()
        pullback(q)


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (ValueError, r"mask has shape \(1, 4, 4\)", {"mask": Mask.documents([0] * 4)}),
        (ValueError, "mask", {"mask": Mask.from_rule(lambda *_: True, 4, 6, heads=3)}),
        (ValueError, "mask", {"mask": Mask.from_dense(np.ones((2, 1, 1, 4, 6), bool))}),
        (
            ValueError,
            "damaged",
            {"mask": Mask._from_parts(np.zeros((3, 3), "i4"), np.zeros(0, "i4"), (4, 6))},
        ),
        (TypeError, "as mask", {"bias": Mask.documents([0])}),
        (TypeError, "as bias", {"mask": RelativeBias([0.0])}),
        (TypeError, "key_mask", {"key_mask": Mask.documents([0])}),
        (TypeError, "bias.table", {"bias": RelativeBias([1])}),
        (ValueError, "bias.table", {"bias": RelativeBias(np.zeros((3, 5)))}),
        (ValueError, "odd", {"bias": RelativeBias._from_parts(np.zeros(0))}),
        (ValueError, "q_offset", {"bias": RelativeBias([0.0]), "kv_lengths": 5}),
        (ValueError, "6 keys", {"bias": GridBias(np.zeros((4, 2)), np.zeros((4, 2)))}),
        (ValueError, "by_column", {"bias": GridBias(np.zeros((4, 2)), np.zeros((5, 3)))}),
    ],
)
def test_bad_structures_are_refused(error, words, options):
    with pytest.raises(error, match=words):
        fastattn.attention(*inputs(L=4, S=6), **options)
