"""How layers read their weights, and what they refuse."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
from layer_support import (
    DECODER_SHAPES,
    ENCODER_SHAPES,
    HEADS,
    SETTINGS,
    E,
    attention_shapes,
    floats,
    linear_shapes,
    random_weights,
)
from support import BF16, F16, F32, F64

from fastattn import KVCache, layers

X, IMAGE = floats(2, 5, E), floats(2, E, 4, 6)


class Kind(NamedTuple):
    load: Callable
    shapes: dict
    inputs: tuple
    optional: tuple = ()  # Weights that a module may lack while it has all the others.

    def weights(self):
        drawn = random_weights(self.shapes)
        return {name: np.abs(x) if name.endswith("_var") else x for name, x in drawn.items()}

    def __call__(self, weights, **settings):
        return self.load(weights, **settings)(*self.inputs)


def batch_norm_shapes(name, n):
    return linear_shapes(name, n) | {f"{name}.running_mean": (n,), f"{name}.running_var": (n,)}


KINDS = {
    "multi-head": Kind(
        partial(layers.MultiHeadAttention.from_state_dict, num_heads=HEADS),
        attention_shapes(),
        (X,),
    ),
    "encoder": Kind(partial(layers.EncoderLayer.from_state_dict, **SETTINGS), ENCODER_SHAPES, (X,)),
    "decoder": Kind(
        partial(layers.DecoderLayer.from_state_dict, **SETTINGS), DECODER_SHAPES, (X, X[:, :3])
    ),
    "additive": Kind(
        layers.AdditiveAttention.from_state_dict,
        linear_shapes("Wa", 4, E) | linear_shapes("Ua", 4, E) | linear_shapes("Va", 1, 4),
        (X, X),
        ("Wa.bias", "Ua.bias", "Va.bias"),
    ),
    "non-local": Kind(
        partial(layers.NonLocalBlock.from_state_dict, subsample=True),
        {
            **linear_shapes("theta", 4, E, 1, 1),
            **linear_shapes("phi", 4, E, 1, 1),
            **linear_shapes("g", 4, E, 1, 1),
            **linear_shapes("W.0", E, 4, 1, 1),
            **batch_norm_shapes("W.1", E),
        },
        (IMAGE,),
        ("theta.bias", "phi.bias", "g.bias", "W.0.bias"),
    ),
    "squeeze-excite": Kind(
        layers.SqueezeExcite.from_state_dict,
        linear_shapes("fc1", 4, E) | linear_shapes("fc2", E, 4),
        (IMAGE,),
    ),
    "cbam": Kind(
        layers.CBAM.from_state_dict,
        {
            **linear_shapes("ChannelGate.mlp.1", 4, E),
            **linear_shapes("ChannelGate.mlp.3", E, 4),
            **linear_shapes("SpatialGate.spatial.conv", 1, 2, 3, 3),
            **batch_norm_shapes("SpatialGate.spatial.bn", 1),
        },
        (IMAGE,),
        ("SpatialGate.spatial.conv.bias",),
    ),
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def built(name, **settings):
    return KINDS[name].load(KINDS[name].weights(), **settings)


@every_kind
def test_a_missing_weight_is_named(kind):
    for name in kind.shapes.keys() - kind.optional:
        weights = {f"a.{key}": x for key, x in kind.weights().items() if key != name}
        with pytest.raises(ValueError, match=re.escape(f"'a.{name}' is missing")):
            kind.load(weights, prefix="a.")


@every_kind
def test_a_misshapen_weight_is_named(kind):
    weights = kind.weights()
    for name, shape in kind.shapes.items():
        for wrong in (shape[0] + 1, *shape[1:]), (*shape, 2), shape[1:], (0, *shape[1:]):
            with pytest.raises(ValueError, match=re.escape(f"'{name}'")):
                kind.load(weights | {name: np.ones(wrong)})


@every_kind
def test_an_ignored_weight_is_named(kind):
    for name in kind.shapes:
        with pytest.raises(ValueError, match=re.escape(f"no use for '{name}_scale'")):
            kind.load(kind.weights() | {f"{name}_scale": np.ones(1)})


@every_kind
def test_a_prefix_picks_one_module_and_a_wrong_one_is_corrected(kind):
    weights = {f"block.1.{name}": x for name, x in kind.weights().items()}
    weights |= {"block.10.weight": np.ones(3), "step": "not an array"}
    np.testing.assert_array_equal(kind(weights, prefix="block.1."), kind(kind.weights()))
    for wrong in "block.", "block.1", "other.":
        with pytest.raises(ValueError, match=r"exists with prefix='block\.1\.'"):
            kind.load(weights, prefix=wrong)


@every_kind
def test_npz_files_and_lists_load(kind, tmp_path):
    weights = kind.weights()
    np.savez(tmp_path / "weights.npz", **weights)
    with np.load(tmp_path / "weights.npz") as file:
        layer = kind.load(file)
    np.testing.assert_array_equal(layer(*kind.inputs), kind(weights))
    np.testing.assert_array_equal(kind({k: x.tolist() for k, x in weights.items()}), kind(weights))


@every_kind
def test_safetensors_load(kind):
    safetensors = pytest.importorskip("safetensors.numpy")
    weights = kind.weights()
    np.testing.assert_array_equal(kind(safetensors.load(safetensors.save(weights))), kind(weights))


@every_kind
@pytest.mark.parametrize("stored", [F16, BF16, np.dtype(">f4")], ids=str)
def test_narrow_weights_run_in_float32(kind, stored):
    weights = {name: x.astype(stored) for name, x in kind.weights().items()}
    got = kind(weights)
    assert got.dtype == F32
    np.testing.assert_array_equal(got, kind({k: x.astype(F32) for k, x in weights.items()}))


@every_kind
def test_a_layer_owns_its_weights_and_leaves_its_inputs_alone(kind):
    weights, inputs = kind.weights(), [x.copy() for x in kind.inputs]
    layer = kind.load(weights)
    for x in weights.values():
        x[...] = np.nan
    got = layer(*inputs)
    assert got.dtype == F64 and got.flags.c_contiguous
    np.testing.assert_array_equal(got, kind(kind.weights()))
    for x, original in zip(inputs, kind.inputs, strict=True):
        np.testing.assert_array_equal(x, original)


@every_kind
def test_any_strides_and_an_empty_batch(kind):
    layer = kind.load(kind.weights())
    want = layer(*kind.inputs)
    for view in np.asfortranarray, lambda x: np.broadcast_to(x, x.shape), lambda x: x.astype(">f8"):
        np.testing.assert_array_equal(layer(*map(view, kind.inputs)), want)
    assert layer(*(x[:0] for x in kind.inputs)).shape == want[:0].shape


@every_kind
def test_bad_inputs_are_named(kind):
    layer, (x, *rest) = kind.load(kind.weights()), kind.inputs
    for wrong in x.swapaxes(1, 2), x.ravel(), 1.0:
        with pytest.raises(ValueError, match=r"^x has shape .*, but must be \("):
            layer(wrong, *rest)
    for wrong in x.astype(complex), x > 0, None, [[1.0], []], np.ma.array(x):
        with pytest.raises(TypeError, match=r"^x (must|is a masked array)"):
            layer(wrong, *rest)


EYE = np.eye(6)
MHA, ONES = layers.MultiHeadAttention, np.ones
BAD_VALUES = {
    "num_heads is 4, but must divide": lambda: MHA(EYE, EYE, EYE, num_heads=4),
    "num_heads must be at least 1": lambda: MHA(EYE, EYE, EYE, num_heads=0),
    "outputs of 'in_proj_weight'": lambda: built("multi-head", num_heads=5),
    "'wk' has 4 outputs": lambda: MHA(EYE, EYE[:, :4], EYE, num_heads=3),
    "'wv' has 5 outputs": lambda: MHA(EYE, EYE, EYE[:, :5], num_heads=2),
    "'wo' has shape": lambda: MHA(EYE, EYE, EYE, EYE[:5]),
    "'bq' has shape": lambda: MHA(EYE, EYE, EYE, bq=ONES(1)),
    "bo is the bias of wo": lambda: MHA(EYE, EYE, EYE, bo=ONES(6)),
    "context is required": lambda: MHA(EYE, EYE[:4], EYE[:4])(EYE),
    "context has shape": lambda: built("multi-head")(X, EYE),
    "context must be None": lambda: built("multi-head")(X, X, cache=KVCache(2, HEADS, 4)),
    "cache's batch size is 3": lambda: built("multi-head")(X, cache=KVCache(3, HEADS, 4)),
    "kv_heads=3, head_dim=4": lambda: built("multi-head")(X, cache=KVCache(2, HEADS, 5)),
    "must broadcast": lambda: built("multi-head")(X, ONES((3, 5, E))),
    "activation must be 'relu' or 'gelu'": lambda: built("encoder", activation="silu"),
    "eps must be finite": lambda: built("encoder", eps=np.nan),
    "memory has shape": lambda: built("decoder").start(X[None]),
    "memory_key_mask has shape": lambda: built("decoder")(X, X, memory_key_mask=[True] * 4),
    "memory_key_mask must hold only": lambda: built("decoder").start(X, [2] * 5),
    "started by another layer": lambda: built("decoder").step(X, built("decoder").start(X)),
    "values has shape": lambda: built("additive")(X, X, X[:, :2]),
    "each subsampled axis": lambda: built("non-local")(IMAGE[:, :, :1]),
    "position is (4, 0)": lambda: built("non-local").weights_at(IMAGE, (4, 0)),
    "position is (1,)": lambda: built("non-local").weights_at(IMAGE, (1,)),
    "at least one position": lambda: built("squeeze-excite")(IMAGE[..., :0]),
    "height and width must be odd": lambda: layers.CBAM(EYE, EYE, ONES((2, 3, 4))),
    "'W.1.running_var' must": lambda: KINDS["non-local"].load(
        KINDS["non-local"].weights() | {"W.1.running_var": -ONES(E)}
    ),
    "length must be at least 0": lambda: layers.sinusoidal_positions(-1, 4),
    "start must be at least 0": lambda: layers.sinusoidal_positions(1, 4, start=-1),
}
BAD_TYPES = {
    "weights must be a mapping": lambda: layers.CBAM.from_state_dict([EYE]),
    "prefix must be a string": lambda: built("cbam", prefix=0),
    "'wq' must hold real numbers": lambda: MHA("wq", EYE, EYE),
    "num_heads must be an integer": lambda: MHA(EYE, EYE, EYE, num_heads=2.0),
    "cache must be a fastattn.KVCache": lambda: built("multi-head")(X, cache=[]),
    "return_weights must be True or False": lambda: built("encoder")(X, return_weights="no"),
    "norm_first must be True or False": lambda: built("encoder", norm_first=None),
    "activation must be": lambda: built("encoder", activation=np.tanh),
    "eps must be a number": lambda: built("cbam", eps="1e-5"),
    "causal must be True or False": lambda: built("decoder")(X, X, causal=None),
    "state must be the result of start": lambda: built("decoder").step(X, None),
    "memory_key_mask must hold bools": lambda: built("decoder").start(X, ONES(5)),
    "memory_key_mask is a masked array": lambda: built("decoder").start(X, np.ma.ones(5, bool)),
    "position must be a sequence": lambda: built("non-local").weights_at(IMAGE, 3),
    "dim must be an integer": lambda: layers.sinusoidal_positions(1, 4.0),
    "EncoderLayer.from_state_dict": lambda: layers.EncoderLayer(768, 12),
    "DecoderLayer.from_state_dict": lambda: layers.DecoderLayer(768, 12, 3072),
}


@pytest.mark.parametrize("message", BAD_VALUES | BAD_TYPES)
def test_bad_arguments(message):
    with pytest.raises(ValueError if message in BAD_VALUES else TypeError) as caught:
        (BAD_VALUES | BAD_TYPES)[message]()
    assert message in str(caught.value)
