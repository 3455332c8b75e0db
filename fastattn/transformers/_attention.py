"""The attention function, in the calling convention of Transformers' `AttentionInterface`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.utils import output_capturing

from ..torch._dispatch import attend
from ..torch._kernel import Options
from ._masks import LazyMask
from ._weights import attention_with_weights

# Models pass their own keyword arguments down to every layer. These do not bear on attention.
_HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)
# The bounds of packed sequences, which a mask already encodes.
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take ``(B, H, L, D)`` tensors; return ``(B, L, H, Dv)`` and the weights, if wanted."""
    for name, given in kwargs.items():
        if name not in _HARMLESS and given is not None:
            _check_extra(module, name, given, attention_mask)

    if attention_mask is not None:
        options = _from_mask(attention_mask, query, key)
    elif query.shape[-2] > 1:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        options = _from_flags(causal, sliding_window)
    else:
        options = {}
    if position_bias is not None:
        options["bias"] = position_bias + options["bias"] if "bias" in options else position_bias
    if scaling is not None:
        options["scale"] = scaling if type(scaling) is float else _number("scaling", scaling)
    if softcap is not None:
        options["softcap"] = _number("softcap", softcap)
    if s_aux is not None:
        options["sinks"] = s_aux
    if dropout:
        options["dropout"] = _number("dropout", dropout)

    if output_attentions or _weights_are_collected(module):
        out, weights = attention_with_weights(query, key, value, options)
    else:
        out, weights = attend(query, key, value, options, "tokens_first"), None
    return out.transpose(1, 2).contiguous(), weights


def _check_extra(module: torch.nn.Module, name: str, given: Any, mask: Tensor | None) -> None:
    if name not in _PACKING or (mask is None and len(given) > 2):
        raise ValueError(
            f"{type(module).__name__} passes its attention the argument {name!r}, which fastattn "
            "does not know and so cannot honour: if you gave it to the model, leave it out; "
            'otherwise use attn_implementation="eager"'
        )


def _number(name: str, given: Any) -> float:
    if isinstance(given, Tensor) and given.requires_grad and torch.is_grad_enabled():
        raise ValueError(f'fastattn has no gradient for {name}: use attn_implementation="eager"')
    return float(given)


def _from_mask(mask: Tensor, query: Tensor, key: Tensor) -> Options:
    """A mask is the whole truth: no causal or window rule is added to it."""
    if isinstance(mask, LazyMask):
        shape = mask.shape
        fits = query.ndim == 4 and shape[2] == query.shape[2] and shape[3] == key.shape[2]
        if (fits or not mask.options) and not mask.given_out:
            return dict(mask.options)
        mask = mask.to_values()
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    return {"bias" if mask.is_floating_point() else "mask": mask}


def _from_flags(causal: bool, window: int | None) -> Options:
    # The first query is at position 0, since a static cache is longer than its contents.
    options: Options = {"causal": True, "q_offset": 0} if causal else {}
    if window is not None:
        options.update(window=(window - 1, 0 if causal else window - 1), q_offset=0)
    return options


def _weights_are_collected(module: torch.nn.Module) -> bool:
    """Some models, such as GPT-2, keep `output_attentions` from their layers and use hooks."""
    # The compiler cannot trace the look-up, but the hook that it serves makes the same one.
    if is_dynamo_compiling() and not module._forward_hooks:
        return False
    collected = output_capturing._active_collector.get()  # type: ignore[no-untyped-call]
    return bool(collected) and any(name.endswith("attentions") for name in collected)
