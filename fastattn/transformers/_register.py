"""Registers the attention and mask functions, and turns away models that would not use them."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import transformers
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.utils import output_capturing

from ._attention import attention
from ._masks import SUPPORTS_SDPA, create_mask

# Models look for "flash", "sdpa" and "flex_attention" in the name, so it must hold none of them.
_NAME = "fastattn"


def register() -> None:
    """Let Transformers models take ``attn_implementation="fastattn"``.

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
        (output_capturing, "_active_collector"),
    ):
        if not hasattr(owner, name):
            raise RuntimeError(
                f"fastattn does not support Transformers {transformers.__version__}: without "
                f"{owner.__name__}.{name} it cannot tell which calls it serves correctly"
            )
    _guard_models()
    AttentionMaskInterface.register(_NAME, create_mask)
    AttentionInterface.register(_NAME, attention)


def _guard_models() -> None:
    """Transformers lets any model take a registered name, and has no hook to refuse one."""
    original = PreTrainedModel.get_correct_attn_implementation
    if hasattr(original, "_guards_fastattn"):
        return

    @functools.wraps(original)
    def guarded(model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
        name = original(model, *args, **kwargs)
        if name == _NAME:
            _admit(model)
        return name

    guarded._guards_fastattn = True  # type: ignore[attr-defined]
    PreTrainedModel.get_correct_attn_implementation = guarded  # type: ignore[method-assign, assignment]


def _admit(model: PreTrainedModel) -> None:
    # Transformers judges a class by the source file that defines it, which says nothing of a
    # subclass in another file or a notebook. So its own classes decide, where the model has any.
    family = [c for c in type(model).__mro__ if issubclass(c, PreTrainedModel)]
    judges = [c for c in family if c.__module__.startswith("transformers.models.")] or family[:1]
    if not all(c._can_set_attn_implementation() for c in judges):
        raise ValueError(
            f'{type(model).__name__} cannot use attn_implementation="fastattn", because its '
            "attention does not go through Transformers' AttentionInterface: "
            "leave attn_implementation unset"
        )
    kind = type(model.config)
    SUPPORTS_SDPA[kind] = SUPPORTS_SDPA.get(kind, True) and bool(model._supports_sdpa)
    if (
        not getattr(model, "_can_record_outputs", None)
        and "output_attentions" in inspect.signature(model.forward).parameters
        and _refuse_empty_attentions not in model._forward_hooks.values()
    ):
        model.register_forward_hook(_refuse_empty_attentions)


def _refuse_empty_attentions(model: PreTrainedModel, inputs: Any, output: Any) -> None:
    """Some models, such as Falcon, collect weights without asking their attention for any."""
    if model.config._attn_implementation == _NAME and isinstance(output, dict | tuple):
        for layers in output.values() if isinstance(output, dict) else output:
            if isinstance(layers, tuple) and layers and all(x is None for x in layers):
                raise ValueError(
                    f"{type(model).__name__} does not pass output_attentions on to its attention: "
                    'use attn_implementation="eager" to get the weights'
                )
