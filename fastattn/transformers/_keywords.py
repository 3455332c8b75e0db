"""Sorts the keyword arguments that a model passes down to every layer.

Transformers does not say where a keyword came from, and some models drop their caller's on the way
down. So the caller's are read from the stack: unlike hooks, it costs nothing until it is asked, and
keeps no state that an interrupt or another thread could leave wrong.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedModel, modeling_flash_attention_utils
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

#: Keywords that do not bear on attention, or only repeat what a mask or the bounds say.
HARMLESS = frozenset(
    {
        "cache_position",
        "deterministic",
        "grid_thw",
        "labels",
        "logits_to_keep",
        "max_length_k",
        "max_length_q",
        "num_items_in_batch",
        "output_hidden_states",
        "output_router_logits",
        "position_ids",
        "return_dict",
        "seq_idx",
        "shift_labels",
        "token_type_ids",
        "use_cache",
    }
)
# Selections of keys, which only kernels that are loaded on demand read.
_SELECTIONS = ("indices", "block_indices")
_ENTRANCES = ("_call_impl", "forward")


def _model_calls() -> Iterator[dict[str, Any]]:
    """Yield the keywords of each running call of a model, from the outermost inward."""
    entrances = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in _ENTRANCES:
            entrances.append(frame)
        frame = frame.f_back
    for frame in reversed(entrances):
        variables = frame.f_locals
        if isinstance(variables.get("self"), PreTrainedModel):
            keywords = variables.get("kwargs")
            yield keywords if isinstance(keywords, dict) else {}


def callers_bounds() -> dict[str, Any]:
    """Return the keywords of the running model's caller, if they hold bounds of documents."""
    for keywords in _model_calls():
        if keywords.get("cu_seq_lens_q") is not None or keywords.get("cu_seq_lens_k") is not None:
            return keywords
    return {}


def check_unknown(module: torch.nn.Module, name: str, has_mask: bool) -> None:
    """Raise ValueError unless attention may ignore the keyword `name`, which is set."""
    if name == "indices" and has_mask:
        return  # the mask holds the same selection
    if _is_read_elsewhere(type(module).__module__, name) or not _may_be_the_callers(name):
        raise ValueError(
            f"{type(module).__name__} passes its attention the argument {name!r}, which fastattn "
            "does not know and so cannot honour: if you gave it to the model, leave it out; "
            'otherwise use attn_implementation="eager"'
        )


def _may_be_the_callers(name: str) -> bool:
    # The compiler has no stack to show, and a checkpoint repeats a call that has already passed.
    if is_dynamo_compiling() or torch._C._current_graph_task_id() != -1:
        return True
    return name in next(_model_calls(), ())


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_read_elsewhere(source: str, name: str) -> bool:
    """Whether a registered attention function reads `name`, or one in the module `source`."""
    if name in _SELECTIONS:
        return True
    functions = [modeling_flash_attention_utils._flash_attention_forward]
    functions += ALL_ATTENTION_FUNCTIONS.values()
    neighbours = vars(sys.modules[source]) if source in sys.modules else {}
    functions += [value for key, value in neighbours.items() if "attention_forward" in key]
    for function in functions:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is not None:
            parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            # A constant is how `kwargs.get(name)` shows.
            if name in parameters or name in code.co_consts:
                return True
    return False
