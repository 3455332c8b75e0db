"""PyTorch's FlexAttention, which compiles a kernel for each problem's options."""

import functools

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..problems import Form, Problem
from . import Builders
from .torch import array, tensor, tensors


def forms(problem: Problem, threads: int) -> Builders:
    return {"compiled": functools.partial(_compiled, problem, threads)}


def _compiled(problem: Problem, threads: int) -> Form:
    torch.set_num_threads(threads)
    torch.compiler.reset()  # after a few shapes it would fall back to its slow, eager form
    q, k, v = tensors(problem)
    (B, H, L, _), S, options = q.shape, k.shape[2], problem.options
    mask, bias, slopes = (
        tensor(options[name]) if name in options else None
        for name in ("mask", "bias", "alibi_slopes")
    )
    lengths = None if problem.key_lengths is None else tensor(problem.key_lengths)
    cap, window, causal = options.get("softcap"), options.get("window"), problem.causal

    def score(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if cap is not None:
            s = cap * torch.tanh(s / cap)
        if bias is not None:
            s = s + bias[h, i, j]
        if slopes is not None:
            s = s - slopes[h] * (i - j).abs()
        return s

    def keep(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        if mask is not None:
            return mask[i, j]
        if window is not None:
            return (i - window[0] <= j) & (j <= i + window[1])
        return j <= i if lengths is None else j < lengths[b]

    blocks = None
    if causal or any(x is not None for x in (mask, window, lengths)):
        blocks = create_block_mask(keep, B, None, L, S, device="cpu")
    compiled = torch.compile(flex_attention, dynamic=False)
    return Form(lambda: compiled(q, k, v, score, blocks, enable_gqa=k.shape[1] != H), array)
