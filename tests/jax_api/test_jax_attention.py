"""fastattn.jax.attention against the NumPy functions, under each of JAX's transformations."""

import doctest
import functools
import inspect
from unittest import mock

import numpy as np
import pytest
from children import python, run
from support import normal

import fastattn
from fastattn import GridBias, Mask, RelativeBias, _core

jax = pytest.importorskip("jax")

import jax_support  # noqa: E402

import fastattn.jax  # noqa: E402
from fastattn.jax import attention  # noqa: E402

jnp = jax.numpy
assert_same = functools.partial(jax_support.assert_same, error=0)
Q, K, V = normal(2, 4, 5, 8), normal(2, 2, 6, 8, seed=1), normal(1, 2, 6, 3, seed=2)
FIXED = {"causal": True, "softcap": 3.0, "window": [3, None], "scale": 0.4, "threads": 2}
TRACED = {
    "mask": normal(5, 6) > -1,
    "key_mask": np.int32([[1, 1, 0, 1, 1, 1]]),
    "q_offset": np.int32([1, 0]),
    "kv_lengths": np.int32([6, 4]),
    "alibi_slopes": np.float32([0.1, 0.2, 0.3, 0.4]),
}
BIASES = {
    "array": normal(4, 1, 6),
    "relative": RelativeBias(normal(4, 5)),
    "grid": GridBias(normal(2, 4, 5, 2), normal(5, 3)),
}


def stacked(results):
    return jax.tree.map(lambda *parts: np.stack(parts), *results)


def test_it_takes_every_option_but_out():
    ours, core = (inspect.signature(f).parameters for f in (attention, fastattn.attention))
    assert {name: p.default for name, p in ours.items()} == {
        name: p.default for name, p in core.items() if name != "out"
    }


@pytest.mark.parametrize("bias", BIASES)
def test_results_and_gradients_have_the_bits_of_numpy(bias):
    inputs = {"q": Q, "k": K, "v": V, "bias": BIASES[bias], "sinks": normal(4)}
    fixed = FIXED | {"dropout": 0.2, "seed": 2**63 + 5}
    want, pullback = fastattn.attention_vjp(**inputs, **fixed, **TRACED)

    @jax.jit
    def both(inputs, traced):
        out, pull = jax.vjp(lambda given: attention(**given, **fixed, **traced), inputs)
        return out, pull(out)[0]

    gradients = dict(zip(inputs, pullback(want, list(inputs)), strict=True))
    assert_same(both(inputs, TRACED), (want, gradients))


@pytest.mark.parametrize(
    ("q", "k", "layout"),
    [
        (Q[0, 0], K[0, 0], "HLD"),
        (Q[0, 0], K[0, 0, :, None], "LHD"),
        (Q[:, None], K[0], "HLD"),
        (Q[:, :, :0], K, "HLD"),
        (Q.astype(np.float16), K[:, :, :0].astype(np.float16), "HLD"),
    ],
    ids=["2-D", "2-D query", "5-D", "no queries", "no keys"],
)
def test_shapes(q, k, layout):
    want = fastattn.attention(q, k, k, layout=layout, return_lse=True)
    assert_same(attention(q, k, k, layout=layout, return_lse=True), want)


def test_the_gradient_of_lse():
    def plain(q, k):
        return jax.nn.logsumexp(q @ k.T, axis=1).sum()

    def ours(q, k):
        return attention(q, k, k, scale=1, return_lse=True)[1].sum()

    got, want = (jax.jit(jax.grad(f, (0, 1)))(Q[0, 0], K[0, 0]) for f in (ours, plain))
    assert_same(got, want, error=1e-5)


@pytest.mark.parametrize("mapped", ["k", "bias", "kv_lengths"])
def test_vmap_is_one_call_with_a_gradient_for_each_entry(mapped):
    inputs = {"q": Q, "k": K, "v": V, "bias": BIASES["relative"], "kv_lengths": np.int32(5)}
    entries = [
        inputs | {mapped: jax.tree.map(lambda x, i=i: x - np.int8(i), inputs[mapped])}
        for i in range(3)
    ]
    mask = Mask.documents([[0, 0, 1, 1, 1]], [[0, 0, 1, 1, 1, 1]])

    def loss(q, bias, rest):
        return (attention(q, bias=bias, q_offset=1, mask=mask, **rest) ** 2).sum()

    def gradients(given):
        rest = {name: given[name] for name in ("k", "v", "kv_lengths")}
        return jax.value_and_grad(loss, (0, 1))(given["q"], given["bias"], rest)

    want = stacked([jax.jit(gradients)(entry) for entry in entries])
    axes = dict.fromkeys(inputs) | {mapped: 0}
    together = inputs | {mapped: stacked([entry[mapped] for entry in entries])}
    with (
        mock.patch.object(_core, "forward", wraps=_core.forward) as forward,
        mock.patch.object(_core, "backward", wraps=_core.backward) as backward,
    ):
        got = jax.block_until_ready(jax.jit(jax.vmap(gradients, (axes,)))(together))
        assert (forward.call_count, backward.call_count) == (1, 1)
        forward.reset_mock()  # They hold views of XLA's buffers.
        backward.reset_mock()
    assert_same(got, want, error=1e-5)


