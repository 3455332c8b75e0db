"""Attention for ``output_attentions=True``, where the weights have to be part of the graph."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..torch import _plain
from ..torch._dispatch import attend
from ..torch._kernel import Options

#: The layers whose "eager" returns its weights from before the sinks take their share.
_SINKS_AFTER_SOFTMAX = ("GraniteSWAAttention", "GraniteMoeSWAAttention")


def attention_with_weights(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, row_sinks: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the result and the ``(B, H, L, S)`` weights.

    Distillation differentiates the weights and attribution reads their gradient, so in training
    the result is computed from them. In inference it has the same bits as without them.
    """
    weights = _plain.weights(q, k, options, row_sinks)[0].to(v.dtype)
    share = None
    if "sinks" in options and type(module).__name__ in _SINKS_AFTER_SOFTMAX:
        share, others = weights.sum(-1, keepdim=True), dict(options)
        del others["sinks"]
        weights = _plain.weights(q, k, others)[0].to(v.dtype)
    if "dropout" in options:
        weights = torch.nn.functional.dropout(weights, options["dropout"])
    elif not weights.requires_grad and row_sinks is None:
        return attend(q, k, v, options, "tokens_first"), weights
    out = _plain.grouped_product(weights, v)
    return out if share is None else out * share, weights
