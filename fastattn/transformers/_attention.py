"""The attention function, in the calling convention of Transformers' `AttentionInterface`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.utils import output_capturing

from .._biases import RelativeBias
from ..torch._dispatch import attend, attend_by_token
from ..torch._kernel import Options
from ..torch._plain import dense_bias
from ..torch._private import forward_hooks
from ..torch._structure import take_apart
from . import _tables
from ._cache.batching import BATCH_KEYWORDS, attend_to_batch
from ._cache.stored import attend_in_place
from ._deferred import Deferred
from ._keywords import HARMLESS, check_unknown
from ._masks.compiled import carried_options
from ._masks.create import SUPPORTS_SDPA
from ._masks.documents import as_options, find_documents, read_bounds
from ._masks.lazy import LazyMask
from ._names import is_from_library, is_tower
from ._running import note, running, running_bounds
from ._weights import attention_with_weights

#: A `position_bias` that adds nothing, for layers that would make one of zeros in place of None.
NO_BIAS = "no bias"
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
    position_bias: Any = None,
    output_attentions: bool | None = None,
    fastattn_precision: str = "highest",
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Take ``(B, H, L, D)`` tensors; return ``(B, L, H, Dv)`` and the weights, if wanted.

    `sliding_window` is for implementations that take no mask. "eager" and "sdpa" never read it.
    """
    note("attention")
    options: Options = {}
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
    if position_bias is not None and not isinstance(position_bias, str):
        options["bias"] = position_bias
        if isinstance(position_bias, RelativeBias):
            options["q_offset"] = kwargs.pop("q_offset", key.shape[-2] - query.shape[-2])

    has_bounds, row_sinks, is_batch = False, None, "write_index" in kwargs
    for name, given in kwargs.items():
        if name in HARMLESS or given is None:
            continue
        if name in _BOUNDS:
            has_bounds = True
        elif name == "sinks" and _is_one_for_each_row(given, query):
            row_sinks = given
        elif not (is_batch and name in BATCH_KEYWORDS):
            check_unknown(module, name, attention_mask is not None)

    if is_batch:
        if attention_mask is not None or "bias" in options or row_sinks is not None:
            raise ValueError(
                f"{type(module).__name__} has a mask or a bias of its own, which fastattn cannot "
                'apply in generate_batch: use generate, or attn_implementation="eager"'
            )
        return attend_to_batch(module, query, key, value, options, kwargs), None

    if attention_mask is None and query.shape[-2] > 1 and _is_causal(module, is_causal):
        # The first query is at position 0, since a static cache is longer than its contents.
        options.update(causal=True, q_offset=options.get("q_offset", 0))
    if has_bounds or running.packed is not None:
        options.update(_keep_documents_apart(module, query, key, attention_mask, kwargs))

    if output_attentions or _weights_are_collected(module):
        _add_mask(options, attention_mask, query, key)
        out, weights = attention_with_weights(
            module, query, _plain(key), _plain(value), options, row_sinks
        )
        return out.transpose(1, 2).contiguous(), weights
    if (
        is_dynamo_compiling()
        and _may_carry_options(attention_mask)
        and not isinstance(key, Deferred)
    ):
        parts = take_apart(options)
        return _attend_in_graph(query, key, value, attention_mask, row_sinks, **parts), None
    return _attend(query, key, value, attention_mask, row_sinks, options), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, row_sinks: Tensor | None, options: Options
) -> Tensor:
    if mask is not None:
        _add_mask(options, mask, q, k)
    if isinstance(k, Deferred) or isinstance(v, Deferred):
        paged: Tensor | None = attend_in_place(q, k, v, options) if row_sinks is None else None
        if paged is not None:
            return paged.transpose(1, 2).contiguous()
        k, v = _plain(k), _plain(v)
    if row_sinks is None:
        return attend_by_token(q, k, v, options)
    whole, lse = attend(q, k, v, options, "tokens_first", True)
    out: Tensor = (whole * torch.sigmoid(lse[..., None] - row_sinks)).to(whole.dtype)
    return out.transpose(1, 2).contiguous()


def _plain(x: Tensor) -> Tensor:
    return x.to_values() if isinstance(x, Deferred) else x


