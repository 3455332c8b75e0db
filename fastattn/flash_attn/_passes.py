"""FlashAttention's two passes without autograd, for code that shards attention itself.

Their names are private there, but diffusers imports them wherever it finds FlashAttention's
version, and will not use the package without them.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..torch import _kernel
from ..torch._arguments import convert
from ._arguments import as_flash_lse, attend, translate_dropout
from ._batched import batch_options


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `flash_attn_func` does with `return_attn_probs`, and the state of dropout."""
    window = window_size_left, window_size_right
    options = batch_options(q, k, v, softmax_scale, causal, window, softcap, alibi_slopes)
    options |= translate_dropout(dropout_p, return_softmax)
    rng_state = torch.zeros(2, dtype=torch.int64, device="cpu")
    if options["dropout"]:
        options["seed"] = int(rng_state.random_()[0])
    out, lse = attend(q, k, v, options | {"return_lse": True})
    return out, as_flash_lse(lse), out.new_empty(0), rng_state


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Fill `dq`, `dk` and `dv`. Return each row's ``dout . out``, as ``(B, H, L)``.

    `out` and `softmax_lse` may be those of more keys than `k`.
    """
    window = window_size_left, window_size_right
    options: Any = batch_options(q, k, v, softmax_scale, causal, window, softcap, alibi_slopes)
    if dropout := translate_dropout(dropout_p, False)["dropout"]:
        if rng_state is None:
            raise ValueError("rng_state is required with dropout_p: pass the forward pass's")
        options |= {"dropout": dropout, "seed": int(rng_state[0])}
    if softmax_lse.shape != (wanted := (q.shape[0], q.shape[2], q.shape[1])):
        raise ValueError(f"softmax_lse has shape {tuple(softmax_lse.shape)}, but must be {wanted}")
    # With the log-sum-exp for a row's maximum, its weights sum to 1.
    lse = softmax_lse.detach().transpose(1, 2).to(_kernel.sums_type(q.dtype))
    has_keys = lse.abs() != math.inf
    stats = torch.stack((lse.where(has_keys, 0), has_keys.to(lse.dtype)), -1)
    _kernel.backward(q, k, v, convert(options), out, stats, dout, None, [dq, dk, dv, None, None])
    return (dout.to(lse.dtype) * out).sum(-1).transpose(1, 2)
