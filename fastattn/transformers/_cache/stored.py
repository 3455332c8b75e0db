"""Cache layers in another type than the model's, whose tokens lie in a `fastattn.KVCache`.

`update` gives the model stand-ins, and attention reads their pages in place. Any other code that
looks at those, or at `keys` and `values`, gets copies in the model's type.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..._cache import KVCache
from ...torch._bypass import may_bypass
from ...torch._kernel import Options
from .._deferred import Deferred
from .._running import running
from .store import States, Store


class StoredStates(Deferred):
    """The keys, or the values, of a store's last tokens."""

    store: Store  # a copy of the layer's, which later changes do not reach
    part: int  # 0 for keys, 1 for values

    def _build(self) -> Tensor:
        return self.store.read(-self.shape[2], self.dtype)[self.part]


class StoredLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """A `DynamicLayer` that keeps its tokens in the type `storage`."""

    storage: str
    # The last is the present one. A sliding layer that records its past also keeps the store of
    # each update since the last crop, and with it the pages that later updates let go.
    _stores: tuple[Store, ...] = ()
    # How many of the last tokens are `keys` and `values`: in a sliding layer, not all.
    _held = 0
    # The copies that have been given out or assigned as those two, which then are the truth.
    _opened: list[Any] | None = None
    _form: tuple[int, ...]  # batch, heads, key features, value features
    _types: tuple[torch.dtype, torch.dtype]

    @classmethod
    def replacing(cls, layer: DynamicLayer, storage: str) -> StoredLayer:
        """Return a layer with the settings of a new one of the library's."""
        stored = object.__new__(cls)
        settings = {name: x for name, x in vars(layer).items() if name not in ("keys", "values")}
        vars(stored).update(settings, storage=storage)
        return stored

    @property
    def keys(self) -> Any:
        return self._open()[0]

    @keys.setter
    def keys(self, given: Tensor | None) -> None:
        self._open()[0] = given

    @property
    def values(self) -> Any:
        return self._open()[1]

    @values.setter
    def values(self, given: Tensor | None) -> None:
        self._open()[1] = given

    def _open(self) -> list[Any]:
        if self._opened is None:
            self._opened = list(self._copies()) if self._stores else [None, None]
        return self._opened

    def _copies(self) -> States:
        first, pieces = self._stores[-1].length - self._held, []
        with torch.inference_mode(False):
            for store in self._stores:
                pieces.append(store.read(first, torch.promote_types(*self._types)))
                first = max(first, store.length)
            keys, values = (torch.cat(x, dim=2) for x in zip(*pieces, strict=True))
            return keys.to(self._types[0]), values.to(self._types[1])

    def _close(self) -> None:
        """Take over the changes to `keys` and `values`. Without any, no token is rounded again."""
        if self._opened is None:
            return
        keys, values = self._opened
        if keys is None or values is None or not keys.numel():
            self._stores, self._held = (), 0
        elif not self._stores or not all(map(torch.equal, self._opened, self._copies())):
            self._start(keys, values, self._stores[-1].real() if self._stores else None)
        self._opened = None

    def _start(self, keys: Tensor, values: Tensor, real: Tensor | None) -> None:
        if keys.ndim != 4 or not keys.is_cpu:
            raise ValueError(
                f"a cache of {self.storage} takes keys as (batch, heads, tokens, features), on the "
                f"CPU, not as {tuple(keys.shape)} on {keys.device}"
            )
        B, H, count, D = keys.shape
        window = getattr(self, "sliding_window", None)
        pages = KVCache(
            B, H, D, value_dim=values.shape[-1], dtype=self.storage, sliding_window=window
        )
        store = Store(pages)
        store.append(keys, values, real)
        self._stores, self._held = (store,), count
        self._form, self._types = (B, H, D, values.shape[-1]), (keys.dtype, values.dtype)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> States:
        self._close()
        count, new = key_states.shape[-2], (key_states, value_states)
        before = min(self._held, self.sliding_window - 1) if self.is_sliding else self._held  # type: ignore[attr-defined]
        records = self.is_sliding and getattr(self, "record_past", False)
        if self._stores:
            store = copy.copy(self._stores[-1]) if records else self._stores[-1]
            store.append(*new, running.padding)
            self._stores = (*self._stores, store) if records else (store,)
            self._held += count
        else:
            self._start(*new, running.padding)
            self.device, self.is_initialized = key_states.device, True
        if self.is_sliding:
            self.cumulative_length += count
            if not records:
                self._held = min(self._held, self.sliding_window - 1)  # type: ignore[attr-defined]
        if not before:
            return new  # a prompt need not attend to its own rounded copy
        keys, values = self._stand_ins(before + count)
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            keys = torch.cat([keys[:, :, :before], key_states], dim=2)
            values = torch.cat([values[:, :, :before], value_states], dim=2)
        return keys, values

    def _stand_ins(self, count: int) -> States:
        B, H, *features = self._form
        store = copy.copy(self._stores[-1])
        keys, values = (
            StoredStates.make((B, H, count, features[i]), self._types[i]) for i in (0, 1)
        )
        keys.store, keys.part, values.store, values.part = store, 0, store, 1
        return keys, values

    def get_seq_length(self) -> int:
        if self.is_sliding or self._opened is not None:
            return super().get_seq_length()
        return self._held

    def crop(self, *args: Any, **kwargs: Any) -> None:
        """The library's own method crops tokens without values, and shows which ones stay."""
        self._close()
        if not self._stores:
            return
        self._opened = [torch.empty(1, 1, self._held, 1, device="meta")] * 2
        try:
            super().crop(*args, **kwargs)
            kept = self._opened[0]
        finally:
            self._opened = None
        end = self._stores[-1].length - self._held + kept.storage_offset() + kept.shape[2]
        store = next(store for store in self._stores if store.length >= end)
        store.truncate(end if kept.shape[2] else 0)
        self._stores, self._held = (store,), kept.shape[2]

    def _gather(self, choose: Callable[[Tensor], Tensor]) -> None:
        self._close()
        if self._stores:
            sources = choose(torch.arange(self._form[0], device="cpu")).tolist()
            for store in self._stores:
                store.reorder(sources)
            self._form = (len(sources), *self._form[1:])

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        self._gather(lambda rows: rows.index_select(0, beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._gather(lambda rows: rows.repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._gather(lambda rows: rows[indices])

    def reset(self) -> None:
        self._stores, self._held, self._opened, self.is_initialized = (), 0, None, False
        if self.is_sliding:
            self.cumulative_length = 0

    def __getstate__(self) -> dict[str, Any]:
        opened = self._opened and [x if x is None else x.clone() for x in self._opened]
        return vars(self) | {"_stores": tuple(map(copy.copy, self._stores)), "_opened": opened}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # In pickles of 0.2.0, a store is its pages.
        stores = (Store(x) if isinstance(x, KVCache) else x for x in state["_stores"])
        vars(self).update(state, _stores=tuple(stores))


class StoredSlidingLayer(StoredLayer, DynamicSlidingWindowLayer):  # type: ignore[no-untyped-call]
    """A `DynamicSlidingWindowLayer` that keeps its tokens in the type `storage`."""


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attend_in_place(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor | None:
    """Return attention to a store's own pages, or None if this call needs copies of them."""
    if not (isinstance(k, StoredStates) and isinstance(v, StoredStates)):
        return None
    tensors = [x for x in (q, *options.values()) if isinstance(x, Tensor)]
    if (
        (k.part, v.part, k.store) != (0, 1, v.store)
        or k.given_out is not None
        or v.given_out is not None
        or "dropout" in options
        or not may_bypass(tuple(tensors))
        or (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    ):
        return None
    return k.store.attend(q, k, v, options)
