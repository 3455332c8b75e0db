"""Runs a padded batch on its real tokens alone, as one row of packed documents.

    input_ids       a a a . .        the model gets   a a a b c c c c    each at its own position
                    b . . . .        and bounds       0     3 4       8
                    . c c c c

The model's own `forward` does the work, and its results are put back in the batch's shape. A row
keeps the padding between its real tokens, still masked, so no distance within it changes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..torch._private import are_func_transforms_active, forward_pre_hooks, is_jit_tracing
from ._packing import mixing_layer, padding_position
from ._running import Bounds, running

#: The attribute of an enabled model that holds its `unpad`: None or True.
SETTING = "_fastattn_unpad"

#: The model types that can be unpadded, and the token that their classifiers read.
FAMILIES = {
    "bert": "first",
    "camembert": "first",
    "deberta-v2": "first",
    "distilbert": "first",
    "electra": "first",
    "modernbert": "first",
    "mpnet": "first",
    "roberta": "first",
    "xlm-roberta": "first",
    "llama": "last",
    "mistral": "last",
    "qwen2": "last",
    "qwen3": "last",
}
# With any of these a call needs its batch's shape, or is packed already.
_KEEP_PADDING = (
    "cache",
    "past_key_values",
    "encoder_hidden_states",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
)

#: Calls a model's `forward` with these keywords, and with these bounds in its masks.
Run = Callable[[dict[str, Any], Bounds | None], Any]


def can_unpad(model: Any) -> bool:
    """Whether a model is one of `FAMILIES` with no head, and treats each token as those do."""
    config = model.config
    return (
        config.model_type in FAMILIES
        and model.base_model is model
        and type(model).forward.__module__.startswith("transformers.models.")
        and not getattr(config, "chunk_size_feed_forward", 0)  # which must divide the length
        and mixing_layer(model) is None
    )


def pooled_positions(head: Any, given: dict[str, Any]) -> Tensor | int:
    """Return the position in each row that a classifier will read."""
    if FAMILIES.get(head.config.model_type) != "last":
        return 0
    ids, pad = given.get("input_ids"), head.config.pad_token_id
    if ids is None or pad is None:
        return -1
    return (torch.arange(ids.shape[-1], device=ids.device) * (ids != pad)).argmax(-1)  # type: ignore[no-any-return]


def run_unpadded(run: Run, model: Any, given: dict[str, Any], names: tuple[str, ...]) -> Any:
    """Return the result of a call with the arguments `given`, or None if it must run padded."""
    is_forced = vars(model)[SETTING]
    reader, pooled = running.reader or (None, None)
    if reader is not model:
        pooled = None
    mask = given.get("attention_mask")
    if not (is_forced or reader is model) or not _has_padding(mask):
        return None
    if not _is_plain_call(model, given, is_forced):
        return None
    real = given["attention_mask"] != 0
    kept = _tokens_to_run(model, real, pooled, is_forced, given.get("position_ids"))
    if (kept.all() and not is_forced) or _has_adapters_by_row(model):
        return None

    places = kept.flatten().nonzero()[:, 0]
    ends = nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))
    output = run(_packed(model, given, names, places), (ends, ends) if len(kept) > 1 else None)

    def spread(x: Tensor) -> Tensor:
        rows = x.new_zeros(kept.numel(), x.shape[-1]).index_copy_(0, places, x[0])
        return rows.view(*kept.shape, -1)

    states = spread(output.last_hidden_state)
    if output.get("pooler_output") is not None:
        output.pooler_output = model.pooler(states)
    if output.get("hidden_states") is not None:
        hidden = output.hidden_states
        output.hidden_states = tuple(x if x is None else _only(spread(x), real) for x in hidden)
    has_more = is_forced and pooled is None and not torch.equal(kept, real)
    output.last_hidden_state = _only(states, real) if has_more else states
    return output if _flag(model, given, "return_dict") else output.to_tuple()


def _flag(model: Any, given: dict[str, Any], name: str) -> Any:
    return getattr(model.config, name, None) if given.get(name) is None else given[name]


def _only(states: Tensor, real: Tensor) -> Tensor:
    return states.masked_fill(~real[..., None], 0)


def _has_padding(mask: object) -> bool:
    if type(mask) is not Tensor or mask.ndim != 2 or not mask.is_cpu:
        return False
    # A graph would hold this batch's lengths.
    is_traced = torch.compiler.is_compiling() or is_jit_tracing() or are_func_transforms_active()
    return not is_traced and not mask.all()


def _is_plain_call(model: Any, given: dict[str, Any], is_forced: bool) -> bool:
    """Whether a call asks for nothing that needs the padding."""
    mask, ids, embeds = given["attention_mask"], given.get("input_ids"), given.get("inputs_embeds")
    tokens = embeds if ids is None else ids if embeds is None else None
    states = _flag(model, given, "output_hidden_states")  # which may be the index 0
    return (
        isinstance(tokens, Tensor)
        and tokens.shape[: 2 if ids is None else None] == mask.shape
        and can_unpad(model)
        and all(given.get(name) is None for name in _KEEP_PADDING)
        and not given.get("use_cache")
        and not _flag(model, given, "output_attentions")
        and (is_forced or states is None or states is False)
    )


def _has_adapters_by_row(model: nn.Module) -> bool:
    """PEFT's `adapter_names` and activated LoRA tell each layer, by a hook, what each row needs."""
    return "peft" in sys.modules and any(
        getattr(hook, "func", hook).__module__.startswith("peft.")
        for layer in model.modules()
        for hook in forward_pre_hooks(layer)
    )


