"""`FastattnCache`, and the wrapper through which `generate` takes it by itself."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .._cache import type_name
from ._growing import GrowingLayer, GrowingSlidingLayer
from ._names import PRECISIONS
from ._stored import StoredLayer, StoredSlidingLayer
from ._wrapping import wrap

# Transformers renamed the argument.
_CACHE_NAMES = ("cache", "past_key_values")
_GROWING: dict[type, type] = {
    DynamicLayer: GrowingLayer,
    DynamicSlidingWindowLayer: GrowingSlidingLayer,
}
_STORED: dict[type, type[StoredLayer]] = {
    DynamicLayer: StoredLayer,
    DynamicSlidingWindowLayer: StoredSlidingLayer,
}


class FastattnCache(DynamicCache):
    """A `DynamicCache` whose `update` does not copy what it holds.

    `generate` uses one by itself, when no cache is named. Layers that hold more than keys and
    values, such as those of linear attention, stay Transformers' own.

    Parameters
    ----------
    config : PreTrainedConfig
        The model's configuration.
    dtype : optional
        Any storage type of `fastattn.KVCache`, such as "int8". The default is the model's. With
        one, `layers[i].keys` is a rounded copy, and no gradient reaches the tokens of past calls.

    Examples
    --------
    >>> import torch
    >>> from transformers import LlamaConfig
    >>> from fastattn.transformers import FastattnCache
    >>> cache = FastattnCache(LlamaConfig(num_hidden_layers=1))
    >>> token = torch.ones(1, 2, 1, 8)
    >>> keys, values = cache.update(token, token, 0)
    >>> cache.get_seq_length()
    1
    """

    __module__ = "fastattn.transformers"

    # Whether `generate` chose this cache, and must give way if the model turns out not to suit it.
    _is_stand_in = False

    def __init__(self, config: PreTrainedConfig, *, dtype: Any = None) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's configuration, not {type(config).__name__}")
        super().__init__(config=config)
        storage = None if dtype is None else type_name(dtype)
        self.layers = [
            _STORED[type(layer)].replacing(layer, storage)  # type: ignore[arg-type]
            if storage and type(layer) in _STORED
            else _recast(layer, _GROWING)
            for layer in self.layers
        ]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self._is_stand_in and key_states.dtype != value_states.dtype:
            self._give_way()
        return DynamicCache.update(self, key_states, value_states, layer_idx, *args, **kwargs)

    def _give_way(self) -> None:
        """Become the `DynamicCache` that `generate` had made."""
        originals = {ours: theirs for theirs, ours in _GROWING.items()}
        self.layers = [_recast(copy.copy(layer), originals) for layer in self.layers]
        del self._is_stand_in
        self.__class__ = DynamicCache  # type: ignore[assignment]

    def __copy__(self) -> Self:
        """Return an independent cache."""
        clone = object.__new__(type(self))
        vars(clone).update(vars(self))
        clone.layers = [
            copy.copy(layer)
            if isinstance(layer, GrowingLayer | StoredLayer)
            else copy.deepcopy(layer)
            for layer in self.layers
        ]
        return clone


def _recast(layer: Any, kinds: dict[type, type]) -> Any:
    """Give a layer the class that `kinds` has for its own. Its attributes suit both."""
    layer.__class__ = kinds.get(type(layer), type(layer))
    return layer


def serve_generation() -> None:
    """Have `generate` use a `FastattnCache` wherever it would make a plain `DynamicCache`."""
    wrap(GenerationMixin, "_prepare_cache_for_generation", _prepare_cache)


def _prepare_cache(
    original: Callable[..., Any],
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    was_given = _cache_among(model_kwargs) is not None
    result = original(model, generation_config, model_kwargs, *args, **kwargs)
    cache = _cache_among(model_kwargs)
    if isinstance(cache, EncoderDecoderCache):
        cache = cache.self_attention_cache  # the other is written once
    if (
        not was_given
        and generation_config.cache_implementation is None
        and type(cache) is DynamicCache
        and model.config.get_text_config(decoder=True)._attn_implementation in PRECISIONS
        and any(type(layer) in _GROWING for layer in cache.layers)
        and not _is_compiled(model)
    ):
        cache.__class__, cache._is_stand_in = FastattnCache, True  # type: ignore[attr-defined]
        cache.layers = [_recast(layer, _GROWING) for layer in cache.layers]
    return result


def _cache_among(model_kwargs: dict[str, Any]) -> Any:
    caches = (model_kwargs.get(name) for name in _CACHE_NAMES)
    return next((cache for cache in caches if cache is not None), None)


def _is_compiled(model: torch.nn.Module) -> bool:
    """Whether a model or a part of it is: views that grow would make it compile again and again."""
    return torch.compiler.is_compiling() or any(
        part._compiled_call_impl is not None or hasattr(part.forward, "_torchdynamo_orig_callable")
        for part in model.modules()
    )
