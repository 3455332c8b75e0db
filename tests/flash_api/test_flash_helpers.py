"""`bert_padding` and `layers.rotary`, against loops and complex numbers."""

import doctest
import itertools

import pytest

torch = pytest.importorskip("torch")

from flash_support import ints, normal  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastattn.flash_attn import bert_padding  # noqa: E402
from fastattn.flash_attn.layers import rotary  # noqa: E402

ANGLES = normal(12, 2, seed=9)
COS, SIN = ANGLES.cos(), ANGLES.sin()
X, MASK = normal(3, 4, 2, 6), torch.tensor([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 1, 0]])
each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def assert_same_with_gradients(got, want, x):
    assert_close(got, want)
    d_out = normal(*want.shape, seed=5)
    assert_close(*(torch.autograd.grad(y, x, d_out, retain_graph=True) for y in (got, want)))


@pytest.mark.parametrize("module", [bert_padding, rotary])
def test_docstrings(module):
    failed, tried = doctest.testmod(module)
    assert tried and not failed


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_unpadding_and_padding(dtype):
    x = X.clone().requires_grad_()
    packed, indices, starts, longest, used = bert_padding.unpad_input(x, MASK.to(dtype))
    assert_same_with_gradients(packed, x[MASK.bool()], x)
    assert_close(
        (indices, starts, used), (torch.tensor([1, 3, 8, 9, 10]), ints(0, 2, 2, 5), ints(2, 0, 3))
    )
    assert type(longest) is int and longest == 3
    padded = bert_padding.pad_input(packed, indices, 3, 4)
    assert_same_with_gradients(padded, x * MASK[..., None, None], x)


def test_unused_tokens_concatenated_sequences_and_an_empty_batch():
    _, indices, starts, longest, used = bert_padding.unpad_input(X, MASK, torch.eye(3, 4).int())
    assert indices.tolist() == [0, 1, 3, 5, 8, 9, 10]
    assert (starts.tolist(), longest, used.tolist()) == ([0, 3, 4, 7], 3, [2, 0, 3])
    lengths = ints([1, 2, 0, 0], [0, 0, 0, 0], [4, 0, 0, 0])
    packed, _, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(X, lengths)
    assert_close((packed, starts, longest), (torch.cat([X[0, :3], X[2]]), ints(0, 1, 3, 7), 4))
    packed, indices, starts, longest, _ = bert_padding.unpad_input(X[:0], MASK[:0])
    assert (starts.tolist(), longest) == ([0], 0)
    assert bert_padding.pad_input(packed, indices, 0, 4).shape == X[:0].shape


def test_indexing():
    x, rows = X.clone().requires_grad_(), torch.tensor([2, 0, 2])
    picked, residual = bert_padding.IndexFirstAxisResidual.apply(x, rows)
    assert_same_with_gradients(picked + residual, x[rows] + x, x)
    assert_close(bert_padding.IndexFirstAxis.apply(x, rows), x[rows])
    assert_close(
        bert_padding.IndexPutFirstAxis.apply(x[:1], rows[:1], 3)[1:],
        x[:1] * ints(0, 1).view(2, 1, 1, 1),
    )


def turned(x, starts, interleaved, angles=ANGLES):
    """Rotate the first four features of (B, L, H, D), as two complex numbers."""
    order = [0, 1, 2, 3] if interleaved else [0, 2, 1, 3]
    pairs = torch.view_as_complex(x[..., order].unflatten(-1, (2, 2)).contiguous())
    positions = torch.as_tensor(starts).reshape(-1, 1) + torch.arange(x.shape[1])
    pairs = torch.view_as_real(pairs * torch.exp(1j * angles[positions][:, :, None]))
    return torch.cat([pairs.flatten(-2)[..., order], x[..., 4:]], -1)


@each_pairing
@pytest.mark.parametrize("offsets", [0, 8, ints(3, 0, 8)], ids=str)
@pytest.mark.parametrize("source", ["result", "leaf", "split"])
@pytest.mark.parametrize("inplace", [False, True])
def test_rotating_a_batch(inplace, source, offsets, interleaved):
    leaf = X.clone().requires_grad_()
    want = turned(leaf, offsets, interleaved)
    x = {"result": leaf + 0, "leaf": leaf, "split": leaf.repeat(2, 1, 1, 1).chunk(2)[1]}[source]
    got = rotary.apply_rotary_emb(x, COS, SIN, interleaved, inplace, offsets)
    assert_same_with_gradients(got, want, leaf)
    assert_close(x, want if inplace else X)
    back = rotary.apply_rotary(got, COS, SIN, offsets, interleaved=interleaved, conjugate=True)
    assert_close(back, X)


@each_pairing
def test_rotating_packed_sequences(interleaved):
    x, starts, offsets = X.flatten(0, 1).requires_grad_(), ints(1, 4, 4, 10), ints(9, 50, 2)
    parts = zip(itertools.pairwise(starts), offsets, strict=True)
    want = [turned(x[None, a:b], start, interleaved)[0] for (a, b), start in parts]
    got = rotary.apply_rotary_emb(x, COS, SIN, interleaved, False, offsets, starts, 6)
    assert_same_with_gradients(got, torch.cat([x[:1], *want, x[10:]]), x)


