"""attention_vjp's interface, and its gradients by finite differences of the kernel itself."""

import gc

import numpy as np
import pytest
from support import (
    F16,
    F32,
    F64,
    OPTIONS,
    assert_same,
    every_path,
    every_type,
    inputs,
    normal,
    options_for,
    two_paths,
)

import fastattn

ALL = ("q", "k", "v", "bias", "sinks")


def slope_along(step, name, arguments, d_out):
    """A central difference: with steps of 1e-5, its error is near 1e-10 of the slope."""
    up, down = (arguments | {name: arguments[name] + s} for s in (step, -step))
    return ((fastattn.attention(**up) - fastattn.attention(**down)) * d_out).sum() / 2


@every_path
@pytest.mark.parametrize("names", [(), *([name] for name in OPTIONS), OPTIONS], ids="+".join)
def test_finite_differences_along_a_random_direction(names, path, target):
    q, k, v = inputs(path, F64, D=4, Dv=3)
    arguments = {"q": q, "k": k, "v": v, **options_for(names, q, k)}
    out, pullback = fastattn.attention_vjp(**arguments)
    d_out = normal(*out.shape, dtype=F64)
    wrt = tuple(name for name in ALL if name in arguments)
    for name, gradient in zip(wrt, pullback(d_out, wrt=wrt), strict=True):
        step = 1e-5 * normal(*gradient.shape, dtype=F64, seed=9)
        want = slope_along(step, name, arguments, d_out)
        assert (gradient * step).sum() == pytest.approx(want, rel=1e-8, abs=1e-13), name


def test_finite_differences_of_every_element(target):
    q, k, v = inputs(dtype=F64, L=3, S=17, D=2)
    arguments = {"q": q, "k": k[:1], "v": v, **options_for(OPTIONS, q, k)}
    arguments["bias"] = arguments["bias"][0, :, :1]
    out, pullback = fastattn.attention_vjp(**arguments)
    d_out = normal(*out.shape, dtype=F64)
    for name, gradient in zip(ALL, pullback(d_out, wrt=ALL), strict=True):
        steps = 1e-5 * np.eye(gradient.size).reshape(-1, *gradient.shape)
        want = [slope_along(step, name, arguments, d_out) / 1e-5 for step in steps]
        assert np.abs(want).max() > 1e-3
        np.testing.assert_allclose(gradient.ravel(), want, rtol=0, atol=1e-9, err_msg=name)


@every_type
@every_path
def test_the_result_is_that_of_attention(path, dtype, target):
    q, k, v = inputs(path, dtype, D=4)
    options = options_for(OPTIONS, q, k)
    out, _ = fastattn.attention_vjp(q, k, v, **options)
    assert_same(out, fastattn.attention(q, k, v, **options))


@two_paths
def test_wrt_picks_and_orders_the_gradients(path, target):
    q, k, v = inputs(path)
    out, pullback = fastattn.attention_vjp(q, k, v, **options_for(["bias", "sinks"], q, k))
    d_out = normal(*out.shape)
    want = dict(zip(ALL, pullback(d_out, wrt=ALL), strict=True))
    assert_same(pullback(d_out), [want["q"], want["k"], want["v"]])
    for wrt in [*((name,) for name in ALL), ("sinks", "v", "q"), ("bias", "k")]:
        got = pullback(d_out, wrt=wrt)
        assert type(got) is tuple
        assert_same(got, [want[name] for name in wrt])


def test_a_pullback_can_be_called_again_and_keeps_its_inputs_alive():
    out, pullback = fastattn.attention_vjp(*inputs(), bias=normal(150))
    d_out = normal(*out.shape)
    before = d_out.copy()
    first = pullback(d_out)
    kept = [x.copy() for x in first]
    del out
    gc.collect()
    fastattn.attention(*(np.full_like(x, np.nan) for x in inputs()))
    assert_same(pullback(2 * d_out), [2 * x for x in kept])
    assert_same([*first, d_out], [*kept, before])


def test_gradients_have_their_inputs_shapes_and_types():
    q, k, v = inputs(H=4, Hkv=2)
    arrays = q, k[:1].astype(F16), v[0].astype(F16), normal(4, 1, 150, dtype=F64), normal(1)
    out, pullback = fastattn.attention_vjp(**dict(zip(ALL, arrays, strict=True)))
    gradients = pullback(np.ones(out.shape, F32), wrt=ALL)
    assert [(x.shape, x.dtype) for x in gradients] == [(x.shape, x.dtype) for x in arrays]


def test_d_out_may_be_a_list_or_another_float_type():
    out, pullback = fastattn.attention_vjp(*inputs("few"))
    d_out = normal(*out.shape, dtype=F16)
    want = pullback(d_out.astype(F32))
    for given in (d_out, d_out.astype(F64), d_out.tolist()):
        assert_same(pullback(given), want)
