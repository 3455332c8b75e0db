"""FlashAttention's meaning for one sequence, in plain float64 PyTorch."""

import math

import torch


def normal(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def one_sequence(
    q, k, v, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0, alibi_slopes=None
):
    """Take (tokens, heads, features) tensors. Return the result and the (heads, tokens) lse."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q.double(), k) * (softmax_scale or q.shape[2] ** -0.5)
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * ahead.abs()
    left, right = (math.inf if side < 0 else side for side in window_size)
    keep = (ahead >= -left) & (ahead <= (0 if causal else right))
    weights = scores.exp() * keep
    total = torch.where(keep.any(1), weights.sum(2), math.inf)
    return torch.einsum("hij,jhd->ihd", weights / total[..., None], v), total.log()


SCORES = {
    "plain": {},
    "causal": {"causal": True, "softmax_scale": 0.3, "softcap": -1.0},
    "left": {"window_size": (1, -1), "softcap": 2.0},
    "both": {"window_size": [2, 1], "alibi_slopes": torch.tensor([0.5, 0.25, 0.1, 0.0])},
    "causal window": {"window_size": (1, 2), "causal": True},
}
