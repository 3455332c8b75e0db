"""Watches each call of a model that uses us.

Transformers tells the mask and attention functions nothing of the call that they serve, and many
models drop their caller's keywords on the way down. So `forward` is wrapped: a hook would miss the
programs that call it by name, as sentence-transformers and PEFT do.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedModel

from ._masks.documents import read_bounds
from ._names import PARTS, is_from_library, is_ours, is_tower
from ._packing import check_packing, document_positions
from ._running import Bounds, count, has_caused, running
from ._unpadding import SETTING, pooled_positions, run_unpadded
from ._wrapping import wrap


class _Forward(NamedTuple):
    """What is known of one class's `forward`."""

    parameters: tuple[str, ...]
    is_librarys: bool
    #: Whether it is a head of the library's that reads one position in each row, or their mean.
    pools: bool


def watch_calls(kind: type[PreTrainedModel]) -> None:
    """Wrap the `forward` of a class, and those of its bases. Other implementations pass through."""
    for base in kind.__mro__:
        method = vars(base).get("forward")
        if inspect.isfunction(method) and not issubclass(PreTrainedModel, base):
            parameters = tuple(inspect.signature(method).parameters)[1:]
            is_librarys = base.__module__.startswith("transformers.")
            pools = base.__name__.endswith(("ForSequenceClassification", "ForMultipleChoice"))
            forward = _Forward(parameters, is_librarys, is_librarys and pools)
            wrap(base, "forward", functools.partial(_call, forward))


def _call(
    forward: _Forward, original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any
) -> Any:
    if not is_ours(model):
        return original(model, *args, **kwargs)
    if SETTING in vars(model) and forward.is_librarys and not is_dynamo_compiling():
        given = dict(zip(forward.parameters, args, strict=False)) | kwargs
        if forward.pools:
            return _call_classifier(forward, original, model, given, args, kwargs)
        run = functools.partial(_run, forward, original, model, ())
        if (result := run_unpadded(run, model, given, forward.parameters)) is not None:
            return result
    bounds = _bounds_for(model, kwargs)
    if bounds is not None and forward.is_librarys:
        args, kwargs = _pack(model, forward.parameters, bounds, args, kwargs)
    return _run(forward, original, model, args, kwargs, bounds)


def _call_classifier(
    forward: _Forward,
    original: Callable[..., Any],
    model: Any,
    given: dict[str, Any],
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    outer = running.reader
    try:
        running.reader = model.base_model, pooled_positions(model, given)
        return _call(forward._replace(pools=False), original, model, *args, **kwargs)
    finally:
        running.reader = outer


def _run(
    forward: _Forward,
    original: Callable[..., Any],
    model: Any,
    args: Any,
    kwargs: dict[str, Any],
    bounds: Bounds | None,
) -> Any:
    outer, is_outermost = running.packed, not is_dynamo_compiling() and running.keywords is None
    attentions, uses = count("attention"), count("bounds")
    try:
        running.packed = (model, bounds) if bounds is not None and forward.is_librarys else None
        if is_outermost:
            running.keywords = kwargs
        result = original(model, *args, **kwargs)
    finally:
        running.packed = outer
        if is_outermost:
            running.keywords = running.padding = None

    kind = type(model)
    # A `forward` that names the bounds may have a use of its own for them.
    takes_bounds = "cu_seq_lens_q" in forward.parameters
    if bounds is not None and not takes_bounds and not has_caused(kind, "bounds", uses):
        raise ValueError(
            f"{kind.__name__} does not pass cu_seq_lens_q on to its attention, so packed "
            "documents would see each other: pass it on, or give them as a batch"
        )
    if is_outermost and not forward.is_librarys and not has_caused(kind, "attention", attentions):
        _refuse_own_attention(model)
    return result


def _bounds_for(model: Any, keywords: dict[str, Any]) -> Bounds | None:
    """Return the bounds that a model was given, or that the library's head around it dropped."""
    bounds = read_bounds(keywords, model.config)
    if bounds is not None or running.packed is None or is_tower(model.config):
        return bounds
    head, bounds = running.packed
    is_its_text = type(model.config.get_text_config()) is type(head.config.get_text_config())
    return bounds if is_its_text and any(part is model for part in head.modules()) else None


def _pack(
    model: Any, names: tuple[str, ...], bounds: Bounds, args: Any, kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the arguments with which each document is as if alone, or raise ValueError."""
    given = dict(zip(names, args, strict=False)) | kwargs
    check_packing(model, given)
    positions = document_positions(model, bounds, given) if "position_ids" in names else None
    if positions is None:
        return args, kwargs
    at = names.index("position_ids")
    if at < len(args):
        return (*args[:at], positions, *args[at + 1 :]), kwargs
    return args, kwargs | {"position_ids": positions}


def _refuse_own_attention(model: Any) -> None:
    """Raise if someone's model, whose call never reached us, has attention layers of its own."""
    kinds = (type(layer) for layer in model.modules())
    has_own = any(x.__name__.endswith("Attention") and not is_from_library(x) for x in kinds)
    if has_own and id(model.config) not in PARTS:
        raise ValueError(
            f"{type(model).__name__} ran without calling fastattn, because its attention does not "
            "go through Transformers' AttentionInterface: leave attn_implementation unset"
        )
