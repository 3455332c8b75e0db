"""Attention for ``output_attentions=True``, where the weights have to be part of the graph."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..torch._dispatch import attend
from ..torch._kernel import Options
from ..torch._plain import _dense_bias
from ..torch._structure import take_apart
from ._masks.lazy import visible

#: The layers whose "eager" returns its weights from before the sinks take their share.
_SINKS_AFTER_SOFTMAX = ("GraniteSWAAttention", "GraniteMoeSWAAttention")


def attention_with_weights(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, row_sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the result and the ``(B, H, L, S)`` weights.

    Distillation differentiates the weights and attribution reads their gradient, so in training
    the result is computed from them. In inference it has the same bits as without them.
    """
    weights = _weights(q, k, options, row_sinks).to(v.dtype)
    share = None
    if "sinks" in options and type(module).__name__ in _SINKS_AFTER_SOFTMAX:
        share, others = weights.sum(-1, keepdim=True), dict(options)
        del others["sinks"]
        weights = _weights(q, k, others, None).to(v.dtype)
    if "dropout" in options:
        weights = torch.nn.functional.dropout(weights, options["dropout"])
    elif not weights.requires_grad and row_sinks is None:
        return attend(q, k, v, options, "tokens_first"), weights
    out = _grouped_product(weights, v)
    return out if share is None else out * share, weights


def _weights(q: Tensor, k: Tensor, options: Options, row_sinks: Tensor | None) -> Tensor:
    sums = torch.promote_types(q.dtype, torch.float32)
    scores = _grouped_product(q.to(sums), k.to(sums).mT).to(sums)
    scores = scores * options.get("scale", q.shape[-1] ** -0.5)
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if "bias" in options:
        scores = scores + dense_bias(options, *scores.shape[-2:])
    L, S = scores.shape[-2:]
    scores = scores.masked_fill(~visible(options, L, S), -math.inf)
    if "sinks" in options:
        sinks = options["sinks"][..., None, None].expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sinks], dim=-1)
    if row_sinks is not None:
        scores = torch.cat([scores, row_sinks], dim=-1)
    empty = (scores == -math.inf).all(dim=-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(dim=-1).masked_fill(empty, 0)[..., :S]


def dense_bias(options: Options, L: int, S: int) -> Tensor:
    """Return the bias of `options` as a tensor, which it may or may not be."""
    positions = torch.arange(L, device="cpu")[:, None] + options.get("q_offset", S - L)
    return _dense_bias(take_apart(options), torch.arange(S, device="cpu") - positions)


def _grouped_product(rows: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head of `rows` by its group's head of `shared`."""
    grouped = torch.unflatten(rows, -3, (shared.shape[-3], -1))
    return (grouped @ shared.unsqueeze(-3)).flatten(-4, -3)
