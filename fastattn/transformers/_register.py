"""Registers the attention and mask functions, and turns away models that would not use them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import transformers
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    GenerationMixin,
    PreTrainedModel,
)
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.utils import output_capturing

from ._admission import admit, guard_models
from ._attention import attention
from ._cache.batching import serve_batches
from ._cache.cache import serve_generation
from ._masks.create import create_mask
from ._names import PRECISIONS, is_ours
from ._wrapping import wrap


def register() -> None:
    """Let Transformers models take ``attn_implementation="fastattn"``.

    "fastattn_high" and "fastattn_low" are the same at those values of `precision`. With any of the
    three, `generate` uses a `FastattnCache` when no cache is named.

    A model that cannot be served raises ValueError, when it is built or when it is called.
    Calling this function again does nothing more.

    Raises
    ------
    RuntimeError
        If the installed Transformers lacks a private name that the integration relies on.

    Examples
    --------
    >>> import torch
    >>> from transformers import AutoModel, LlamaConfig
    >>> import fastattn.transformers
    >>> fastattn.transformers.register()
    >>> config = LlamaConfig(
    ...     vocab_size=10, hidden_size=64, intermediate_size=64, num_hidden_layers=1
    ... )
    >>> model = AutoModel.from_config(config, attn_implementation="fastattn")
    >>> model(torch.tensor([[1, 2, 3]])).last_hidden_state.shape
    torch.Size([1, 3, 64])
    """
    for owner, name in (
        (PreTrainedModel, "get_correct_attn_implementation"),
        (PreTrainedModel, "_can_set_attn_implementation"),
        (GenerationMixin, "_prepare_cache_for_generation"),
        (ContinuousBatchingManager, "switch_to_cb_friendly_attn"),
        (output_capturing, "_active_collector"),
    ):
        if not hasattr(owner, name):
            raise RuntimeError(
                f"fastattn does not support Transformers {transformers.__version__}: without "
                f"{owner.__name__}.{name} it cannot tell which calls it serves correctly"
            )
    guard_models()
    wrap(PreTrainedModel, "__getstate__", _save)
    wrap(PreTrainedModel, "__setstate__", _load)
    serve_generation()
    serve_batches()
    for name, precision in PRECISIONS.items():
        AttentionMaskInterface.register(name, create_mask)
        AttentionInterface.register(
            name, functools.partial(attention, fastattn_precision=precision)
        )


register.__module__ = "fastattn.transformers"  # Pickled models name it.


class _Registration:
    """Calls `register` in the process that unpickles it.

    Transformers makes no mask for a name that it does not know, so MPNet would attend to padding.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return register, ()

    def __deepcopy__(self, memo: object) -> _Registration:
        return self


def _save(original: Callable[..., Any], model: PreTrainedModel) -> Any:
    state = original(model)
    return state | {"_fastattn": _Registration()} if is_ours(model) else state


def _load(original: Callable[..., None], model: PreTrainedModel, state: Any) -> None:
    original(model, state)
    if "_fastattn" in state:
        del model._fastattn
        admit(model, model.config._attn_implementation)
