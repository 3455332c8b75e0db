"""The mask function: it gives the kernel a mask's structure, and the model the mask it expects."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ...torch._kernel import Options
from ...torch._plain import visible
from ...torch._private import are_func_transforms_active, has_storage, is_jit_tracing
from .._names import descends_from_library
from .._running import Bounds, note, running, running_bounds
from .compiled import mask_in_graph
from .documents import as_options, find_documents
from .lazy import LazyMask, additive
from .rules import Request, Rule, Run, band_of, mask_of, mask_of_runs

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
    bounds = running_bounds(config)
    # No mask means full attention only to the library's own layers: see `_is_causal`.
    skip_full = (
        kwargs.pop("allow_is_bidirectional_skip", False)
        and mask_function is masking_utils.bidirectional_mask_function
        and bounds is None
        and descends_from_library(type(config))
    )
    use_vmap = kwargs.get("use_vmap", False)
    is_usual = _is_usual(request, attention_mask, kwargs.get("device", _CPU))
    if not is_usual or torch.compiler.is_compiling():
        if skip_full and attention_mask is None and not torch.compiler.is_exporting():
            return None
        apart = {} if bounds is None else as_options(_documents(request, bounds, attention_mask))
        if is_usual and _is_compiled_to_run() and q_length > FEW_QUERIES:
            kind = torch.bool if as_sdpa else dtype
            return mask_in_graph(request, attention_mask, use_vmap, kind, apart)
        # To skip a mask the library would read the padding, which a tracer or vmap forbids.
        kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=False)
        keep: Any = masking_utils.sdpa_mask(*request, attention_mask, **kwargs)
        if apart:
            keep = keep & visible(apart, q_length, kv_length)
        return keep if as_sdpa else additive(keep, dtype)

    # A static cache advances its offsets in place, so they are read now.
    request = Request(batch_size, q_length, kv_length, int(q_offset), int(kv_offset), mask_function)
    if (
        mask_function is not masking_utils.bidirectional_mask_function
        and running.keywords is not None
    ):
        running.padding = attention_mask
    documents = None if bounds is None else _documents(request, bounds, attention_mask)
    options = _options(request, attention_mask, use_vmap, not may_skip, documents)
    if not options and (skip_full or (q_length == 1 and as_sdpa and may_skip)):
        return None
    return LazyMask((batch_size, 1, q_length, kv_length), dtype, options, bounds and bounds[0])


def _documents(request: Request, bounds: Bounds, padding: Tensor | None) -> Run:
    B, L, S, position, first_key, rule = request
    # With nothing cached, keys past the queries' own are the empty end of a static cache.
    if L < S and rule is not masking_utils.bidirectional_mask_function and position == first_key:
        S = L
    note("bounds")
    return find_documents(bounds, B, L, S, padding)


def _is_usual(request: Request, padding: Tensor | None, device: Any) -> bool:
    """Whether the inputs are as the library makes them on the CPU, with no tracer watching."""
    if device not in (_CPU, "cpu"):
        return False
    if not torch.compiler.is_dynamo_compiling():
        if is_jit_tracing():
            return False
        # Any rule but a band may hold a tensor that is mapped.
        if are_func_transforms_active() and (
            band_of(request.rule) is None or (padding is not None and not has_storage(padding))
        ):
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
    documents: Run | None,
) -> Options:
    _, L, S, position, first_key, rule = request
    offset = position - first_key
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
