"""Turns away the models whose attention would not reach us.

Transformers lets any model take a registered name, and has no hook to refuse one.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from transformers import PreTrainedConfig, PreTrainedModel

from ..torch._private import forward_hooks
from . import _tables
from ._calls import watch_calls
from ._masks.create import SUPPORTS_SDPA
from ._names import PARTS, PRECISIONS, is_from_library, is_ours
from ._unpadding import SETTING
from ._wrapping import wrap
from .adapters import adapt


def guard_models() -> None:
    """Have every model checked when it is built with one of our names, or switched to one."""
    wrap(PreTrainedModel, "get_correct_attn_implementation", _choose)
    wrap(PreTrainedModel, "set_attn_implementation", _switch)
    wrap(PreTrainedModel, "post_init", _finish)


def _choose(original: Callable[..., str], model: PreTrainedModel, *args: Any, **kwargs: Any) -> str:
    name = original(model, *args, **kwargs)
    # This runs before the parts are built.
    PARTS.update({id(x): x for x in with_subconfigs(model.config) if x is not model.config})
    if name in PRECISIONS:
        admit(model, name)
    return name


def _switch(
    original: Callable[..., None],
    model: PreTrainedModel,
    attn_implementation: Any,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Where Transformers would warn and go on without us, raise, and leave the model as it was."""
    names = [name for name in _requested(attn_implementation) if name in PRECISIONS]
    parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
    if not names:
        original(model, attn_implementation, *args, **kwargs)
        return _end_unpadding(parts)
    configs = [config for part in parts for config in with_subconfigs(part.config)]
    before = [(config, config._attn_implementation) for config in configs]
    # Transformers asks whether a model can be switched before it asks us.
    for part in parts:
        for judge in _judges(part):
            adapt(judge, part)
    try:
        original(model, attn_implementation, *args, **kwargs)
        switched = [part for part in parts if is_ours(part)]
        if not switched or never_reaches_us(model):
            _refuse(type(model), names[0])
        # Transformers asks only the first of the parts that share a configuration.
        for part in switched:
            admit(part, part.config._attn_implementation)
    except BaseException:
        for config, name in before:
            config._attn_implementation_internal = name
        raise
    _end_unpadding(parts)


def _end_unpadding(parts: list[PreTrainedModel]) -> None:
    for part in parts:
        if not is_ours(part):
            vars(part).pop(SETTING, None)


def _finish(
    original: Callable[..., None], model: PreTrainedModel, *args: Any, **kwargs: Any
) -> None:
    original(model, *args, **kwargs)
    if is_ours(model) and id(model.config) not in PARTS and never_reaches_us(model):
        _refuse(type(model), model.config._attn_implementation)


def never_reaches_us(model: PreTrainedModel) -> bool:
    """Transformers passes a whole source file if any one of its layers uses the interface."""
    names = {type(layer).__name__ for layer in model.modules()}
    attentions = {name for name in names if name.endswith("Attention")}
    return bool(attentions) and attentions.issubset(_tables.OWN_ATTENTION)


def _requested(request: Any) -> list[Any]:
    if isinstance(request, dict):
        return [name for part in request.values() for name in _requested(part)]
    return [request]


def with_subconfigs(config: PreTrainedConfig) -> Iterator[PreTrainedConfig]:
    """Yield a configuration, and those within it."""
    yield config
    for key in config.sub_configs:
        if isinstance(subconfig := getattr(config, key, None), PreTrainedConfig):
            yield from with_subconfigs(subconfig)


def _judges(model: PreTrainedModel) -> list[type[PreTrainedModel]]:
    # Transformers judges a class by the source file that defines it, which says nothing of a
    # subclass in another file or a notebook. So its own classes decide, where the model has any.
    family = [kind for kind in type(model).__mro__ if issubclass(kind, PreTrainedModel)]
    return [kind for kind in family if is_from_library(kind)] or family[:1]


def admit(model: PreTrainedModel, name: str, dry_run: bool = False) -> None:
    """Make a model ready for us, or raise ValueError. A dry run only does the latter."""
    for judge in _judges(model):
        if adapt(judge, model):
            continue
        if not judge._can_set_attn_implementation():
            _refuse(type(model), name)
        _close_tables(model, judge, name)
    if dry_run:
        return
    watch_calls(type(model))
    kind = type(model.config)
    SUPPORTS_SDPA[kind] = SUPPORTS_SDPA.get(kind, True) and bool(model._supports_sdpa)
    if (
        not getattr(model, "_can_record_outputs", None)
        and "output_attentions" in inspect.signature(model.forward).parameters
        and _refuse_empty_attentions not in forward_hooks(model)
    ):
        model.register_forward_hook(_refuse_empty_attentions)


def _close_tables(model: PreTrainedModel, judge: type, name: str) -> None:
    """Some models, such as GIT, pick the class of a layer by name from a table of their own."""
    source = sys.modules.get(judge.__module__)
    for title, table in (vars(source) if source else {}).items():
        if title.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
            table.setdefault(name, functools.partial(_refuse, table.get("eager", judge), name))
            if isinstance(table[name], functools.partial):
                layers = tuple(kind for kind in table.values() if isinstance(kind, type))
                if any(isinstance(layer, layers) for layer in own_layers(model)):
                    _refuse(type(model), name)


def own_layers(module: Any) -> Iterator[Any]:
    """Yield what has been built of a model, but for the models within it."""
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield child
            yield from own_layers(child)


def _refuse(kind: type, name: str, /, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f'{kind.__name__} cannot use attn_implementation="{name}", because its attention does not '
        "go through Transformers' AttentionInterface: leave attn_implementation unset, or in a "
        f'model of several parts name the others, as in {{"text_config": "{name}"}}'
    )


def _refuse_empty_attentions(model: PreTrainedModel, inputs: Any, output: Any) -> None:
    """Some models, such as Falcon, collect weights without asking their attention for any.

    Pickled models name this function.
    """
    if is_ours(model) and isinstance(output, dict | tuple):
        for layers in output.values() if isinstance(output, dict) else output:
            if isinstance(layers, tuple) and layers and all(x is None for x in layers):
                raise ValueError(
                    f"{type(model).__name__} does not pass output_attentions on to its attention: "
                    'use attn_implementation="eager" to get the weights'
                )