def _tokens_to_run(
    model: Any, real: Tensor, pooled: Tensor | int | None, is_forced: bool, positions: Tensor | None
) -> Tensor:
    """Return each row from its first real token to its last, or whole if its padding is read."""
    counts = real.cumsum(1)
    rows = torch.arange(len(real), device="cpu")
    is_whole = (counts[:, -1] == 0) & (not is_forced or not real.any())
    if pooled is not None:
        is_whole |= ~real[rows, pooled]
    if getattr(model, "pooler", None) is not None:
        is_whole |= ~real[:, 0]
    kinds = str(getattr(model.config, "rope_parameters", ""))
    if "dynamic" in kinds or "longrope" in kinds:  # whose rotations follow the highest position
        is_whole[0 if positions is None else positions.amax(-1).argmax()] = True
    return real | ((counts > 0) & (counts < counts[:, -1:])) | is_whole[:, None]


def _packed(
    model: Any, given: dict[str, Any], names: tuple[str, ...], places: Tensor
) -> dict[str, Any]:
    """Return the arguments for the tokens at `places`, which count through the rows."""
    mask, ids = given["attention_mask"], given.get("input_ids")
    # Hooks on the word embeddings, such as those that add noise, still see the batch.
    embeds = given["inputs_embeds"] if ids is None else model.get_input_embeddings()(ids)
    by_token = {"attention_mask": mask, "position_ids": given.get("position_ids")}
    if by_token["position_ids"] is None:
        by_token["position_ids"] = _default_positions(model, ids, mask.shape[1])
    if "token_type_ids" in names:  # whose default is no longer than the table of positions
        types = given.get("token_type_ids")
        by_token["token_type_ids"] = places.new_zeros(()) if types is None else types
    packed = {name: x.expand(mask.shape).flatten()[places][None] for name, x in by_token.items()}
    packed |= {
        "input_ids": None,
        "inputs_embeds": embeds.flatten(0, 1).index_select(0, places)[None],
    }
    no_cache = {"use_cache": False} if "use_cache" in names else {}
    return given | packed | no_cache | {"return_dict": True}


def _default_positions(model: Any, ids: Tensor | None, length: int) -> Tensor:
    positions, pad = torch.arange(length, device="cpu"), padding_position(model)
    if pad is None:
        return positions
    return positions + pad + 1 if ids is None else (ids != pad).cumsum(1) * (ids != pad) + pad
