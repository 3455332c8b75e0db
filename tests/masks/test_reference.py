"""The definition itself, and the oracle that the gradient tests lean on."""

import math

import numpy as np
import pytest
from oracle import Dense
from support import F32, F64, OPTIONS, assert_within, inputs, normal, options_for

from fastattn import reference

Q = [[1, 0, 2], [2, 2, 2], [2, 1, 3]]
K = [[0, 1, 1], [4, 4, 0], [2, 3, 1]]
V = [[1, 2, 3], [2, 8, 0], [2, 6, 3]]


def test_worked_example():
    out, lse = reference.attention(Q, K, V, scale=1, return_lse=True)
    np.testing.assert_allclose(out[0], [1.9366, 6.6831, 1.5951], rtol=0, atol=5e-5)
    assert lse[0] == pytest.approx(math.log(math.exp(2) + 2 * math.exp(4)), rel=1e-15)


def test_steps_apply_in_the_documented_order():
    """One query at position 1, worked with scalars."""
    bias, slope, sink = [0.5, -1.0, 2.0], 0.25, 1.5
    dots = [2, 4, 4]
    scores = [3 * math.tanh(0.5 * dots[j] / 3) + bias[j] - slope * abs(1 - j) for j in range(3)]
    total = sum(map(math.exp, [*scores, sink]))
    want = sum(math.exp(s) / total * np.array(row) for s, row in zip(scores, V, strict=True))
    options = {"bias": bias, "alibi_slopes": slope, "sinks": sink, "q_offset": 1}
    out, lse = reference.attention(Q[:1], K, V, scale=0.5, softcap=3, return_lse=True, **options)
    np.testing.assert_allclose(out[0], want, rtol=1e-14)
    assert lse[0] == pytest.approx(math.log(total), rel=1e-14)


@pytest.mark.parametrize(
    ("options", "picture"),
    [
        ({"causal": True}, "11110 11111"),
        ({"causal": True, "q_offset": 0}, "10000 11000"),
        ({"causal": True, "q_offset": -1}, "00000 10000"),
        ({"window": (1, 0)}, "00110 00011"),
        ({"window": (0, 2), "q_offset": 1}, "01110 00111"),
        ({"window": (None, 1), "q_offset": 0}, "11000 11100"),
        ({"window": (1, None)}, "00111 00011"),
        ({"kv_lengths": 3}, "11100 11100"),
        ({"kv_lengths": 3, "window": (0, 0)}, "00100"),
        ({"key_mask": [0, 1, 1, 0, 1]}, "01101 01101"),
        ({"mask": [[True], [False]]}, "11111 00000"),
        ({"bias": [0, -np.inf, 0, 0, 0]}, "10111 10111"),
        ({"q_offset": 2**62 + 1, "window": (2**62, 2**62)}, "01111 00111"),
    ],
)
def test_which_keys_are_visible(options, picture):
    want = [[c == "1" for c in row] for row in picture.split()]
    weights = reference.attention(np.ones((len(want), 1)), np.ones((5, 1)), np.eye(5), **options)
    assert (weights > 0).tolist() == want


def test_reference_refuses_to_guess_positions():
    with pytest.raises(ValueError, match="q_offset"):
        reference.attention(*inputs("few"), causal=True, kv_lengths=4)


def test_reference_ignores_what_is_hidden():
    q, k, v = inputs("few", S=6)
    want = reference.attention(q, k, v, causal=True)
    k[..., -1, :], v[..., -1, :] = np.inf, np.nan
    got = reference.attention(q, k, v, causal=True)
    np.testing.assert_array_equal(got[..., :-1, :], want[..., :-1, :])
    assert np.isnan(got[..., -1, :]).all()


@pytest.mark.parametrize(("dtype", "bias"), [(F32, -1e9), (F32, -1e300), (F64, -1e300)])
def test_a_huge_bias_rounds_the_scores_away(dtype, bias):
    q, k, v = inputs("few", dtype, batch=(), H=1)
    out = reference.attention(q, k, v, bias=bias)
    assert_within(out[0, 0], v[0].astype(F64).mean(axis=0), 1e-15)


@pytest.mark.parametrize("names", [*([name] for name in OPTIONS), OPTIONS], ids="+".join)
def test_oracle_agrees_with_the_reference_and_its_finite_differences(names):
    q, k, v = inputs(dtype=F64, H=4, Hkv=2, L=5, S=19, D=3, Dv=2)
    arguments = {"q": q, "k": k[:1], "v": v, **options_for(names, q, k)}
    dense = Dense(**arguments)
    assert_within(dense.out, reference.attention(**arguments), dense.out_error("generic"))
    d_out = normal(*dense.out.shape, dtype=F64)
    for name, (gradient, _) in dense.gradients(d_out).items():
        step = 1e-5 * normal(*gradient.shape, dtype=F64, seed=9)
        up, down = (arguments | {name: arguments[name] + s} for s in (step, -step))
        change = (reference.attention(**up) - reference.attention(**down)) / 2
        assert (gradient * step).sum() == pytest.approx((change * d_out).sum(), rel=1e-7, abs=1e-13)


def test_the_error_bounds_are_tight():
    """Float32 results are held to about five digits of the values' size, even in the worst row."""
    q, k, v = inputs()
    dense = Dense(q, k, v)
    assert dense.out_error("generic").max() < 4e-6
    for gradient, error in dense.gradients(normal(*dense.out.shape)).values():
        assert error.max() < 1e-4 * np.abs(gradient).max()
    with pytest.raises(AssertionError):
        assert_within((dense.out + 5e-6).astype(F32), dense.out, dense.out_error("generic"))
