"""`enable`: one call that switches whatever can be switched, and unpads it."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel

from .._types import Precision
from ..torch._private import has_fast_products
from ._admission import admit, never_reaches_us, own_layers, with_subconfigs
from ._names import PRECISIONS, is_from_library
from ._register import register
from ._sentences import watch_pooling
from ._unpadding import FAMILIES, SETTING, can_unpad

_Model = TypeVar("_Model")
#: The models that share one configuration, and so one implementation. The outermost is first.
_Part = list[PreTrainedModel]

_LOG = logging.getLogger("fastattn.transformers")


def enable(model: _Model, precision: Precision = "highest", unpad: bool | None = None) -> _Model:
    """Switch every part of a model that fastattn can serve, and return the model.

    Other parts stay as they were, and one log line names both kinds. Switching to another
    implementation ends all of it.

    Parameters
    ----------
    model : Module or Pipeline
        A Transformers model or pipeline, or any module that holds some: a `SentenceTransformer`,
        a `CrossEncoder`, a PEFT model.
    precision : {"highest", "high", "low"}
        As in `fastattn.attention`. A call that needs gradients is exact.
    unpad : bool, optional
        Whether the layers skip a batch's padding. By default they do wherever nothing reads it:
        under a sequence classifier, or sentence-transformers' pooling. With True they do under any
        head or none, and hidden states at padding are zeros. A call that asks for attention
        weights or a cache always runs padded, and an unpadded one returns no cache.

    Raises
    ------
    ValueError
        If no part can be served, or `unpad` is True and one cannot be unpadded. The model is then
        as it was.

    Examples
    --------
    >>> import torch
    >>> from transformers import BertConfig, BertForSequenceClassification
    >>> import fastattn.transformers
    >>> config = BertConfig(vocab_size=9, hidden_size=24, intermediate_size=8, num_hidden_layers=1)
    >>> model = fastattn.transformers.enable(BertForSequenceClassification(config))
    >>> tokens = torch.tensor([[1, 2, 3], [4, 0, 0]])
    >>> model(tokens, attention_mask=tokens != 0).logits.shape
    torch.Size([2, 2])
    """
    name = _implementation(precision)
    if unpad is not None and not isinstance(unpad, bool):
        raise TypeError(f"unpad must be None, True or False, not {unpad!r}")
    root = model if isinstance(model, nn.Module) else getattr(model, "model", None)
    if not isinstance(root, nn.Module):
        raise TypeError(f"model must be a torch module or a pipeline, not {type(model).__name__}")
    register()

    parts = _parts(root)
    attending = [part for part in parts if _has_attention(part)]
    served = [part for part in attending if _can_serve(part, name)]
    left = [part for part in attending if part not in served]
    if not served:
        raise ValueError(_nothing_served(root, left))
    if unpad and (stuck := [part for part in served if not any(map(can_unpad, part))]):
        raise ValueError(
            f"unpad=True cannot be honoured for {_names(stuck)}: leave unpad unset. The types that "
            f"can be unpadded are {', '.join(FAMILIES)}, with no convolution or chunked layers"
        )

    if not any(part[0].config._attn_implementation in PRECISIONS for part in served):
        _warn_of_slow_types(served)
    holders = [part for part in parts if part not in attending and _can_serve(part, name)]
    owned = {id(part[0].config) for part in parts}
    for part in served + holders:
        for config in with_subconfigs(part[0].config):
            if config is part[0].config or id(config) not in owned:
                config._attn_implementation_internal = name
        for member in part:
            admit(member, name)
            vars(member).pop(SETTING, None)
            if unpad is not False and any(map(can_unpad, part)):
                vars(member)[SETTING] = unpad
    for module in root.modules():
        watch_pooling(module)
    level = logging.WARNING if left else logging.INFO
    _LOG.log(level, "fastattn serves %s; left as it was: %s", _names(served), _names(left))
    return model


def _implementation(precision: object) -> str:
    for name, known in PRECISIONS.items():
        if isinstance(precision, str) and precision == known:
            return name
    kind = ValueError if isinstance(precision, str) else TypeError
    raise kind(f'precision must be "highest", "high" or "low", not {precision!r}')


def _parts(root: nn.Module) -> list[_Part]:
    by_config: dict[int, _Part] = {}
    for module in root.modules():
        if isinstance(module, PreTrainedModel):
            by_config.setdefault(id(module.config), []).append(module)
    return list(by_config.values())


def _layers(part: _Part) -> Iterator[nn.Module]:
    for member in part:
        yield from own_layers(member)


def _has_attention(part: _Part) -> bool:
    """Someone's own model may call its layers anything, unless it only holds other models."""
    if any("Attention" in type(layer).__name__ for layer in _layers(part)):
        return True
    return not is_from_library(type(part[0])) and len(_parts(part[0])) == len(part) == 1


def _can_serve(part: _Part, name: str) -> bool:
    devices = {x.device.type for layer in _layers(part) for x in layer.parameters(recurse=False)}
    if not devices <= {"cpu", "meta"} or never_reaches_us(part[0]):
        return False
    try:
        for member in part:
            admit(member, name, dry_run=True)
    except ValueError:
        return False
    return True


def _names(parts: list[_Part]) -> str:
    return ", ".join(dict.fromkeys(type(part[0]).__name__ for part in parts)) or "nothing"


def _nothing_served(root: nn.Module, left: list[_Part]) -> str:
    reason = "it holds no Transformers model with attention"
    if left:
        reason = (
            f"the attention of {_names(left)} does not go through Transformers' "
            "AttentionInterface, or is not on the CPU"
        )
    calls_pytorch = any(part[0].config._attn_implementation == "sdpa" for part in left) or any(
        isinstance(layer, nn.MultiheadAttention) for layer in root.modules()
    )
    advice = ""
    if calls_pytorch or not _parts(root):
        advice = ". fastattn.torch.patch() serves any code that calls PyTorch's own attention"
    return f"fastattn can serve no part of this model, {type(root).__name__}: {reason}{advice}"


def _warn_of_slow_types(parts: list[_Part]) -> None:
    for dtype in (torch.bfloat16, torch.float16):
        if any(part[0].dtype == dtype for part in parts) and not has_fast_products(dtype):
            warnings.warn(
                f"the weights are {dtype}, for which PyTorch has no fast matrix products on this "
                "CPU, so prompts take several times as long: load them with dtype=torch.float32",
                stacklevel=3,
            )
            return