@pytest.mark.slow
def test_jacobians_inside_scan_and_checkpoint():
    def stack(attend, x):
        layer = jax.checkpoint(lambda x, _: (attend(x, x, x), None))
        return jax.lax.scan(layer, x, None, 2)[0]

    def plain(q, k, v):
        return jax.nn.softmax(q @ k.T / 2) @ v

    xs = Q[0, :2, :3, :4]
    got, want = (
        jax.jit(jax.vmap(jax.jacrev(functools.partial(stack, f))))(xs) for f in (attention, plain)
    )
    assert_same(got, want, error=1e-5)


def test_a_mask_is_an_argument_of_jit():
    call = jax.jit(lambda mask: attention(Q, K, V, mask=mask))
    for dense in TRACED["mask"], ~TRACED["mask"]:
        assert_same(
            call(Mask.from_dense(dense)), fastattn.attention(Q, K, V, mask=dense), error=1e-6
        )


def test_seeds():
    dropped = jax.jit(lambda seed, q=Q: attention(q, K, V, dropout=0.5, seed=seed))
    want = [fastattn.attention(Q, K, V, dropout=0.5, seed=seed) for seed in (3, 4)]
    assert_same(jax.vmap(dropped)(np.int32([3, 4])), stacked(want))
    # Mapping changes no entry's pattern.
    assert_same(jax.vmap(lambda q: dropped(3, q))(np.stack([Q, Q])), stacked(want[:1] * 2))
    for key in jax.random.key, jax.random.PRNGKey:
        first, again, other = (dropped(key(n)) for n in (0, 0, 1))
        assert (first == again).all() and (first != other).any()


def test_precision_reaches_the_kernels():
    q, k = normal(1, 256, 64), normal(1, 512, 64, seed=1)
    want = fastattn.attention(q, k, k, precision="low")
    assert_same(attention(q, k, k, precision="low"), want)


def test_float64():
    with jax.enable_x64():
        q = Q.astype(np.float64)
        assert_same(attention(q, K, V), fastattn.attention(q, K, V))


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("k", {"k": K[..., :3]}),
        ("v", {"v": "values"}),
        ("mask", {"mask": normal(5, 6)}),
        ("key_mask", {"key_mask": np.ones(7, bool)}),
        ("q_offset", {"kv_lengths": 3, "causal": True}),
        ("window", {"window": 3}),
        ("precision", {"precision": "medium"}),
        ("return_lse", {"return_lse": "yes"}),
        ("seed", {"dropout": 0.1}),
        ("seed", {"dropout": 0.1, "seed": -1}),
        ("seed", {"dropout": 0.1, "seed": jnp.ones(())}),
    ],
)
def test_bad_input_is_named_while_tracing(name, wrong):
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        jax.eval_shape(lambda q: attention(q, **{"k": K, "v": V} | wrong), Q)


def test_lengths_out_of_range_are_refused():
    with pytest.raises(ValueError, match="kv_lengths"):
        attention(Q, K, V, kv_lengths=7)
    with pytest.raises(Exception, match="kv_lengths"):
        jax.jit(lambda n: attention(Q, K, V, kv_lengths=n))(7).block_until_ready()


def test_derivatives_that_we_lack_are_refused():
    with pytest.raises(TypeError, match="alibi_slopes has no gradient"):
        jax.grad(lambda x: attention(Q, K, V, alibi_slopes=x).sum())(1.0)
    with pytest.raises(NotImplementedError, match="second derivative"):
        jax.grad(jax.grad(lambda x: attention(x * Q, K, V).sum()))(1.0)


def test_memory_is_linear():
    x = jax.ShapeDtypeStruct((2, 4096, 16), np.float32)
    gradients = jax.jit(jax.grad(lambda *qkv: attention(*qkv, causal=True).sum(), (0, 1, 2)))
    used = gradients.lower(x, x, x).compile().memory_analysis().temp_size_in_bytes
    assert used < 3 * x.size * 4


def test_the_numpy_function_refuses_tracers():
    with pytest.raises(TypeError, match=r"\bq\b"):
        jax.jit(lambda q: fastattn.attention(q, K, V))(Q)


@pytest.mark.parametrize("name", fastattn.jax.__all__)
def test_docstring(name):
    (test,) = doctest.DocTestFinder().find(getattr(fastattn.jax, name), globs={})
    assert doctest.DocTestRunner().run(test) == (0, len(test.examples))


def test_jax_is_optional():
    assert run("import sys, fastattn; print('jax' in sys.modules)") == "False"
    done = python("-c", "import sys; sys.modules['jax'] = None; import fastattn.jax")
    assert "install fastattn[jax]" in done.stderr


@pytest.mark.parametrize("name", ["q_offset", "kv_lengths"])
def test_an_integer_that_jax_would_cut_short_is_refused(name):
    x = np.ones((4, 2), np.float32)
    with pytest.raises(ValueError, match=name):
        attention(x, x, x, causal=True, **{name: np.int64(2**32 + 1)})
