"""Each claim that docs/migrating.md makes about jax.nn.dot_product_attention."""

import numpy as np
import pytest
from support import assert_within, normal

import fastattn

jax = pytest.importorskip("jax")

Q, K, V = normal(2, 5, 4, 8), normal(2, 9, 2, 8, seed=1), normal(2, 9, 2, 8, seed=2)
KEEP, BIAS, LENGTHS = normal(2, 1, 5, 9) > -1, normal(4, 5, 9), np.int32([9, 4])
# JAX's softmax is in float32 whatever the inputs are.
ERROR = 2e-6


def theirs(*arrays, **arguments):
    def call(*arrays):
        return jax.nn.dot_product_attention(*arrays, **arguments)

    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(call)(*arrays)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"scale": 0.5, "bias": BIAS, "mask": KEEP}, {"scale": 0.5, "bias": BIAS, "mask": KEEP}),
        (
            {"is_causal": True, "key_value_seq_lengths": LENGTHS},
            {"causal": True, "kv_lengths": LENGTHS, "q_offset": 0},
        ),
        ({"local_window_size": (2, 1)}, {"window": (2, 1), "q_offset": 0}),
        ({"local_window_size": 2}, {"window": (2, 2), "q_offset": 0}),
    ],
)
def test_translation(arguments, options):
    got = fastattn.attention(Q, K, V, layout="LHD", return_lse=True, **options)
    for ours, want in zip(got, theirs(Q, K, V, return_residual=True, **arguments), strict=True):
        assert_within(ours, want, ERROR)


def test_query_lengths_are_a_mask_over_rows():
    lengths = np.int32([5, 2])
    mask = np.arange(5)[:, None] < lengths[:, None, None, None]
    want = theirs(Q, K, V, query_seq_lengths=lengths)
    assert_within(fastattn.attention(Q, K, V, layout="LHD", mask=mask), want, ERROR)


def test_a_row_with_no_visible_key_differs():
    mask = np.zeros((5, 9), bool)
    mean = np.broadcast_to(V[0].mean(axis=0).repeat(2, axis=0), Q[0].shape)
    assert_within(mean, theirs(Q[0], K[0], V[0], mask=mask), ERROR)
    assert (fastattn.attention(Q[0], K[0], V[0], layout="LHD", mask=mask) == 0).all()


def test_tracers_are_refused():
    with pytest.raises(TypeError, match=r"\bq\b"):
        jax.jit(lambda q: fastattn.attention(q, K, V, layout="LHD"))(Q)
