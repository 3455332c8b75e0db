"""Calls on several devices give what one device gives, and gather nothing."""

import numpy as np
import pytest
from support import normal

from fastattn import GridBias, Mask, RelativeBias

jax = pytest.importorskip("jax")

from jax.sharding import AxisType, NamedSharding  # noqa: E402
from jax.sharding import PartitionSpec as P  # noqa: E402
from jax_support import assert_same  # noqa: E402

from fastattn.jax import attention, dot_product_attention  # noqa: E402

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
Q, K = normal(4, 6, 4, 8), normal(4, 6, 2, 8, seed=1)  # batch, tokens, heads, features
each_kind = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=str)


def mesh_of(*kinds):
    if jax.device_count() < 4:
        pytest.skip("JAX was started with fewer than 4 devices")
    return jax.make_mesh((2,) * len(kinds), tuple("xy"[: len(kinds)]), kinds)


def put(x, mesh, spec):
    return jax.device_put(x, NamedSharding(mesh, spec))


def with_gradients(function):
    def loss(*inputs):
        out = function(*inputs)
        return (out * out).sum(), out

    return jax.jit(lambda *inputs: jax.grad(loss, range(len(inputs)), has_aux=True)(*inputs))


@pytest.mark.parametrize("split", ["q", "k", "lengths"])
@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_shard_map_sums_the_gradients_of_what_is_shared(split, check_vma):
    """Only one operand differs between devices. The others, and a later weight, are shared."""
    mesh = mesh_of(AUTO)
    whole = {"q": Q, "k": K, "lengths": np.int32([6, 2, 3, 5])}
    q, k, lengths = (x if name == split else x[:2] for name, x in whole.items())
    specs = [P("x") if name == split else P() for name in whole]

    def run(attend):
        def layer(q, k, lengths, bias, weight):
            return attend(q, k, k, bias, key_value_seq_lengths=lengths) * weight

        mapped = jax.shard_map(
            layer, mesh=mesh, in_specs=(*specs, P(), P()), out_specs=P("x"), check_vma=check_vma
        )
        function = with_gradients(lambda q, k, *rest: mapped(q, k, lengths, *rest))
        return function(q, k, normal(1, 4, 6, 6), np.float32(0.5))

    assert_same(run(dot_product_attention), run(jax.nn.dot_product_attention))


@pytest.mark.parametrize(
    ("kinds", "spec"),
    [
        ((AUTO,), P("x")),
        ((AUTO,), P(None, None, "x")),
        ((AUTO, AUTO), P("x", None, "y")),
        ((EXPLICIT,), P(None, None, "x")),
        ((EXPLICIT, EXPLICIT), P(("x", "y"))),
        ((EXPLICIT, AUTO), P("x", None, "y")),
    ],
    ids=str,
)
def test_split_batches_and_heads_stay_split(kinds, spec):
    q, k = (put(x, mesh_of(*kinds), spec) for x in (Q, K))
    function = with_gradients(lambda q, k: dot_product_attention(q, k, k, is_causal=True))
    compiled = function.lower(q, k).compile()
    assert "all-gather" not in compiled.as_text()
    got = compiled(q, k)
    assert_same(got, function(Q, K))
    for x in got[1], dot_product_attention(q, k, k):
        assert x.sharding.is_equivalent_to(q.sharding, 4)


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize(
    "options",
    [
        {"key_mask": normal(4, 6) > -1, "q_offset": np.int32([0, 1, 2, 3]), "causal": True},
        {"mask": normal(4, 4, 6, 6) > -1, "alibi_slopes": np.float32([1, 2, 3, 4]) / 8},
        {"mask": Mask.from_dense(normal(4, 1, 6, 6) > -1), "bias": RelativeBias(normal(4, 5))},
        {"dropout": 0.5, "seed": 3, "bias": GridBias(normal(4, 1, 6, 2), normal(6, 3))},
    ],
    ids=["by entry", "by head", "objects", "dropout"],
)
def test_options_are_split_with_their_entries(options, kind):
    fixed = {name: x for name, x in options.items() if name != "bias"}

    def layer(q, k, bias, sinks):
        out, lse = attention(
            q, k, k, bias=bias, sinks=sinks, layout="LHD", return_lse=True, **fixed
        )
        return out + lse[..., None]

    function, learned = with_gradients(layer), (options.get("bias", normal(4, 1, 6)), normal(4))
    mesh = mesh_of(kind, kind)
    q, k = (put(x, mesh, P("x", None, "y")) for x in (Q, K))
    assert_same(function(q, k, *learned), function(Q, K, *learned))


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, ("x", "y")), P()], ids=str)
def test_what_cannot_stay_split_is_still_right(spec, kind):
    """Tokens; four parts of two KV heads; and nothing."""
    q, lengths = put(Q, mesh_of(kind, kind), spec), np.int32([6, 2, 3, 5])
    function = with_gradients(lambda q: dot_product_attention(q, K, K, query_seq_lengths=lengths))
    assert_same(function(q), function(Q))


@pytest.mark.slow
@each_kind
def test_under_vmap_and_inside_a_shard_map_of_one_axis(kind):
    mesh = mesh_of(kind, kind)
    q, k = (put(x, mesh, P("x", None, "y")) for x in (Q, K))

    def layer(q, k):
        return dot_product_attention(q, k, k)

    outer = jax.shard_map(layer, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    for function in jax.vmap(layer), outer:
        assert_same(with_gradients(function)(q, k), with_gradients(layer)(Q, K))
