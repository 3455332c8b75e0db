"""MPNet, which has a bias like T5's, and computes attention without Transformers' interface."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ... import RelativeBias
from .._names import is_ours
from ._fitting import attend, failing_clearly, keep_configs, prove, replace

_REACH = 128  # From this distance on, every key is in the last bucket. No configuration changes it.


def adapt(source: ModuleType, prefix: str, model: nn.Module) -> None:
    with failing_clearly(prefix):
        attention, encoder = source.MPNetSelfAttention, source.MPNetEncoder
        parameters = "hidden_states attention_mask position_bias output_attentions kwargs"
        replace(attention, "forward", parameters, _forward)
        replace(encoder, "compute_position_bias", "x position_ids num_buckets", _position_bias)
        keep_configs(attention, model)
        sizes = {"hidden_size": 4, "num_attention_heads": 2, "intermediate_size": 4}
        prove(
            (attention, encoder),
            lambda: source.MPNetConfig(num_hidden_layers=1, **sizes),
            encoder,
            (1, _REACH + 32, 4),
        )
    source.MPNetPreTrainedModel._can_set_attn_implementation = classmethod(lambda _: True)


def _position_bias(
    original: Callable[..., Tensor],
    encoder: Any,
    x: Tensor,
    position_ids: Tensor | None = None,
    num_buckets: int = 32,
) -> Tensor | RelativeBias:
    if position_ids is not None or not is_ours(encoder):
        return original(encoder, x, position_ids, num_buckets)
    distances = torch.arange(-_REACH, _REACH + 1, device=x.device)
    buckets = encoder.relative_position_bucket(distances, num_buckets=num_buckets)
    return RelativeBias(encoder.relative_attention_bias(buckets).T.contiguous())


def _forward(
    original: Callable[..., Any],
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Tensor | None = None,
    position_bias: Tensor | RelativeBias | None = None,
    output_attentions: bool = False,
    **kwargs: Any,
) -> Any:
    if not is_ours(layer):
        arguments = hidden_states, attention_mask, position_bias, output_attentions
        return original(layer, *arguments, **kwargs)
    heads = layer.num_attention_heads, layer.attention_head_size
    q, k, v = (
        project(hidden_states).unflatten(-1, heads).transpose(1, 2)
        for project in (layer.q, layer.k, layer.v)
    )
    mixed, weights = attend(
        layer,
        q,
        k,
        v,
        attention_mask,
        dropout=layer.dropout.p if layer.dropout.training else 0.0,
        position_bias=position_bias,
        output_attentions=output_attentions,
    )
    out = layer.o(mixed.flatten(2))
    return (out, weights) if output_attentions else (out,)
