"""The mask function: it gives the kernel a mask's structure, and the model the mask it expects."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ..torch._kernel import Options
from ._compiled import mask_in_graph
from ._documents import find_documents
from ._keywords import callers_bounds
from ._lazy import LazyMask
from ._names import descends_from_library
from ._rules import Request, Rule, band_of, mask_of, mask_of_runs

#: By configuration class: whether its models declare that they can read the masks of "sdpa".
SUPPORTS_SDPA: dict[type, bool] = {}
_CPU = torch.device("cpu")
#: Up to this many queries, a dense mask or bias is quicker than its structure, and smaller than K.
FEW_QUERIES = 32


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Rule = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """Make the mask for one forward pass, in the calling convention of `AttentionMaskInterface`."""
    request = Request(batch_size, q_length, kv_length, q_offset, kv_offset, mask_function)
    config, dtype = kwargs.get("config"), kwargs.get("dtype", torch.float32)
    as_sdpa = SUPPORTS_SDPA.get(type(config), False)
    may_skip = kwargs.pop("allow_is_causal_skip", True)
    # No mask means full attention only to the library's own layers: see `_is_causal`.
    skip_full = (
        kwargs.pop("allow_is_bidirectional_skip", False)
        and mask_function is masking_utils.bidirectional_mask_function
        and descends_from_library(type(config))
    )
    use_vmap = kwargs.get("use_vmap", False)
    is_usual = _is_usual(request, attention_mask, kwargs.get("device", _CPU))
    if not is_usual or torch.compiler.is_compiling():
        if skip_full and attention_mask is None and not torch.compiler.is_exporting():
            return None
        if is_usual and _is_compiled_to_run() and q_length > FEW_QUERIES:
            return mask_in_graph(
                request, attention_mask, use_vmap, torch.bool if as_sdpa else dtype
            )
        dense = masking_utils.sdpa_mask if as_sdpa else masking_utils.eager_mask
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=skip_full)
        return dense(*request, attention_mask, **kwargs)

    # A static cache advances its offsets in place, so they are read now.
    request = Request(batch_size, q_length, kv_length, int(q_offset), int(kv_offset), mask_function)
    keywords = callers_bounds()
    options = _options(request, attention_mask, use_vmap, not may_skip, keywords, config)
    if not options and (skip_full or (q_length == 1 and as_sdpa and may_skip)):
        return None
    shape = (batch_size, 1, q_length, kv_length)
    return LazyMask(shape, dtype, options, keywords.get("cu_seq_lens_q"))


def _is_usual(request: Request, padding: Tensor | None, device: Any) -> bool:
    """Whether the inputs are as the library makes them on the CPU, with no tracer watching."""
    is_traced = not torch.compiler.is_dynamo_compiling() and torch._C._is_tracing()
    if is_traced or device not in (_CPU, "cpu"):
        return False
    for offset in (request.q_offset, request.kv_offset):
        if isinstance(offset, Tensor) and offset.numel() != 1:
            return False
    return padding is None or (
        type(padding) is Tensor and padding.ndim == 2 and padding.dtype == torch.bool
    )


def _is_compiled_to_run() -> bool:
    """An exported graph must hold nothing of ours but the operator of attention."""
    return torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()


def _options(
    request: Request,
    padding: Tensor | None,
    use_vmap: bool,
    is_static: bool,
    keywords: dict[str, Any],
    config: Any,
) -> Options:
    B, L, S, position, first_key, rule = request
    offset = position - first_key
    documents = None
    if keywords:
        # With nothing cached, keys past the queries' own are the empty end of a static cache.
        keys = L if offset == 0 and rule is not masking_utils.bidirectional_mask_function else S
        documents = find_documents(keywords, config, B, L, keys, padding)

    options = band_of(rule)
    if options is None:
        if L <= FEW_QUERIES and documents is None:
            options = {"mask": request.dense_rows(0, L, use_vmap).clone()}
        else:
            origins = None if documents is None else documents[0] + first_key
            options = {"mask": mask_of(request, use_vmap, origins)}
    elif options and L == 1 and is_static:
        # This step may enter a compiled graph, where a changed integer or rule would compile it
        # again.
        options["q_offset"] = torch.tensor(offset, device="cpu")
    else:
        _drop_idle_rules(options, offset, L, S)
        if options:
            options["q_offset"] = offset
    if documents is not None:
        inside = mask_of_runs([documents], S)
        options["mask"] = options["mask"] & inside if "mask" in options else inside
    if padding is not None:
        _add_padding(options, padding, request)
    return options


def _add_padding(options: Options, padding: Any, request: Request) -> None:
    first, S = request.kv_offset, request.S
    if first or padding.shape[1] != S:
        padding = masking_utils.prepare_padding_mask(padding, S, first)
        padding = padding[:, first : first + S]
    if not padding.all():
        # A bool mask arrives as the caller's own tensor, who may refill it before backward.
        options["key_mask"] = padding[: request.batch].clone()


def _drop_idle_rules(options: Options, offset: int, L: int, S: int) -> None:
    """Remove the rules that hide no key, as for most steps of generation."""
    if "window" in options:
        left, right = options["window"]
        if offset + L - 1 <= left and ("causal" in options or offset + right >= S - 1):
            del options["window"]
    if offset >= S - 1:
        options.pop("causal", None)
