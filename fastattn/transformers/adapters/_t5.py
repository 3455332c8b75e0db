"""T5 and mT5, whose bias depends on the distance from query to key, up to a greatest distance.

Their attention already reaches us. This keeps it from expanding that bias, and from making a bias
of zeros for cross-attention.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ... import RelativeBias
from .._attention import NO_BIAS
from .._masks.create import FEW_QUERIES
from .._names import is_ours
from .._wrapping import wrap
from ._fitting import failing_clearly, prove

# The first layer hands its bias to the others. It must be a plain tensor, or a reentrant checkpoint
# would lose its gradient. So the table travels with five axes, which no expanded bias has.
_TABLE_AXES = 5


def adapt(source: ModuleType, prefix: str, model: nn.Module) -> None:
    with failing_clearly(prefix):
        kind, config = getattr(source, f"{prefix}Attention"), getattr(source, f"{prefix}Config")
        wrap(kind, "forward", _forward)
        prove(
            (kind,),
            lambda: config(d_model=4, d_kv=2, num_heads=2, relative_attention_max_distance=20),
            lambda settings: kind(settings, has_relative_attention_bias=True, layer_idx=0),
            (1, 48, 4),
        )


def _forward(original: Callable[..., Any], layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if args or not is_ours(layer):
        return original(layer, x, *args, **kwargs)
    table = kwargs.pop("position_bias", None)
    if table is None and not layer.has_relative_attention_bias:
        out, _, *rest = original(layer, x, position_bias=NO_BIAS, **kwargs)
        return out, None, *rest
    if table is None and x.shape[1] > FEW_QUERIES and _has_own_bias(layer):
        # The bias of one query that has the greatest distance on both sides is the whole table.
        n = layer.relative_attention_max_distance
        table = layer.compute_bias(1, 2 * n + 1, device=x.device, past_seen_tokens=n)[None]
    if table is None or table.ndim != _TABLE_AXES:
        return original(layer, x, position_bias=table, **kwargs)

    cache = kwargs.get("cache", kwargs.get("past_key_values"))
    seen = 0 if cache is None else cache.get_seq_length(layer.layer_idx)
    # A static cache advances its length in place.
    kwargs["q_offset"] = seen.clone() if isinstance(seen, Tensor) else seen
    out, _, *rest = original(layer, x, position_bias=RelativeBias(table[0, 0, :, 0]), **kwargs)
    return out, table, *rest


def _has_own_bias(layer: Any) -> bool:
    """A user's replacement need not depend on the distance alone, so it is left to expand."""
    methods = layer.compute_bias, layer._relative_position_bucket
    return all(method.__module__.startswith("transformers.models.") for method in methods)
