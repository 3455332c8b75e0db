"""The attention function, in the calling convention of Transformers' `AttentionInterface`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.utils import output_capturing

from ..torch._dispatch import attend
from ..torch._kernel import Options
from ._documents import find_documents, keep_apart
from ._keywords import HARMLESS, check_unknown
from ._lazy import LazyMask
from ._names import descends_from_library
from ._weights import attention_with_weights

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: object = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    output_attentions: bool | None = None,
    fastattn_precision: str = "highest",
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take ``(B, H, L, D)`` tensors; return ``(B, L, H, Dv)`` and the weights, if wanted.

    `sliding_window` is for implementations that take no mask. "eager" and "sdpa" never read it.
    """
    has_bounds, row_sinks = False, None
    for name, given in kwargs.items():
        if name in HARMLESS or given is None:
            continue
        if name in _BOUNDS:
            has_bounds = True
        elif name == "sinks" and _is_one_for_each_row(given, query):
            row_sinks = given
        else:
            check_unknown(module, name, attention_mask is not None)

    if attention_mask is not None:
        options = _from_mask(attention_mask, query, key)
    elif query.shape[-2] > 1 and _is_causal(module, is_causal):
        # The first query is at position 0, since a static cache is longer than its contents.
        options = {"causal": True, "q_offset": 0}
    else:
        options = {}
    if has_bounds and not _holds_bounds(attention_mask, kwargs.get("cu_seq_lens_q")):
        B, L, S = query.shape[0], query.shape[-2], key.shape[-2]
        documents = find_documents(kwargs, getattr(module, "config", None), B, L, S)
        if documents is not None:
            keep_apart(options, documents, S)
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
    if fastattn_precision != "highest":
        options["precision"] = fastattn_precision

    weights = None
    if output_attentions or _weights_are_collected(module):
        out, weights = attention_with_weights(query, key, value, options, row_sinks)
    elif row_sinks is not None:
        out, lse = attend(query, key, value, options, "tokens_first", True)
        out = (out * torch.sigmoid(lse[..., None] - row_sinks)).to(out.dtype)
    else:
        out = attend(query, key, value, options, "tokens_first")
    return out.transpose(1, 2).contiguous(), weights


def _is_one_for_each_row(sinks: object, query: Tensor) -> bool:
    return isinstance(sinks, Tensor) and sinks.shape == (*query.shape[:-1], 1)


def _number(name: str, given: Any) -> float:
    if isinstance(given, Tensor) and given.requires_grad and torch.is_grad_enabled():
        raise ValueError(f'fastattn has no gradient for {name}: use attn_implementation="eager"')
    return float(given)


def _from_mask(mask: Tensor, query: Tensor, key: Tensor) -> Options:
    """A mask is the whole truth: no causal or window rule is added to it."""
    if isinstance(mask, LazyMask):
        shape = mask.shape
        fits = query.ndim == 4 and shape[2] == query.shape[2] and shape[3] == key.shape[2]
        if (fits or not mask.options) and mask.is_intact():
            return dict(mask.options)
        mask = mask.to_values()
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    return {"bias" if mask.is_floating_point() else "mask": mask}


def _holds_bounds(mask: Tensor | None, bounds: object) -> bool:
    return isinstance(mask, LazyMask) and bounds is not None and mask.bounds is bounds


def _is_causal(module: torch.nn.Module, given: bool | None) -> bool:
    """Whether a layer that has no mask is causal.

    The library's layers follow "eager", which reads no flag, and some of their flags are wrong.
    Other layers may have been written for "sdpa" alone, and are taken at their word.
    """
    claim = getattr(module, "is_causal", False) if given is None else given
    return bool(claim) and not descends_from_library(type(module))


def _weights_are_collected(module: torch.nn.Module) -> bool:
    """Some models, such as GPT-2, keep `output_attentions` from their layers and use hooks."""
    # The compiler cannot trace the look-up, but the hook that it serves makes the same one.
    if is_dynamo_compiling() and not module._forward_hooks:
        return False
    collected = output_capturing._active_collector.get()  # type: ignore[no-untyped-call]
    return bool(collected) and any(name.endswith("attentions") for name in collected)
