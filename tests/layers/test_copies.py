"""Each layer, and a decoder's state, survives every way to copy or store it."""

import copy
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from layer_support import DECODER_SHAPES, SETTINGS, E, floats, padding, random_weights

from fastattn import layers
from fastattn.layers import DecoderLayer, _state

sys.path.append(str(Path(__file__).parents[1] / "promises"))
from stored_objects import LAYERS, OBJECTS

X, MEMORY = floats(2, 6, E), floats(2, 5, E, seed=1)


def through_buffers(x, wrap):
    buffers = []
    head = pickle.dumps(x, 5, buffer_callback=buffers.append)
    return pickle.loads(head, buffers=[wrap(buffer) for buffer in buffers])


WAYS = {
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "protocol 0": lambda x: pickle.loads(pickle.dumps(x, 0)),
    "shared buffers": lambda x: through_buffers(x, lambda buffer: buffer),
    "read-only, unaligned buffers": lambda x: through_buffers(
        x, lambda buffer: memoryview(b"." + buffer.raw())[1:]
    ),
}
every_way = pytest.mark.parametrize("duplicate", WAYS.values(), ids=WAYS)


def decoder(seed=0):
    return DecoderLayer.from_state_dict(random_weights(DECODER_SHAPES, seed), **SETTINGS)


def started(layer):
    state = layer.start(MEMORY, padding([3, 5], 5))
    layer.step(X[:, :3], state)
    return state


def test_every_layer_is_covered():
    classes = {name for name in layers.__all__ if isinstance(getattr(layers, name), type)}
    assert {type(OBJECTS[name][0]()).__name__ for name in LAYERS} == classes


@every_way
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name, duplicate):
    make, use = OBJECTS[name]
    layer = make()
    twin = duplicate(layer)
    assert type(twin) is type(layer) and twin is not layer
    for got, want in zip(use(twin), use(layer), strict=True):
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-6 * np.abs(want).max())


@every_way
def test_a_state_goes_on_by_itself(duplicate):
    def one_way(state):
        state.truncate([2, 3])
        state.reorder([1, 0])
        yield layer.step(X[:, 3:5], state)
        yield layer.step(X[:, 5:], state)

    def another(state):
        yield layer.step(-X[:, 3:4], state)
        yield layer.step(-X[:, 4:], state)

    layer = decoder()
    state = started(layer)
    got = list(zip(one_way(duplicate(state)), another(state), strict=True))
    want = list(zip(one_way(started(layer)), another(started(layer)), strict=True))
    np.testing.assert_equal(got, want)


@every_way
def test_a_copied_layer_steps_the_same_states(duplicate):
    layer = decoder()
    want = layer.step(X[:, 3:], started(layer))
    np.testing.assert_allclose(duplicate(layer).step(X[:, 3:], started(layer)), want, atol=1e-12)


def test_a_stored_state_opens_only_for_the_same_weights():
    layer = decoder()
    stored = pickle.dumps(started(layer))
    with pytest.raises(ValueError, match="another layer"):
        decoder(seed=1).step(X, pickle.loads(stored))
    state, reloaded = pickle.loads(stored), decoder()
    np.testing.assert_array_equal(reloaded.step(X, state), layer.step(X, started(layer)))
    with pytest.raises(ValueError, match="another layer"):
        layer.step(X, state)


def test_a_pickle_holds_each_weight_once():
    weights = np.ones((4, 64, 64))
    assert len(pickle.dumps(layers.MultiHeadAttention(*weights))) < 1.05 * weights.nbytes


def test_a_reorder_that_fails_changes_nothing():
    layer = decoder()
    state = started(layer)
    state.truncate([1, 3])
    want = layer.step(X, copy.copy(state))
    with mock.patch.object(_state, "Memory", side_effect=MemoryError), pytest.raises(MemoryError):
        state.reorder([1, 0])
    np.testing.assert_array_equal(layer.step(X, state), want)
