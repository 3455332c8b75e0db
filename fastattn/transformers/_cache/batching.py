"""Continuous batching, as in `generate_batch`: attention reads the library's pages in place.

The library gathers every request's keys into one tensor, in each layer of each step. For layers of
full attention we let it only write the new ones, and give the model stand-ins for the rest.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from ...torch._dispatch import attend
from ...torch._kernel import Options, paged
from .._deferred import Deferred
from .._names import is_ours
from .._wrapping import wrap

#: What the library passes to each layer of a batch, beside the bounds.
BATCH_KEYWORDS = frozenset(
    {"read_index", "write_index", "logits_indices", "logits_processor_args", "fastattn_window"}
)


class _Layout(NamedTuple):
    """Where the keys of one step lie. It is the same in every layer."""

    read_index: Tensor
    table: Tensor
    lengths: Tensor


class _Gathered(Deferred):
    """The ``(1, H, S, D)`` keys or values of all the requests, gathered only if a model looks."""

    pages: Tensor  # (pages, P, H, D)
    places: _Layout

    @staticmethod
    def __new__(cls: Any, pages: Tensor, places: _Layout) -> _Gathered:
        shape = (1, pages.shape[2], len(places.read_index), pages.shape[3])
        states: _Gathered = cls.make(shape, pages.dtype)
        states.pages, states.places = pages, places
        return states

    def _build(self) -> Tensor:
        return self.pages.flatten(0, 1)[self.places.read_index].transpose(0, 1)[None].contiguous()


def serve_batches() -> None:
    """Let `generate_batch` take our names."""
    manager = continuous_batching.ContinuousBatchingManager
    wrap(manager, "switch_to_cb_friendly_attn", _keep_implementation)
    wrap(continuous_batching.PagedAttentionCache, "update", _update)


def _keep_implementation(
    original: Callable[..., None], manager: Any, model: Any, *args: Any, **kwargs: Any
) -> None:
    if not is_ours(model):
        original(manager, model, *args, **kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _update(
    original: Callable[..., tuple[Tensor, Tensor]],
    cache: Any,
    key_states: Tensor,
    value_states: Tensor,
    layer_idx: int,
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """`kwargs` are the layer's own, which it goes on to pass to attention."""
    if not is_ours(cache):
        return original(cache, key_states, value_states, layer_idx, kwargs)
    allocator = cache.layer_to_allocator[layer_idx]
    kwargs["fastattn_window"] = getattr(allocator, "sliding_window", None)
    indices = kwargs["read_index"]
    read_index = indices[allocator.index]
    if type(allocator).__name__ != "FullAttentionCacheAllocator" or not len(read_index):
        return original(cache, key_states, value_states, layer_idx, kwargs)

    kwargs["read_index"] = [read_index[:0]] * len(indices)  # so it only writes
    original(cache, key_states, value_states, layer_idx, kwargs)
    kwargs["read_index"] = indices
    places = getattr(cache, "_fastattn_layout", None)
    if places is None or places.read_index is not read_index:
        places = _find_pages(read_index, kwargs["cu_seq_lens_k"], allocator.tokens_per_page)
        cache._fastattn_layout = places
    keys, values = allocator.get_cache_for_block_table(layer_idx)
    return _Gathered(keys, places), _Gathered(values, places)


def _find_pages(read_index: Tensor, bounds: Tensor, page_size: int) -> _Layout:
    """`read_index` lists the row of every key, so a page is found by its first."""
    lengths = bounds.diff()
    firsts = bounds[:-1, None] + torch.arange(0, int(lengths.max()), page_size, device="cpu")
    table = read_index[firsts.clamp(max=len(read_index) - 1)] // page_size
    return _Layout(read_index, table, lengths)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_to_batch(
    module: Any, q: Tensor, k: Tensor, v: Tensor, options: Options, keywords: dict[str, Any]
) -> Tensor:
    """Return the ``(1, tokens, H, Dv)`` result for requests that lie end to end."""
    q_bounds, k_bounds = keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"]
    window = keywords.get("fastattn_window")
    if isinstance(k_bounds, dict):  # a layer that borrows another's keys makes no update
        kinds = module.config.layer_types
        k_bounds = k_bounds[kinds[module.layer_idx]]
        slides = kinds[module.layer_idx] == "sliding_attention"
        window = module.config.sliding_window if slides else None
    options.update(causal=True, layout="LHD", cu_seqlens_q=q_bounds)
    if window is not None:
        options["window"] = (window - 1, 0)
    # For a compiled model, the library pads the queries and the keys.
    count, padded = int(q_bounds[-1]), q.shape[2]
    q = q[0, :, :count].transpose(0, 1)
    if isinstance(k, _Gathered) and isinstance(v, _Gathered) and _are_untouched(k, v, options):
        out: Tensor = paged(q.detach(), k.pages, v.pages, k.places.table, k.places.lengths, options)
        out = out.to(q.dtype)
    else:
        k, v = (x[0, :, : int(k_bounds[-1])].transpose(0, 1) for x in (k, v))
        out = attend(q, k, v, {**options, "cu_seqlens_k": k_bounds}, "contiguous")
    if count < padded:
        out = torch.nn.functional.pad(out, (0, 0, 0, 0, 0, padded - count))
    return out[None]


def _are_untouched(k: _Gathered, v: _Gathered, options: Options) -> bool:
    return k.given_out is None and v.given_out is None and "dropout" not in options
