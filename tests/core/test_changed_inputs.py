"""A pullback gives the gradients of the call as it was, or refuses."""

import numpy as np
import pytest
from oracle import Dense
from support import BF16, F16, F32, assert_same, every_type, inputs, normal, options_for

import fastattn

ARRAYS = ("mask", "key_mask", "bias", "q_offset", "kv_lengths", "alibi_slopes", "sinks")


@every_type
def test_the_result_may_be_written_to(dtype):
    q, k, v = inputs(dtype=dtype)
    out, pullback = fastattn.attention_vjp(q, k, v, causal=True, dropout=0.2)
    want = pullback(q)
    for _ in range(2):
        out += q
        assert_same(pullback(q), want)


@pytest.mark.parametrize("name", ["q", "k", "v", *ARRAYS])
def test_a_changed_input_is_refused_until_it_is_put_back(name):
    q, k, v = inputs()
    given = {"q": q, "k": k, "v": v, **options_for(ARRAYS, q, k)}
    _, pullback = fastattn.attention_vjp(**given)
    d_out, x = q.copy(), given[name].reshape(-1)
    want, before = pullback(d_out), x[0]
    x[0] = not before if x.dtype == bool else before - 1
    with pytest.raises(ValueError, match=rf"\b{name}\b.*changed after attention_vjp"):
        pullback(d_out)
    x[0] = before
    assert_same(pullback(d_out), want)


def test_changed_lists_and_structures_are_refused():
    q, k, v = inputs()
    window, table = [5, 5], normal(2, 7)
    _, pullback = fastattn.attention_vjp(q, k, v, window=window, bias=fastattn.RelativeBias(table))
    window[0] += 1
    with pytest.raises(ValueError, match="window changed"):
        pullback(q)
    window[0] -= 1
    table *= -1
    with pytest.raises(ValueError, match=r"bias\.table changed"):
        pullback(q)


VIEWS = {
    "dense": lambda x: x,
    "reversed": lambda x: x[::-1, ::-1, ::-1],
    "strided": lambda x: x[:, ::2, 1::3],
    "short rows": lambda x: x[:, :, :5],
    "transposed": lambda x: x.transpose(1, 0, 2)[:, :2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("dtype", ["f2", "f8"])
def test_any_element_of_any_view_counts_and_no_other(view, dtype):
    whole = normal(3, 4000, 21, dtype=dtype)
    q = VIEWS[view](whole)
    k = normal(1, q.shape[-1], dtype=dtype)
    out, pullback = fastattn.attention_vjp(q, k, k, threads=2)
    rng = np.random.default_rng(0)
    for at in [..., (0, 0, 0), (-1, -1, -1), *(tuple(rng.integers(q.shape)) for _ in range(10))]:
        q[at] *= -1
        with pytest.raises(ValueError, match="q changed"):
            pullback(out)
        q[at] *= -1
    kept = q.copy()
    whole[...] = 0
    q[...] = kept
    assert pullback(out)[0].shape == q.shape


def test_keys_past_their_lengths_may_change():
    q, k, v = inputs()
    _, pullback = fastattn.attention_vjp(q, k, v, kv_lengths=[100, 7])
    want = pullback(q)
    k[0, :, 100:] = v[1, :, 7:] = np.nan
    assert_same(pullback(q), want)
    v[1, :, 6] = 0
    with pytest.raises(ValueError, match="v changed"):
        pullback(q)


@pytest.mark.parametrize(("dtype", "limit"), [(BF16, 5e-3), (F16, 6e-4)], ids=str)
def test_half_gradients_come_from_the_unrounded_result(dtype, limit):
    q, k, v = inputs(dtype=F32, batch=(), H=1, L=32, S=4096, D=64)
    q, k, v, d_out = (x.astype(dtype) for x in (q, k, v + 4, normal(*q.shape)))
    out, pullback = fastattn.attention_vjp(q, k, v)
    assert_same(out, fastattn.attention(q, k, v))
    wanted = Dense(q, k, v).gradients(d_out)
    for got, (want, _) in zip(pullback(d_out), wanted.values(), strict=True):
        assert np.linalg.norm(got.astype(F32) - want) < limit * np.linalg.norm(want)
