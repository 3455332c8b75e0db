"""Tells a model when sentence-transformers will only pool its real tokens."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ._running import running
from ._wrapping import wrap

# The modules that may follow the first Pooling: none of them carries padding to a real token.
_AFTER_POOLING = {"Dense", "Dropout", "LayerNorm", "Normalize", "Pooling"}


class _Watch:
    """Wraps the methods of `SentenceTransformer`, also in a process that unpickles it."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        wrap(kind, "forward", _forward)
        wrap(kind, "encode", _encode)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Watch, (self.kind,)


def watch_pooling(module: nn.Module) -> None:
    """Watch the calls of a module, if it is a `SentenceTransformer`."""
    for kind in type(module).__mro__:
        if _name_in_library(kind) == "SentenceTransformer":
            vars(module)["_fastattn"] = _Watch(kind)


def _name_in_library(kind: type) -> str | None:
    return kind.__name__ if kind.__module__.startswith("sentence_transformers.") else None


def _pooled_model(pipeline: Any) -> nn.Module | None:
    """Return the model whose token states go straight to pooling, and nowhere else."""
    names = [_name_in_library(type(module)) for module in pipeline.children()]
    if names[:2] != ["Transformer", "Pooling"] or not _AFTER_POOLING.issuperset(names[2:]):
        return None
    if type(pipeline).forward is not pipeline._fastattn.kind.forward:
        return None  # a subclass may do anything with them
    model: Any = pipeline[0].auto_model
    return model.get_base_model() if hasattr(model, "get_base_model") else model  # type: ignore[no-any-return]


def _forward(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "_fastattn" not in vars(pipeline) or is_dynamo_compiling() or running.wants_tokens:
        return original(pipeline, *args, **kwargs)
    outer = running.reader
    try:
        running.reader = _pooled_model(pipeline), None
        return original(pipeline, *args, **kwargs)
    finally:
        running.reader = outer


def _encode(original: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = kwargs
    if len(args) > 1:
        given = dict(zip(list(inspect.signature(original).parameters)[1:], args, strict=False))
        given |= kwargs
    outer = running.wants_tokens
    try:
        running.wants_tokens = (
            given.get("output_value", "sentence_embedding") != "sentence_embedding"
        )
        return original(pipeline, *args, **kwargs)
    finally:
        running.wants_tokens = outer
