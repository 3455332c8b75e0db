"""`precision`, a `Mask` and the structured biases reach the attention of every layer."""

from unittest import mock

import numpy as np
import pytest
from layer_support import DECODER_SHAPES, ENCODER_SHAPES, HEADS, SETTINGS, E, floats, random_weights
from structures import as_arrays, every_structure

from fastattn import GridBias, KVCache, Mask, RelativeBias, attention, layers
from fastattn.layers import _non_local, _projections

L = 30
X, MEMORY, W = floats(2, L, E), floats(2, 7, E), floats(E, E) / E
ENCODER = layers.EncoderLayer.from_state_dict(random_weights(ENCODER_SHAPES), **SETTINGS)
DECODER = layers.DecoderLayer.from_state_dict(random_weights(DECODER_SHAPES), **SETTINGS)
MULTI_HEAD = layers.MultiHeadAttention(W, W, W, num_heads=HEADS)
ADDITIVE = layers.AdditiveAttention(W, W, W[0])
NON_LOCAL = layers.NonLocalBlock(W, W, W, W)
IDS = floats(2, L).astype(int)


def new_cache(dtype, batch=2, **settings):
    return KVCache(batch, HEADS, E // HEADS, dtype=dtype, **settings)


def weighed(layer, *arrays, **options):
    return layer(*arrays, return_weights=True, **options)


# Each call, which returns its result and any weights, and how many times it attends.
CALLS = {
    "self": (lambda **given: weighed(MULTI_HEAD, X, **given), 1),
    "cross": (lambda **given: weighed(MULTI_HEAD, X, -X, **given), 1),
    "cached": (lambda **given: weighed(MULTI_HEAD, X, cache=new_cache(float), **given), 1),
    "int8": (lambda **given: weighed(MULTI_HEAD, X, cache=new_cache("int8"), **given), 1),
    "encoder": (lambda **given: weighed(ENCODER, X, **given), 1),
    "decoder": (lambda **given: weighed(DECODER, X, MEMORY, **given), 2),
    "step": (lambda **given: [DECODER.step(X, DECODER.start(MEMORY), **given)], 2),
    "additive": (lambda **given: weighed(ADDITIVE, X, X, **given), 0),
    "non-local": (lambda **given: [NON_LOCAL(X.swapaxes(1, 2), **given)], 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_precision_reaches_each_attention(name):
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
def test_an_unknown_precision_is_refused(name, precision):
    with pytest.raises(ValueError, match="precision must be 'highest', 'high' or 'low'"):
        CALLS[name][0](precision=precision)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "non-local"])
def test_a_structure_does_what_its_array_does(name):
    call, _ = CALLS[name]
    cases = [
        {"mask": Mask.documents(IDS)},
        {"bias": RelativeBias(floats(5))},
        {"bias": GridBias(floats(L, 3, seed=1), floats(L, 10, seed=2))},
    ]
    for given in cases:
        assert not np.allclose(call(**given)[0], call()[0], atol=1e-4)
    if name == "additive":  # which has no head axis
        pairs = [(x, {key: a[:, 0] for key, a in as_arrays(x, 2, 1, L, L).items()}) for x in cases]
    else:
        pairs = [(x, as_arrays(x, 2, HEADS, L, L)) for x in cases]
        pairs += every_structure(np.random.default_rng(0), 2, HEADS, L, L)
    for given, arrays in pairs:
        for got, want in zip(call(**given), call(**arrays), strict=True):
            np.testing.assert_allclose(got, want, atol=1e-5)


def test_a_refused_mask_leaves_a_sliding_cache_as_it_was():
    x, cache = floats(1, 600, E), new_cache(float, 1, sliding_window=4)
    MULTI_HEAD(x[:, :300], cache=cache)
    with pytest.raises(ValueError, match="mask"):
        MULTI_HEAD(x[:, 300:], cache=cache, mask=Mask.documents(IDS[0]))
    want = MULTI_HEAD(x, window=(3, 0))[:, 300:]
    np.testing.assert_allclose(MULTI_HEAD(x[:, 300:], cache=cache), want, atol=1e-12)
