"""Masks under `torch.compile`, which can neither make a `LazyMask` nor look inside a rule.

The graph asks the rule about a few rows at a time, and operators of ours keep the answers as the
arrays of a `Mask`. The model gets a dense mask that carries those arrays to attention. Unless the
model reads it, nothing in the graph depends on that mask, and the compiler drops it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ..._mask import Mask
from ..._mask_lines import WORD_BITS
from ...torch._kernel import Options
from ...torch._private import is_making_graph, write_count
from .lazy import LazyMask, as_values
from .rules import Request

# The loop over blocks of rows is unrolled into the graph, so a small mask gets fewer of them.
_FEW_BLOCKS, _MANY_BLOCKS, _MANY_PAIRS = 8, 32, 1 << 24


def mask_in_graph(
    request: Request, padding: Tensor | None, use_vmap: bool, dtype: torch.dtype, documents: Options
) -> Tensor:
    """Return a mask of bools, or the additive one in a float type."""
    B, L, S, position, first_key, rule = request
    options: Options = {}
    is_plain = rule is masking_utils.causal_mask_function
    if is_plain and isinstance(first_key, int):
        options = {"causal": True, "q_offset": position - first_key}
    elif rule is not masking_utils.bidirectional_mask_function or not isinstance(first_key, int):
        rows, words = _ask_in_blocks(request, padding, use_vmap)
        options = {"mask_rows": rows, "mask_words": words, "mask_keys": S}
        padding = None  # the blocks hold it
    if padding is not None:
        padded: Any = masking_utils.prepare_padding_mask(padding, S, first_key)
        options["key_mask"] = padded[:B, first_key : first_key + S].clone()
    mask: Tensor = _carrier(B, L, S, dtype, **options, **documents)
    return mask


def _ask_in_blocks(
    request: Request, padding: Tensor | None, use_vmap: bool
) -> tuple[Tensor, Tensor]:
    L = request.L
    count = _MANY_BLOCKS if request.batch * L * request.S > _MANY_PAIRS else _FEW_BLOCKS
    height = (L + count - 1) // count
    rows, words, used = [], [], []
    # Each block learns its first row from the one before, so that no compiler makes all at once.
    first = torch.zeros((), dtype=torch.int64, device="cpu")
    for _ in range(count):
        block = request.dense_rows(first, height, use_vmap, padding).bool()
        *parts, first = _keep(block, first, L)
        rows.append(parts[0])
        words.append(parts[1])
        used.append(parts[2])
    joined: tuple[Tensor, Tensor] = _join(rows, words, used, L)
    return joined


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _carrier(B: int, L: int, S: int, dtype: torch.dtype, **options: Any) -> Tensor:
    if not is_making_graph():
        return LazyMask((B, 1, L, S), dtype, options, None)
    mask = as_values(options, (B, 1, L, S), dtype)
    if not mask.is_inference():
        mask._fastattn_structure = options, write_count(mask)  # type: ignore[attr-defined]
    return mask


def carried_options(mask: Tensor) -> Options | None:
    """Return the options that a traced mask stands for, unless the model has changed it."""
    options, version = getattr(mask, "_fastattn_structure", (None, None))
    return options if options is not None and write_count(mask) == version else None


def _new_block(block: Tensor, first: Tensor, L: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The compiler needs sizes in advance, so a bit a pair is set aside, and seldom touched."""
    B, _, height, S = block.shape
    rows = first.new_empty(B, 1, height, 3, dtype=torch.int32)
    return (
        rows,
        rows.new_empty(B * height * (S // WORD_BITS + 2)),
        first.new_empty(()),
        first.new_empty(()),
    )


def _keep_block(block: Tensor, first: Tensor, L: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return a block's arrays, how many of the words it uses, and the next block's first row."""
    rows, words, used, following = _new_block(block, first, L)
    entries, held, _ = Mask.from_dense(block.numpy())._parts()
    rows.numpy()[:], words.numpy()[: len(held)] = entries, held
    height = block.shape[2]
    return rows, words, used.fill_(len(held)), following.fill_(min(int(first) + height, L - height))


def _new_mask(
    rows: list[Tensor], words: list[Tensor], used: list[Tensor], L: int
) -> tuple[Tensor, Tensor]:
    return rows[0].new_empty(rows[0].shape[0], 1, L, 3), words[0].new_empty(
        len(words) * words[0].shape[0]
    )


def _join_blocks(
    rows: list[Tensor], words: list[Tensor], used: list[Tensor], L: int
) -> tuple[Tensor, Tensor]:
    all_rows, all_words = _new_mask(rows, words, used, L)
    height, filled = rows[0].shape[2], 0
    for number, count in enumerate(map(int, used)):
        place = all_rows.narrow(2, min(number * height, L - height), height)
        place.copy_(rows[number])[..., 0] += filled  # an entry opens with its offset
        all_words[filled : filled + count] = words[number][:count]
        filled += count
    return all_rows, all_words


_keep = torch.library.custom_op("fastattn::keep_mask_block", _keep_block, mutates_args=())
_keep.register_fake(_new_block)
_join = torch.library.custom_op("fastattn::join_mask_blocks", _join_blocks, mutates_args=())
_join.register_fake(_new_mask)
