"""Inputs, rules and the definition, for the tests of FlexAttention."""

import functools

import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_mask
from torch.testing import assert_close

from fastattn.torch._flex import _attention

B, H, L, S = 2, 4, 70, 90
IDS = torch.randint(3, (B, S), generator=torch.Generator().manual_seed(0)).sort().values


def causal(b, h, i, j):
    return j <= i


RULES = {
    "causal": causal,
    "documents": lambda b, h, i, j: IDS[b][i] == IDS[b, j],
    "by head": lambda b, h, i, j: (i - j).abs() < 9 * h,
    "noise": lambda b, h, i, j: (i * 7 + j * j) % 3 == 0,
    "combined": and_masks(causal, lambda b, h, i, j: i - j < 40),
    "nothing": lambda b, h, i, j: j < 0,
}


def inputs(Hkv=H, batch=B, dtype=torch.float64):
    generator = torch.Generator().manual_seed(1)
    shapes = (B, H, L, 8), (batch, Hkv, S, 8), (batch, Hkv, S, 5)
    return [torch.randn(x, generator=generator).to(dtype).requires_grad_() for x in shapes]


def pairs(rule):
    return create_mask(rule, B, H, L, S, "cpu")


def definition(q, k, v, kept=None, modify=lambda scores: scores):
    k, v = (x.repeat_interleave(H // x.shape[1], 1) for x in (k, v))
    scores = modify(q @ k.mT / 8**0.5)
    scores = scores if kept is None else scores.masked_fill(~kept, -torch.inf)
    is_empty = scores.isneginf().all(-1, keepdim=True)
    return scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0) @ v


def assert_agree(got, want, leaves):
    d_out = torch.linspace(-1, 1, want.numel()).view(want.shape).to(want.dtype)
    assert_close(got, want)
    grad = functools.partial(torch.autograd.grad, grad_outputs=d_out, materialize_grads=True)
    assert_close(grad(got, leaves), grad(want, leaves))


class Gathering(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.__getitem__:
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(torch.is_tensor, index)):
                return torch.ops.aten.index(args[0], list(map(torch.as_tensor, index)))
        return func(*args, **(kwargs or {}))


def at_kept_pairs(score_mod, kept, scores):
    """PyTorch's own evaluation, on a flat list of the pairs that count."""
    with Gathering():
        new = torch.vmap(score_mod)(scores[kept], *kept.nonzero().T)
    return scores.masked_scatter(kept, new.flatten().to(scores.dtype))


@pytest.fixture(params=["in the kernels", "by blocks"])
def route(request, monkeypatch):
    if request.param == "by blocks":
        monkeypatch.setattr(_attention, "attend_fused", lambda *_: None)
