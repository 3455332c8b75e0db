"""What packed documents need beside attention: positions of their own, and no other way across."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from . import _tables
from ._masks.documents import find_documents, require
from ._running import Bounds

_AS_A_BATCH = "leave out cu_seq_lens_q and cu_seq_lens_k, and give the documents as a padded batch"


def check_packing(model: Any, given: dict[str, Any]) -> None:
    """Raise ValueError if, with these arguments, one document could change another's result."""
    config, tokens = model.config, _tokens(given)
    if config.model_type in _tables.CANNOT_PACK:
        _refuse(model, "its results depend on the whole row")
    if not _runs_the_layers(model):
        return
    if (layer := mixing_layer(model)) is not None:
        _refuse(model, f"its {type(layer).__name__} layers reach across the bounds")
    if "linear_attention" in (getattr(config, "layer_types", None) or ()):
        _refuse(model, "its linear attention reaches across the bounds")
    if tokens is None:
        return

    # These count from the start of the row, whatever the positions say.
    length, chunk = tokens.shape[1], getattr(config, "attention_chunk_size", None)
    if getattr(config, "attn_temperature_tuning", False) and length >= config.floor_scale:
        _refuse(model, f"it scales its queries from a row's token {config.floor_scale} on")
    if chunk and length > chunk and torch.compiler.is_compiling():
        _refuse(model, "when it is compiled, its chunks of attention ignore the bounds")
    if getattr(config, "token_dropout", False) and tokens.ndim == 2:
        reason = "token_dropout scales a row by its share of masked tokens"
        require((tokens != config.mask_token_id).all(), f"{reason}: {_AS_A_BATCH}")


def mixing_layer(model: nn.Module) -> nn.Module | None:
    """Return a layer that mixes neighbouring tokens outside attention, if a model has one."""
    for layer in model.modules():
        is_wide = isinstance(layer, nn.Conv1d) and layer.kernel_size[0] > 1
        if is_wide or isinstance(layer, nn.RNNBase):
            return layer
    return None


def document_positions(model: Any, bounds: Bounds, given: dict[str, Any]) -> Tensor | None:
    """Return the positions that each document would get alone, or None to keep the caller's."""
    tokens, positions = _tokens(given), given.get("position_ids")
    cache = given.get("cache", given.get("past_key_values"))
    if tokens is None or not _runs_the_layers(model):
        return None
    pad = padding_position(model)
    if (positions is not None and pad is None) or (cache is not None and cache.get_seq_length()):
        return None
    B, L = tokens.shape[:2]
    mask = given.get("attention_mask")
    padding = mask.bool() if isinstance(mask, Tensor) and mask.shape == (B, L) else None
    starts, _ = find_documents((bounds[0], bounds[0]), B, L, L, padding)
    real = torch.ones_like(starts, dtype=torch.bool) if padding is None else padding
    if pad is not None and tokens.ndim == 2:
        real = real & (tokens != pad)
    before = real.cumsum(1) - real.long()
    own = before - before.gather(1, starts)
    if pad is None:
        return own
    own = torch.where(real, own + pad + 1, pad)
    # The library's collator counts from 0, where such a model has no position.
    return (
        own if positions is None else torch.where((real & (positions <= pad)).any(), own, positions)
    )


def _tokens(given: dict[str, Any]) -> Tensor | None:
    ids: Tensor | None = given.get("input_ids")
    return given.get("inputs_embeds") if ids is None else ids


def _runs_the_layers(model: Any) -> bool:
    """Whether a model is neither a head nor a holder of parts, which leave the work to another."""
    parts = (getattr(model.config, name, None) for name in model.config.sub_configs)
    return model.base_model is model and not any(hasattr(part, "vocab_size") for part in parts)


def padding_position(model: Any) -> int | None:
    """RoBERTa and its kin keep a position for padding, and count real tokens from the next."""
    table = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    return getattr(table, "padding_idx", None)


def _refuse(model: Any, reason: str) -> NoReturn:
    raise ValueError(
        f"{type(model).__name__} cannot take packed documents, because {reason}: {_AS_A_BATCH}"
    )
