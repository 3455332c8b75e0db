"""The sequence layers against PyTorch's own, and Bahdanau's formula."""

import re
from pathlib import Path

import numpy as np
import pytest
from layer_support import HEADS, HIDDEN, E, assert_close, floats, padding, randomized, state_of
from support import F32, F64

from fastattn import layers

torch = pytest.importorskip("torch")
nn, tensor = torch.nn, torch.from_numpy

both_types = pytest.mark.parametrize("dtype", [F32, F64], ids=str)
with_and_without_biases = pytest.mark.parametrize("bias", [True, False])
every_form = pytest.mark.parametrize(
    ("norm_first", "activation"), [(a, b) for a in (False, True) for b in ("relu", "gelu")]
)

L, S = 19, 7
X, MEMORY = floats(2, L, E), floats(2, S, E)
REAL, REAL_MEMORY = padding([L, 11], L), padding([4, S], S)
FUTURE = ~np.tri(L, dtype=bool)
SPARSE = (floats(2, HEADS, L, L) > 0) | (np.arange(L) == 0)


def multi_head(dtype=F64, **settings):
    theirs = randomized(nn.MultiheadAttention(E, HEADS, batch_first=True, **settings))
    ours = layers.MultiHeadAttention.from_state_dict(state_of(theirs, dtype), num_heads=HEADS)
    return ours, theirs


@both_types
@with_and_without_biases
@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({}, {}),
        ({"causal": True}, {"attn_mask": FUTURE}),
        ({"key_mask": REAL}, {"key_padding_mask": ~REAL}),
        ({"kv_lengths": REAL.sum(1)}, {"key_padding_mask": ~REAL}),
        ({"mask": SPARSE}, {"attn_mask": ~SPARSE.reshape(-1, L, L)}),
        ({"bias": floats(L, L)}, {"attn_mask": floats(L, L)}),
    ],
    ids=["plain", "causal", "key_mask", "kv_lengths", "mask", "bias"],
)
def test_self_attention(dtype, bias, options, masks):
    ours, theirs = multi_head(dtype, bias=bias)
    masks = {name: tensor(x) for name, x in masks.items()}
    want, want_weights = theirs(*[tensor(X)] * 3, average_attn_weights=False, **masks)
    got, weights = ours(X, return_weights=True, **options)
    assert_close(got, want, dtype)
    assert_close(weights, want_weights, dtype)
    np.testing.assert_array_equal(ours(X, **options), got)


@with_and_without_biases
@pytest.mark.parametrize("width", [E, 5])
def test_cross_attention(width, bias):
    ours, theirs = multi_head(kdim=width, vdim=width, bias=bias)
    context = floats(2, S, width)
    want, want_weights = theirs(
        tensor(X), tensor(context), tensor(context), key_padding_mask=tensor(~REAL_MEMORY)
    )
    got, weights = ours(X, context, key_mask=REAL_MEMORY, return_weights=True)
    assert_close(got, want)
    assert_close(weights.mean(1), want_weights)


def test_a_sink_of_zero_is_add_zero_attn():
    ours, theirs = multi_head(add_zero_attn=True)
    assert_close(ours(X, sinks=0.0), theirs(*[tensor(X)] * 3)[0])


@pytest.mark.parametrize(
    ("settings", "name"), [({"add_bias_kv": True}, "bias_k"), ({"kdim": 5}, "v_proj_weight")]
)
def test_modules_that_we_cannot_run_are_refused(settings, name):
    with pytest.raises(ValueError, match=name):
        multi_head(**settings)


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_parameters_and_inputs_run_in_float32(half):
    theirs = multi_head()[1].to(half).requires_grad_()
    ours = layers.MultiHeadAttention.from_state_dict(
        dict(theirs.named_parameters()), num_heads=HEADS
    )
    x = tensor(X).to(half)
    assert_close(ours(x), theirs.double()(*[x.double()] * 3)[0], F32)


def test_tensors_that_cannot_be_read_are_refused():
    ours = multi_head()[0]
    with pytest.raises(TypeError, match=r"x needs gradients.*fastattn\.torch"):
        ours(tensor(X).requires_grad_())
    with pytest.raises(TypeError, match="x must be a CPU array"):
        ours(tensor(X).to("meta"))


def transformer_layer(kind, dtype, bias, norm_first, activation):
    form = {"norm_first": norm_first, "activation": activation}
    module = getattr(nn, f"Transformer{kind}")
    theirs = module(E, HEADS, HIDDEN, layer_norm_eps=0.01, batch_first=True, bias=bias, **form)
    ours = getattr(layers, kind).from_state_dict(
        state_of(randomized(theirs), dtype), num_heads=HEADS, eps=0.01, **form
    )
    return ours, theirs


@both_types
@with_and_without_biases
@every_form
def test_encoder_layer(target, dtype, bias, norm_first, activation):
    ours, theirs = transformer_layer("EncoderLayer", dtype, bias, norm_first, activation)
    assert_close(ours(X), theirs(tensor(X)), dtype)
    got, weights = ours(X, causal=True, key_mask=REAL, return_weights=True)
    assert_close(got, theirs(tensor(X), tensor(FUTURE), tensor(~REAL)), dtype)
    seen = theirs.norm1(tensor(X)) if norm_first else tensor(X)
    _, want = theirs.self_attn(
        seen, seen, seen, tensor(~REAL), attn_mask=tensor(FUTURE), average_attn_weights=False
    )
    assert_close(weights, want, dtype)