@each_pairing
def test_the_plain_forms_and_learned_angles(interleaved):
    angles = ANGLES.clone().requires_grad_()
    want, cos, sin = turned(X, 0, interleaved, angles), angles.cos(), angles.sin()
    plain = rotary.apply_rotary_emb_torch(
        X, cos[:4].expand(3, 4, 2), sin[:4].expand(3, 4, 2), interleaved
    )
    for got in plain, rotary.ApplyRotaryEmb.apply(X.clone(), cos, sin, interleaved, True):
        assert_same_with_gradients(got, want, angles)
    quarter = turned(X[..., :4], 0, interleaved, torch.full_like(ANGLES, torch.pi / 2))
    assert_close(rotary.rotate_half(X[..., :4], interleaved), quarter)


@each_pairing
def test_packed_tensors_are_rotated_in_place(interleaved):
    leaf = normal(3, 4, 3, 2, 6).requires_grad_()
    q, k, v = leaf.unbind(2)
    want = torch.stack([turned(q, 1, interleaved), turned(k, 1, interleaved, -ANGLES), v], 2)
    qkv, grouped, kv = leaf + 0, leaf.flatten(2, 3) + 0, leaf[:, :, 1:] + 0
    assert rotary.apply_rotary_emb_qkv_(qkv, COS, SIN, COS, -SIN, interleaved, 1) is qkv
    rotary.ApplyRotaryEmbQKV_.apply(grouped, COS, SIN, None, -SIN, interleaved, 1, 2)
    rotary.ApplyRotaryEmbKV_.apply(kv, COS, -SIN, interleaved, 1)
    for got, wanted in (qkv, want), (grouped, want.flatten(2, 3)), (kv, want[:, :, 1:]):
        assert_same_with_gradients(got, wanted, leaf)


@each_pairing
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_layer(dtype, interleaved):
    layer = rotary.RotaryEmbedding(4, 100, interleaved).to(dtype)
    angles = torch.arange(1100.0).double()[:, None] / torch.tensor([1, 10])
    qkv, close = normal(3, 4, 3, 2, 6, dtype=dtype), 1e-4 if dtype == torch.float32 else 0.03
    for offsets in 0, ints(1000, 0, 7), 2:
        q, k = (turned(x.double(), offsets, interleaved, angles) for x in qkv.unbind(2)[:2])
        want = torch.stack([q, k, qkv[:, :, 2]], 2).to(dtype)
        with torch.inference_mode():
            assert_close(layer(qkv.clone(), None, offsets), want, atol=close, rtol=0)
        got = layer(qkv[:, :, 0].clone().requires_grad_(), qkv[:, :, 1:].clone(), offsets)
        assert_close(got, (want[:, :, 0], want[:, :, 1:]), atol=close, rtol=0)
        got[0].sum().backward()
    assert not layer.state_dict()


def test_xpos_decays_with_distance_even_when_its_tables_grow():
    layer, ones = rotary.RotaryEmbedding(2, scale_base=4), torch.ones(1, 6, 3, 1, 2)
    keys = layer(ones.clone())[0, :, 1, 0]
    assert_close(keys[3].norm(), torch.tensor(2.0).sqrt())  # the middle is not scaled
    query = layer(ones[:, :1].clone(), seqlen_offset=9)[0, 0, 0, 0]
    distance = 9 - torch.arange(6)
    assert_close(keys @ query, 2 * distance.cos() * (0.4 / 1.4) ** (distance / 4))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("attention_mask", lambda x: bert_padding.unpad_input(x, MASK.T)),
        ("attention_mask", lambda x: bert_padding.unpad_input(x, (MASK - 1) * 1e9)),
        ("unused_mask", lambda x: bert_padding.unpad_input(x, MASK, [1])),
        (
            "attention_mask_in_length",
            lambda x: bert_padding.unpad_input_for_concatenated_sequences(x, 2 * MASK),
        ),
        ("indices", lambda x: bert_padding.pad_input(x, ints(0, 1, 4), 2, 2)),
        ("indices", lambda x: bert_padding.pad_input(x[:1], ints(0, 1), 2, 2)),
        ("seqlen", lambda x: bert_padding.pad_input(x, ints(0, 1, 2), 2, -2)),
        ("cos", lambda x: rotary.apply_rotary_emb(x, COS, SIN, False, True, ints(0, 9, 0))),
        ("sin", lambda x: rotary.apply_rotary_emb(x, COS, SIN[:5])),
        ("seqlen_offsets", lambda x: rotary.apply_rotary_emb(x, COS, SIN, seqlen_offsets=-1)),
        ("cu_seqlens", lambda x: rotary.apply_rotary_emb(x[0], COS, SIN, cu_seqlens=ints(0, 5))),
        ("max_seqlen", lambda x: rotary.apply_rotary(x[0], COS, SIN, 0, ints(0, 4), 3)),
        ("num_heads_q", lambda x: rotary.apply_rotary_emb_qkv_(x, COS, SIN)),
        (
            "cos_k",
            lambda x: rotary.apply_rotary_emb_qkv_(x, COS, SIN, COS[:2], SIN[:2], num_heads_q=2),
        ),
        ("kv", lambda x: rotary.RotaryEmbedding(4)(x, x)),
        ("dim", lambda x: rotary.RotaryEmbedding(3)),
        ("base", lambda x: rotary.RotaryEmbedding(4, 0)),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(name, call):
    x = X.clone()
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        call(x)
    assert torch.equal(x, X)
