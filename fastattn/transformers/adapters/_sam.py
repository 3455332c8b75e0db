"""The image encoder of SAM and SAM-HQ, whose bias has a term for each axis of the grid."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ... import GridBias
from .._names import PRECISIONS, is_ours
from ._fitting import attend, failing_clearly, keep_configs, prove, replace


def adapt(source: ModuleType, prefix: str, model: nn.Module) -> None:
    with failing_clearly(prefix):
        (table,) = (x for name, x in vars(source).items() if name.endswith("_ATTENTION_CLASSES"))
        eager, config = table["eager"], getattr(source, f"{prefix}VisionConfig")
        # A model that is switched to us keeps the layers that it was built with.
        for kind in eager, table["sdpa"]:
            replace(kind, "forward", "hidden_states output_attentions", _forward)
        keep_configs(eager, model)
        prove(
            (eager,),
            lambda: config(hidden_size=8, num_attention_heads=2),
            lambda settings: eager(settings, window_size=4),
            (2, 3, 5, 8),
        )
    table.update(dict.fromkeys(PRECISIONS, eager))


def _forward(
    original: Callable[..., Any],
    layer: Any,
    hidden_states: Tensor,
    output_attentions: bool | None = None,
) -> Any:
    if not is_ours(layer):
        return original(layer, hidden_states, output_attentions)
    grid = hidden_states.shape[1:3]
    qkv = layer.qkv(hidden_states).unflatten(-1, (3, layer.num_attention_heads, -1))
    q, k, v = qkv.flatten(1, 2).permute(2, 0, 3, 1, 4).unbind()
    mixed, weights = attend(
        layer,
        q,
        k,
        v,
        None,
        dropout=layer.dropout if layer.training else 0.0,
        scaling=layer.scale,
        position_bias=_grid_bias(layer, q, *grid) if layer.use_rel_pos else None,
        output_attentions=output_attentions,
    )
    out = layer.proj(mixed.reshape(hidden_states.shape))
    return out, None if weights is None else weights.flatten(0, 1)


def _grid_bias(layer: Any, q: Tensor, height: int, width: int) -> GridBias:
    """Each term is the product of a query and an embedding of its distance along that axis."""
    q = torch.unflatten(q, 2, (height, width))
    by_row = torch.einsum("bnhwc,hkc->bnhwk", q, layer.get_rel_pos(height, height, layer.rel_pos_h))
    by_column = torch.einsum(
        "bnhwc,wkc->bnhwk", q, layer.get_rel_pos(width, width, layer.rel_pos_w)
    )
    return GridBias(by_row.flatten(2, 3), by_column.flatten(2, 3))