@both_types
@with_and_without_biases
@every_form
def test_decoder_layer(dtype, bias, norm_first, activation):
    ours, theirs = transformer_layer("DecoderLayer", dtype, bias, norm_first, activation)
    assert_close(ours(X, MEMORY, causal=False), theirs(tensor(X), tensor(MEMORY)), dtype)

    maps = []

    def record(module, arguments, keywords):
        asked = keywords | {"need_weights": True, "average_attn_weights": False}
        maps.append(module.forward(*arguments, **asked)[1])

    for module in theirs.self_attn, theirs.multihead_attn:
        module.register_forward_pre_hook(record, with_kwargs=True)
    want = theirs(
        tensor(X),
        tensor(MEMORY),
        tgt_mask=tensor(FUTURE),
        tgt_key_padding_mask=tensor(~REAL),
        memory_key_padding_mask=tensor(~REAL_MEMORY),
    )
    results = ours(X, MEMORY, key_mask=REAL, memory_key_mask=REAL_MEMORY, return_weights=True)
    for got, right in zip(results, [want, *maps], strict=True):
        assert_close(got, right, dtype)


def test_layers_stack_into_a_transformer():
    theirs = nn.Transformer(E, HEADS, 2, 2, HIDDEN, batch_first=True, custom_encoder=encoder())
    theirs.decoder.norm = None
    weights = state_of(randomized(theirs))
    settings = {"num_heads": HEADS, "norm_first": False, "activation": "relu"}
    source = MEMORY + layers.sinusoidal_positions(S, E)
    want = theirs(
        tensor(source),
        tensor(X + layers.sinusoidal_positions(L, E)),
        tgt_mask=tensor(FUTURE),
        src_key_padding_mask=tensor(~REAL_MEMORY),
        memory_key_padding_mask=tensor(~REAL_MEMORY),
    )

    memory, decoders = source, []
    for i in range(2):
        layer = layers.EncoderLayer.from_state_dict(
            weights, prefix=f"encoder.layers.{i}.", **settings
        )
        memory = layer(memory, key_mask=REAL_MEMORY)
        decoders.append(
            layers.DecoderLayer.from_state_dict(weights, prefix=f"decoder.layers.{i}.", **settings)
        )
    states, steps = [layer.start(memory, REAL_MEMORY) for layer in decoders], []
    for t in range(L):
        x = X[:, t : t + 1] + layers.sinusoidal_positions(1, E, start=t)
        for layer, state in zip(decoders, states, strict=True):
            x = layer.step(x, state)
        steps.append(x)
    assert_close(np.concatenate(steps, axis=1), want)


def encoder():
    layer = nn.TransformerEncoderLayer(E, HEADS, HIDDEN, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


class Bahdanau(nn.Module):
    def __init__(self, biases):
        super().__init__()
        self.Wa = nn.Linear(E, 9, bias="W" in biases)
        self.Ua = nn.Linear(5, 9, bias="U" in biases)
        self.Va = nn.Linear(9, 1, bias="V" in biases)

    def forward(self, states, annotations, hidden):
        energy = self.Va(torch.tanh(self.Wa(states)[:, :, None] + self.Ua(annotations)[:, None]))
        alpha = energy[..., 0].masked_fill(hidden[:, None], -torch.inf).softmax(-1)
        return alpha @ annotations, alpha


@both_types
@pytest.mark.parametrize("biases", ["", "W", "U", "WUV"])
def test_additive_attention(dtype, biases):
    theirs, context, values = randomized(Bahdanau(biases)), floats(2, S, 5), floats(2, S, 3)
    ours = layers.AdditiveAttention.from_state_dict(state_of(theirs, dtype))
    want, alpha = theirs(tensor(X), tensor(context), tensor(~REAL_MEMORY))
    got, weights = ours(X, context, key_mask=REAL_MEMORY, return_weights=True)
    assert_close(got, want, dtype)
    assert_close(weights, alpha, dtype)
    assert_close(ours(X, context, values, key_mask=REAL_MEMORY), alpha @ tensor(values), dtype)


def translation(row):
    """Return the first keyword that the table of docs/layers.md gives for a row, as a function."""
    page = (Path(__file__).parents[2] / "docs" / "layers.md").read_text(encoding="utf-8")
    keyword = re.search(rf"^\| {row}.*? \| `(.*?)`", page, re.M)[1]
    return lambda m: eval(f"dict({keyword})", {"m": m})


@pytest.mark.parametrize("batch", [2, HEADS, 5])
def test_float_padding_masks_as_the_docs_translate_them(batch):
    """With a batch as long as the sequence, a (B, S) array would also broadcast as (L, S)."""
    x, soft = floats(batch, 5, E), floats(batch, 5, seed=1)
    hard = np.where(padding(np.arange(batch) + 1, 5), 0, -np.inf)
    ours, theirs = transformer_layer("DecoderLayer", F64, True, False, "relu")
    masks = {"tgt_key_padding_mask": tensor(soft), "memory_key_padding_mask": tensor(hard)}
    options = translation("A float `key_padding_mask`")(soft)
    options |= translation("A float `memory_key_padding_mask`")(hard)
    assert_close(ours(x, x, causal=False, **options), theirs(tensor(x), tensor(x), **masks))
