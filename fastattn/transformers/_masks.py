"""The mask function: it gives the kernel a mask's structure, and the model the mask it expects."""

from __future__ import annotations

from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ..torch._kernel import Options
from ._documents import find_documents, keep_apart
from ._keywords import model_calls
from ._lazy import LazyMask
from ._names import descends_from_library

#: By configuration class: whether its models declare that they can read the masks of "sdpa".
SUPPORTS_SDPA: dict[type, bool] = {}
_CPU = torch.device("cpu")


def create_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Tensor | None:
    """Make the mask for one forward pass, in the calling convention of `AttentionMaskInterface`."""
    sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
    given: Any = (*sizes, mask_function, attention_mask)
    config = kwargs.get("config")
    as_sdpa = SUPPORTS_SDPA.get(type(config), False)
    may_skip = kwargs.pop("allow_is_causal_skip", True)
    # No mask means full attention only to the library's own layers: see `_is_causal`.
    skip_full = (
        kwargs.pop("allow_is_bidirectional_skip", False)
        and mask_function is masking_utils.bidirectional_mask_function
        and descends_from_library(type(config))
    )
    kwargs.update(allow_is_causal_skip=False, allow_is_bidirectional_skip=skip_full)
    # Tracers cannot follow a LazyMask, nor a branch on the padding's values.
    if (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or (attention_mask is not None and type(attention_mask) is not Tensor)
        or kwargs.get("device", _CPU) not in (_CPU, "cpu")
    ):
        dense = masking_utils.sdpa_mask if as_sdpa else masking_utils.eager_mask
        return dense(*given, **kwargs)

    options = _band(mask_function, kwargs.get("local_size"))
    is_simple = _is_simple(q_offset, kv_offset, attention_mask)
    # A static cache advances its offsets in place, so they are read now.
    first_key = int(kv_offset) if is_simple else 0
    offset = int(q_offset) - first_key if is_simple else None
    if options is None or offset is None:
        mask = masking_utils.sdpa_mask(*given, **kwargs)
        options = {} if mask is None else {"mask": mask}
    else:
        if options and q_length == 1 and not may_skip:
            # The step of a static cache, which may enter a compiled graph: there a changed integer
            # or rule would compile it again.
            options["q_offset"] = torch.tensor(offset, device="cpu")
        else:
            _drop_idle_rules(options, offset, q_length, kv_length)
            if options:
                options["q_offset"] = offset
        if attention_mask is not None:
            _add_padding(options, attention_mask[:batch_size], first_key, kv_length)

    keywords = _keywords_with_bounds()
    if keywords:
        # A static cache is longer than its contents.
        keys = q_length if offset == 0 and options.get("causal") else kv_length
        documents = find_documents(keywords, config, batch_size, q_length, keys, attention_mask)
        if documents is not None:
            keep_apart(options, documents, kv_length)
    if not options and (skip_full or (q_length == 1 and as_sdpa and may_skip)):
        return None
    shape = (batch_size, 1, q_length, kv_length)
    dtype = kwargs.get("dtype", torch.float32)
    return LazyMask(shape, dtype, options, keywords.get("cu_seq_lens_q"))


def _keywords_with_bounds() -> dict[str, Any]:
    """Some models keep the bounds from their layers, and some read their mask: it needs them."""
    for keywords in model_calls():
        if keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None:
            return keywords
    return {}


def _add_padding(options: Options, padding: Any, first_key: int, S: int) -> None:
    if first_key or padding.shape[1] != S:
        padding = masking_utils.prepare_padding_mask(padding, S, first_key)
        padding = padding[:, first_key : first_key + S]
    if not padding.all():
        # A bool mask arrives as the caller's own tensor, who may refill it before backward.
        options["key_mask"] = padding.clone()


def _is_simple(q_offset: int | Tensor, kv_offset: int | Tensor, padding: Tensor | None) -> bool:
    for offset in (q_offset, kv_offset):
        if isinstance(offset, Tensor) and offset.numel() != 1:
            return False
    return padding is None or (padding.ndim == 2 and padding.dtype == torch.bool)


def _band(rule: Callable[..., Any], size: int | None) -> Options | None:
    """Return the options that mean the same as a mask rule, or None if it is not a known one."""
    if rule is masking_utils.causal_mask_function:
        return {"causal": True}
    if rule is masking_utils.bidirectional_mask_function:
        return {}
    if type(size) is int and size > 0:
        if _same(rule, masking_utils.sliding_window_causal_mask_function(size)):
            return {"causal": True, "window": (size - 1, 0)}
        if _same(rule, masking_utils.sliding_window_bidirectional_mask_function(size)):
            return {"window": (size, size)}
    return None


def _same(a: object, b: object) -> bool:
    """Whether two closures run the same code on the same integers."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = [tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (a, b)]
        return a.__code__ is b.__code__ and _same(*cells)
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return type(a) is int and a == b


def _drop_idle_rules(options: Options, offset: int, L: int, S: int) -> None:
    """Remove the rules that hide no key, as for most steps of generation."""
    if "window" in options:
        left, right = options["window"]
        if offset + L - 1 <= left and ("causal" in options or offset + right >= S - 1):
            del options["window"]
    if offset >= S - 1:
        options.pop("causal", None)