def _may_carry_options(mask: Tensor | None) -> bool:
    """Whether a mask that Dynamo is tracing may be one of `mask_in_graph`'s."""
    if type(mask) is not Tensor or torch.compiler.is_exporting():
        return False
    return mask.ndim == 4 and mask.shape[2] > 1


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _attend_in_graph(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, row_sinks: Tensor | None, **options: Any
) -> Tensor:
    """Dynamo leaves this whole, so it gets the very object that the mask function returned."""
    return _attend(q, k, v, mask, row_sinks, options)


def _is_one_for_each_row(sinks: object, query: Tensor) -> bool:
    return isinstance(sinks, Tensor) and sinks.shape == (*query.shape[:-1], 1)


def _number(name: str, given: Any) -> float:
    if isinstance(given, Tensor) and given.requires_grad and torch.is_grad_enabled():
        raise ValueError(f'fastattn has no gradient for {name}: use attn_implementation="eager"')
    return float(given)


def _add_mask(options: Options, mask: Tensor | None, query: Tensor, key: Tensor) -> None:
    """A mask is the whole truth: no causal or window rule is added to it."""
    if mask is None:
        return
    if isinstance(mask, LazyMask):
        held = mask.options if mask.is_intact() else None
    elif isinstance(mask, Tensor):
        held = None if is_dynamo_compiling() else carried_options(mask)
    else:
        raise TypeError(f"attention_mask must be a tensor, not {type(mask).__name__}")
    if held is not None:
        shape = mask.shape
        if not held or (
            query.ndim == 4 and shape[2] == query.shape[2] and shape[3] == key.shape[2]
        ):
            options.update(held)
            return
    if isinstance(mask, LazyMask):
        mask = mask.to_values()
    if not mask.is_floating_point():
        options["mask"] = mask
    elif "bias" in options:
        options["bias"] = dense_bias(options, query.shape[-2], key.shape[-2]) + mask
        options.pop("relative", None)
        options.pop("by_column", None)
    else:
        options["bias"] = mask


def _keep_documents_apart(
    module: torch.nn.Module, q: Tensor, k: Tensor, mask: Tensor | None, keywords: dict[str, Any]
) -> Options:
    """Return the options for the bounds of packed documents, unless the mask holds them."""
    config, held = getattr(module, "config", None), getattr(mask, "bounds", None)
    bounds = read_bounds(keywords, config)
    if bounds is None and held is None:  # the model may have dropped them, and made its own mask
        bounds = running_bounds(config)
        # A checkpoint would repeat this call when the model's has ended.
        if bounds is not None and module.training and not is_dynamo_compiling():
            raise ValueError(
                f"{type(module).__name__} is not given cu_seq_lens_q, so it cannot be trained on "
                "packed documents: pass them as a batch"
            )
    if bounds is None or (held is not None and _are_one(held, bounds[0])):
        return {}
    note("bounds")
    padding = mask.options.get("key_mask") if isinstance(mask, LazyMask) else None
    return as_options(find_documents(bounds, q.shape[0], q.shape[-2], k.shape[-2], padding))


def _are_one(a: Tensor, b: Tensor) -> bool:
    return a is b or torch.equal(a, b)


def _is_causal(module: torch.nn.Module, given: bool | None) -> bool:
    """Whether a layer that has no mask is causal: as with "sdpa", its flag says so.

    "eager" reads no flag. So among the library's layers, a flag is not believed where "sdpa" has
    never tried it, or where it is known to be wrong.
    """
    if not (getattr(module, "is_causal", False) if given is None else given):
        return False
    kinds = [kind.__name__ for kind in type(module).__mro__ if is_from_library(kind)]
    config = getattr(module, "config", None)
    is_tried = SUPPORTS_SDPA.get(type(config), True) and not is_tower(config)
    return not kinds or (is_tried and kinds[0] not in _tables.NOT_CAUSAL)


def _weights_are_collected(module: torch.nn.Module) -> bool:
    """Some models, such as GPT-2, keep `output_attentions` from their layers and use hooks."""
    # The compiler cannot trace the look-up, but the hook that it serves makes the same one.
    if is_dynamo_compiling() and not forward_hooks(module):
        return False
    collected = output_capturing._active_collector.get()  # type: ignore[no-untyped-call]
    return bool(collected) and any(name.endswith("attentions") for name in collected)
