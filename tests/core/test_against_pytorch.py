"""Agreement with PyTorch, and each claim that docs/migrating.md makes about it."""

import numpy as np
import pytest
from foreign import tensor
from support import (
    BF16,
    F16,
    F32,
    F64,
    PATHS,
    assert_same,
    assert_within,
    each_target,
    inputs,
    normal,
    two_paths,
)

import fastattn

torch = pytest.importorskip("torch")
sdpa = torch.nn.functional.scaled_dot_product_attention


def assert_agree(ours, theirs):
    assert ours.dtype == F64
    assert_within(ours, theirs.detach().numpy(), 1e-13)


def translations(L, S):
    """Return {name: (PyTorch's arguments, ours)}."""
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    keep = normal(2, 1, L, S) > -0.5
    keep[0, 0, 1] = False
    return {
        "plain": ({}, {}),
        "scale": ({"scale": 0.7}, {"scale": 0.7}),
        "is_causal": ({"is_causal": True}, {"causal": True, "q_offset": 0}),
        "upper left": ({"attn_mask": causal_upper_left(L, S)}, {"causal": True, "q_offset": 0}),
        "lower right": ({"attn_mask": causal_lower_right(L, S)}, {"causal": True}),
        "mask": ({"attn_mask": tensor(keep)}, {"mask": keep}),
        "padding": ({"attn_mask": tensor(keep[:, :, :1])}, {"key_mask": keep[:, 0, 0]}),
    }


@two_paths
@pytest.mark.parametrize("Hkv", [4, 2])
def test_results_and_gradients(Hkv, path):
    arrays = inputs(path, F64, H=4, Hkv=Hkv, Dv=7)
    for given, options in translations(*PATHS[path]).values():
        leaves = [tensor(x).requires_grad_() for x in arrays]
        want = sdpa(*leaves, enable_gqa=True, **given)
        d_out = normal(*want.shape, dtype=F64)
        wanted = want, *torch.autograd.grad(want, leaves, tensor(d_out))
        for _ in each_target():
            out, pullback = fastattn.attention_vjp(*arrays, **options)
            for ours, theirs in zip((out, *pullback(d_out)), wanted, strict=True):
                assert_agree(ours, theirs)


@two_paths
def test_a_float_mask_is_a_bias(path, target):
    arrays = *inputs(path, F64, Hkv=2), normal(2, *PATHS[path], dtype=F64)
    arrays[3][:, :, ::3] = -np.inf
    leaves = [tensor(x).requires_grad_() for x in arrays]
    want = sdpa(*leaves)
    out, pullback = fastattn.attention_vjp(*arrays[:3], bias=arrays[3])
    wanted = want, *torch.autograd.grad(want, leaves, tensor(out))
    for ours, theirs in zip((out, *pullback(out, ("q", "k", "v", "bias"))), wanted, strict=True):
        assert_agree(ours, theirs)


@two_paths
def test_options_that_pytorch_lacks_against_its_autograd(path, target):
    arrays = *inputs(path, F64), normal(2, dtype=F64) + 3
    q, k, v, sinks = leaves = [tensor(x).requires_grad_() for x in arrays]
    (L, S), slopes = PATHS[path], np.array([0.01, 0.2])
    behind = torch.arange(S - L, S)[:, None] - torch.arange(S)
    scores = 2 * torch.tanh(q @ k.mT / 20**0.5 / 2) - tensor(slopes)[:, None, None] * behind.abs()
    scores = scores.masked_fill((behind > 90) | (behind < -1), -torch.inf)
    scores = torch.cat([scores, sinks[:, None, None].expand(2, 2, L, 1)], -1)
    want = scores.softmax(-1)[..., :-1] @ v

    options = {"softcap": 2, "alibi_slopes": slopes, "window": (90, 1), "sinks": arrays[3]}
    out, pullback = fastattn.attention_vjp(*arrays[:3], **options)
    wanted = want, *torch.autograd.grad(want, leaves, tensor(out))
    for ours, theirs in zip((out, *pullback(out, ("q", "k", "v", "sinks"))), wanted, strict=True):
        assert_agree(ours, theirs)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_counts_queries_from_zero():
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def score_mod(score, b, h, i, j):
        score = 2 * torch.tanh(score / 2) - 0.25 * (i - j).abs()
        return torch.where((j <= i) & (i - j < 8), score, -torch.inf)

    arrays = inputs(dtype=F64, Hkv=2)
    want, aux = flex_attention(*map(tensor, arrays), score_mod, return_aux=AuxRequest(lse=True))
    options = {"softcap": 2, "alibi_slopes": 0.25, "window": (7, 0), "q_offset": 0}
    out, lse = fastattn.attention(*arrays, return_lse=True, **options)
    assert_agree(out, want)
    assert_agree(lse, aux.lse)


