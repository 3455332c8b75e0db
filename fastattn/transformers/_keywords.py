"""Sorts the keyword arguments that a model passes down to every layer."""

from __future__ import annotations

import functools
import inspect
import sys
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..torch._private import assume_constant_result, is_in_backward
from . import _tables
from ._running import running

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


def check_unknown(module: torch.nn.Module, name: str, has_mask: bool) -> None:
    """Raise ValueError unless attention may ignore the keyword `name`, which is set."""
    if name == "indices" and has_mask:
        return  # the mask holds the same selection
    if not _may_be_the_callers(name) or _is_read_elsewhere(type(module).__module__, name):
        raise ValueError(
            f"{type(module).__name__} passes its attention the argument {name!r}, which fastattn "
            "does not know and so cannot honour: if you gave it to the model, leave it out; "
            'otherwise use attn_implementation="eager"'
        )


def _may_be_the_callers(name: str) -> bool:
    # A compiled call keeps no keywords, and a checkpoint repeats a call that has already passed.
    return is_dynamo_compiling() or is_in_backward() or name in (running.keywords or ())


@assume_constant_result
def _is_read_elsewhere(source: str, name: str) -> bool:
    """Whether another attention function reads `name`, or the one in the module `source` may."""
    if name in _SELECTIONS or name in _tables.KEYWORDS:
        return True
    neighbours = vars(sys.modules[source]) if source in sys.modules else {}
    functions = [x for title, x in neighbours.items() if "attention_forward" in title]
    return any(
        inspect.isfunction(x) and not x.__module__.startswith("transformers.") and _names(x, name)
        for x in (*functions, *ALL_ATTENTION_FUNCTIONS.values())
    )


@functools.cache
def _names(function: Any, name: str) -> bool:
    """Whether a function that the table cannot know takes `name`, or may look it up."""
    if name in inspect.signature(function).parameters:
        return True
    try:
        text = inspect.getsource(function)
    except OSError:
        return True
    return f'"{name}"' in text or f"'{name}'" in text
