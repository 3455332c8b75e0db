"""A `Mask` or a structured bias does in every layer what its array does."""

import numpy as np
import pytest
from layer_support import DECODER_SHAPES, ENCODER_SHAPES, SETTINGS, E, floats, random_weights

from fastattn import GridBias, KVCache, Mask, RelativeBias, layers

L = 6
X, W = floats(2, L, E), floats(E, E) / E
ENCODER = layers.EncoderLayer.from_state_dict(random_weights(ENCODER_SHAPES), **SETTINGS)
DECODER = layers.DecoderLayer.from_state_dict(random_weights(DECODER_SHAPES), **SETTINGS)
MULTI_HEAD = layers.MultiHeadAttention(W, W, W, num_heads=2)
ADDITIVE = layers.AdditiveAttention(W, W, W[0])


def cached(dtype, **options):
    return MULTI_HEAD(X, cache=KVCache(2, 2, E // 2, dtype=dtype), return_weights=True, **options)


CALLS = {
    "self": lambda **given: MULTI_HEAD(X, return_weights=True, **given),
    "cross": lambda **given: MULTI_HEAD(X, -X, return_weights=True, **given),
    "cached": lambda **given: cached("float64", **given),
    "cached in int8": lambda **given: cached("int8", **given),
    "encoder": lambda **given: ENCODER(X, return_weights=True, **given),
    "decoder": lambda **given: DECODER(X, X, return_weights=True, **given),
    "step": lambda **given: [DECODER.step(X, DECODER.start(X), **given)],
    "additive": lambda **given: ADDITIVE(X, X, return_weights=True, **given),
}

IDS, TABLE = np.array([3, 3, 1, 1, 3, 1]), floats(5)
BY_ROW, BY_COLUMN = floats(L, 2, seed=1), floats(L, 3, seed=2)
DISTANCE = np.arange(L) - np.arange(L)[:, None]
STRUCTURES = {
    "documents": ("mask", Mask.documents(IDS), IDS[:, None] == IDS),
    "relative": ("bias", RelativeBias(TABLE), TABLE[DISTANCE.clip(-2, 2) + 2]),
    "grid": ("bias", GridBias(BY_ROW, BY_COLUMN), BY_ROW.repeat(3, 1) + np.tile(BY_COLUMN, 2)),
}


@pytest.mark.parametrize("kind", STRUCTURES)
@pytest.mark.parametrize("layer", CALLS)
def test_it_equals_its_array(layer, kind):
    name, structure, array = STRUCTURES[kind]
    call = CALLS[layer]
    got = call(**{name: structure})
    for part, want in zip(got, call(**{name: array}), strict=True):
        np.testing.assert_allclose(part, want, atol=1e-5)
    assert not np.allclose(got[0], call()[0], atol=1e-4)


def test_a_refused_mask_leaves_a_sliding_cache_as_it_was():
    x, cache = floats(1, 600, E), KVCache(1, 2, E // 2, dtype="float64", sliding_window=4)
    MULTI_HEAD(x[:, :300], cache=cache)
    with pytest.raises(ValueError, match="mask"):
        MULTI_HEAD(x[:, 300:], cache=cache, mask=Mask.documents(IDS))
    want = MULTI_HEAD(x, window=(3, 0))[:, 300:]
    np.testing.assert_allclose(MULTI_HEAD(x[:, 300:], cache=cache), want, atol=1e-12)
