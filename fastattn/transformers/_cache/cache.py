"""`FastattnCache`, and the wrapper through which `generate` takes it by itself."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, GenerationMixin, PreTrainedConfig
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ..._cache import type_name
from ...torch._private import is_compiled
from .._names import PRECISIONS
from .._wrapping import wrap
from .growing import Buffers, compact_copy
from .stored import StoredLayer, StoredSlidingLayer

# The layers that hold nothing but keys and values, and what stands for each in another type.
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

    def __init__(self, config: PreTrainedConfig, *, dtype: Any = None) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(f"config must be a model's configuration, not {type(config).__name__}")
        super().__init__(config=config)
        self._buffers: dict[int, Buffers] = {}
        if dtype is not None:
            storage = type_name(dtype)
            self.layers = [
                _STORED[type(x)].replacing(x, storage) if type(x) in _STORED else x  # type: ignore[arg-type]
                for x in self.layers
            ]

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if type(layer) not in _STORED or torch.compiler.is_dynamo_compiling():
            return DynamicCache.update(self, key_states, value_states, layer_idx, *args, **kwargs)
        if layer_idx not in self._buffers:
            self._buffers[layer_idx] = Buffers()
        return self._buffers[layer_idx].update(layer, key_states, value_states)

    def reorder_cache(self, beam_idx: torch.LongTensor) -> None:
        for number, layer in enumerate(self.layers):
            if number in self._buffers and type(layer) in _STORED:
                self._buffers[number].reorder(layer, beam_idx)
            else:
                layer.reorder_cache(beam_idx)

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self._buffers = {}

    def __getstate__(self) -> dict[str, Any]:
        copies = {id(x): compact_copy(x) for x in self.layers if type(x) in _STORED}
        layers = [copies.get(id(x)) or _redirected(x, copies) for x in self.layers]
        return vars(self) | {"layers": layers, "_buffers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _buffers={})
        vars(self).pop("_is_stand_in", None)  # of 0.2.0

    def __copy__(self) -> Self:
        """Return an independent cache."""
        clone = object.__new__(type(self))
        clone.__setstate__(self.__getstate__())
        return clone


def _redirected(layer: Any, copies: dict[int, Any]) -> Any:
    """Copy a layer of another kind. It may refer to others, as Dory's readers do."""
    if isinstance(layer, StoredLayer):
        return copy.copy(layer)
    return copy.deepcopy(layer, copies)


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
    was_given = model_kwargs.get("cache") is not None
    result = original(model, generation_config, model_kwargs, *args, **kwargs)
    whole = model_kwargs.get("cache")
    # The cache of cross-attention is written once.
    made = whole.self_attention_cache if isinstance(whole, EncoderDecoderCache) else whole
    config = model.config.get_text_config(decoder=True)
    if (
        not was_given
        and generation_config.cache_implementation is None
        and type(made) is DynamicCache
        and config._attn_implementation in PRECISIONS
        and any(type(layer) in _STORED for layer in made.layers)
        and not torch.is_autocast_enabled("cpu")  # where keys and values differ in type
        and not _is_compiled(model)
    ):
        cache = FastattnCache(config)
        vars(cache).update(vars(made))  # `generate` may have told it to record its past
        if isinstance(whole, EncoderDecoderCache):
            whole.self_attention_cache = cache
        else:
            model_kwargs["cache"] = cache
    return result


def _is_compiled(model: torch.nn.Module) -> bool:
    """Whether a model or a part of it is: views that grow would make it compile again and again."""
    return torch.compiler.is_compiling() or any(map(is_compiled, model.modules()))
