"""`precision` reaches every attention in a layer, and is checked by each."""

from unittest import mock

import numpy as np
import pytest
from layer_support import DECODER_SHAPES, ENCODER_SHAPES, SETTINGS, E, floats, random_weights

from fastattn import KVCache, attention, layers
from fastattn.layers import _non_local, _projections

X, W = floats(2, 5, E), floats(E, E)
ENCODER = layers.EncoderLayer.from_state_dict(random_weights(ENCODER_SHAPES), **SETTINGS)
DECODER = layers.DecoderLayer.from_state_dict(random_weights(DECODER_SHAPES), **SETTINGS)
MULTI_HEAD = layers.MultiHeadAttention(W, W, W)

# Each call, and how many times it attends.
CALLS = {
    "self": (lambda **given: MULTI_HEAD(X, **given), 1),
    "cross": (lambda **given: MULTI_HEAD(X, X, return_weights=True, **given), 1),
    "cached": (lambda **given: MULTI_HEAD(X, cache=KVCache(2, 1, E, dtype=float), **given), 1),
    "step": (lambda **given: DECODER.step(X, DECODER.start(X), **given), 2),
    "encoder": (lambda **given: ENCODER(X, **given), 1),
    "decoder": (lambda **given: DECODER(X, X, **given), 2),
    "non-local": (lambda **given: layers.NonLocalBlock(W, W, W, W)(X.swapaxes(1, 2), **given), 1),
    "additive": (lambda **given: layers.AdditiveAttention(W, W, W[0])(X, X, **given), 0),
}


@pytest.mark.parametrize("name", CALLS)
def test_it_reaches_each_attention(name):
    call, count = CALLS[name]
    seen = []

    def spy(function):
        def spied(*arrays, **options):
            seen.append(options["precision"])
            return function(*arrays, **options)

        return spied

    want = call()
    with (
        mock.patch.object(_projections, "attention", spy(attention)),
        mock.patch.object(_non_local, "attention", spy(attention)),
        mock.patch.object(KVCache, "attend", spy(KVCache.attend)),
    ):
        np.testing.assert_equal(call(precision="low"), want)  # float64 is exact at any precision.
    assert seen == ["low"] * count


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("precision", ["medium", None])
def test_an_unknown_one_is_refused(name, precision):
    with pytest.raises(ValueError, match="precision must be 'highest', 'high' or 'low'"):
        CALLS[name][0](precision=precision)
