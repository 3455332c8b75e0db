"""The drop-in against jax.nn.dot_product_attention."""

import inspect

import numpy as np
import pytest
from support import normal

jax = pytest.importorskip("jax")

from jax_support import assert_same  # noqa: E402

from fastattn.jax import dot_product_attention  # noqa: E402

Q, K, V = normal(2, 5, 4, 8), normal(2, 9, 2, 8, seed=1), normal(2, 9, 2, 8, seed=2)
KEEP, BIAS = (normal(2, 1, 5, 9) > -1) | (np.arange(9) == 0), normal(4, 5, 9)
LENGTHS = np.int32([12, 4])


def with_gradients(function, arrays, **arguments):
    def loss(arrays):
        out, residual = function(**arrays, **arguments, return_residual=True)
        return (out * out).sum() + residual[0, 0].sum(), (out, residual)

    return jax.jit(jax.grad(loss, has_aux=True))(arrays)


def test_the_signature():
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(f).parameters.values()]
        for f in (dot_product_attention, jax.nn.dot_product_attention)
    )
    assert ours == theirs


@pytest.mark.parametrize(
    ("arrays", "arguments"),
    [
        ({"bias": BIAS, "scale": 0.5}, {"mask": KEEP, "implementation": "xla"}),
        ({}, {"is_causal": True, "key_value_seq_lengths": LENGTHS, "scale": 0.3}),
        ({}, {"query_seq_lengths": np.int32([7, 2]), "local_window_size": 2}),
        ({}, {"local_window_size": (-1, 3), "bias": np.arange(9)}),
        (
            {"query": Q[0], "key": K[0], "value": V[0]},
            {"local_window_size": (1, 5), "is_causal": 1},
        ),
    ],
    ids=["arrays", "causal", "padded queries", "window ahead", "no batch"],
)
def test_results_and_gradients(arrays, arguments):
    arrays = {"query": Q, "key": K, "value": V} | arrays
    assert_same(
        with_gradients(dot_product_attention, arrays, **arguments),
        with_gradients(jax.nn.dot_product_attention, arrays, **arguments),
    )


def test_traced_windows():
    def mapped(function):
        call = jax.vmap(lambda a, b: function(Q, K, V, local_window_size=(a, b)))
        return jax.jit(call)(np.int32([2, -1, 2**31 - 1, -3]), np.int32([0, 2, 2**20, 1]))

    ours, theirs = mapped(dot_product_attention), mapped(jax.nn.dot_product_attention)
    assert_same(ours[:2], theirs[:2])
    assert_same(ours[2], dot_product_attention(Q, K, V))
    assert not ours[3].any()


@pytest.mark.slow
def test_bfloat16():
    arrays = {"query": Q, "key": K, "value": V}
    halves = {name: x.astype(jax.numpy.bfloat16) for name, x in arrays.items()}
    wide = {name: x.astype(np.float32) for name, x in halves.items()}
    want = with_gradients(jax.nn.dot_product_attention, wide)
    want = jax.tree.map(lambda x: x.astype(jax.numpy.bfloat16), want)
    assert_same(with_gradients(dot_product_attention, halves), want, 2**-6)


@pytest.mark.parametrize(
    "arguments",
    [{"mask": False}, {"key_value_seq_lengths": np.int32([0, -2])}, {"local_window_size": -1}],
    ids=["mask", "lengths", "window"],
)
def test_a_row_that_sees_no_key_gives_0(arguments):
    out, residual = dot_product_attention(Q, K, V, **arguments, return_residual=True)
    assert not out.any()
    assert_same(residual, jax.numpy.full(Q.shape[:-1], np.float32(-0.7) * np.finfo("f").max))


@pytest.mark.parametrize(
    "wrong",
    [
        {"query": Q[None]},
        {"query": Q[:1]},
        {"query": Q.astype(np.float16)},
        {"value": V[..., :4]},
        {"mask": BIAS},
        {"bias": BIAS[:3]},
        {"query_seq_lengths": np.int32([1])},
        {"key_value_seq_lengths": np.float32([1, 2])},
        {"local_window_size": (1, 2, 3)},
        {"implementation": "cudnn"},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_bad_input_is_named_while_tracing(wrong):
    arguments = {"query": Q, "key": K, "value": V} | wrong
    with pytest.raises(ValueError, match=rf"\b{next(iter(wrong))}\b"):
        jax.eval_shape(lambda: dot_product_attention(**arguments))


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize(
    "transform", [jax.jit, pytest.param(lambda f: f, marks=pytest.mark.slow)], ids=["jit", "eager"]
)
def test_jaxs_strict_and_debugging_modes(transform, residual):
    """The second sequence has no key. No promotion, infinity or NaN of ours may show."""
    arrays = [x.astype(jax.numpy.bfloat16) for x in (Q, K, V)]
    lengths = {"query_seq_lengths": np.int32([5, 2]), "key_value_seq_lengths": np.int32([9, 0])}

    def loss(q, scale):
        result = dot_product_attention(
            q, *arrays[1:], scale=scale, local_window_size=3, return_residual=residual, **lengths
        )
        return jax.tree.leaves(result)[0].sum(), result

    def run():
        return transform(jax.grad(loss, (0, 1), has_aux=True))(arrays[0], 0.5), loss(arrays[0], 0.5)

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_infs(True),
        jax.debug_nans(True),
        jax.checking_leaks(),
    ):
        got = run()
    assert_same(got, run(), 0)