def test_the_masks_of_the_multi_head_module_mean_hide():
    module = torch.nn.MultiheadAttention(8, 1, bias=False, batch_first=True, dtype=torch.float64)
    with torch.no_grad():
        module.in_proj_weight.copy_(torch.eye(8).repeat(3, 1))
        module.out_proj.weight.copy_(torch.eye(8))
    x, hide, padding = normal(2, 9, 8, dtype=F64), normal(9, 9) > 1, normal(2, 9) > 1
    want, _ = module(*[tensor(x)] * 3, attn_mask=tensor(hide), key_padding_mask=tensor(padding))
    assert_agree(fastattn.attention(*[x[:, None]] * 3, mask=~hide, key_mask=~padding)[:, 0], want)


def test_where_the_two_differ():
    q, k, v = arrays = inputs("few", F64, H=4, Hkv=4, S=9)
    tq, tk, tv = tensors = [tensor(x) for x in arrays]

    assert_agree(
        fastattn.attention(np.broadcast_to(q[:, :1], q.shape), k, v), sdpa(tq[:, :1], tk, tv)
    )
    with pytest.raises(ValueError, match="heads"):
        fastattn.attention(q[:, :1], k, v)

    assert (sdpa(*tensors, dropout_p=1.0) == 0).all()
    with pytest.raises(ValueError, match="dropout"):
        fastattn.attention(*arrays, dropout=1.0)

    with pytest.raises(RuntimeError, match="dtype"):
        sdpa(tq.float(), tk.half(), tv.half())
    assert fastattn.attention(tq.float(), tk.half(), tv.half()).dtype == F32

    keep = np.tile(np.arange(9) < 8, (2, 1))
    want = fastattn.attention(*arrays, mask=keep)
    v[:, :, 8] = np.nan
    assert sdpa(*tensors, tensor(keep)).isnan().all()
    assert_same(fastattn.attention(*arrays, mask=keep), want)


def rms(x, want):
    return np.sqrt(np.mean((x.astype(F64) - want) ** 2))


@pytest.mark.parametrize("dtype", [F32, F16, BF16], ids=str)
@pytest.mark.parametrize(
    ("L", "S", "D", "causal", "spread"),
    [
        (128, 128, 32, False, 1),
        (256, 256, 64, True, 1),
        (128, 4096, 64, False, 1),
        (300, 1000, 128, False, 4),
        (128, 128, 512, False, 1),
        (4, 4096, 128, False, 1),
    ],
)
def test_our_error_is_at_most_twice_pytorchs(L, S, D, causal, spread, dtype):
    q, k, v = inputs(dtype=dtype, batch=(1,), H=1, L=L, S=S, D=D)
    q *= dtype.type(spread)
    want = fastattn.reference.attention(q, k, v, causal=causal)
    theirs = rms(sdpa(*map(tensor, (q, k, v)), is_causal=causal).double().numpy(), want)
    for target in each_target():
        assert rms(fastattn.attention(q, k, v, causal=causal), want) <= 2 * theirs, target
