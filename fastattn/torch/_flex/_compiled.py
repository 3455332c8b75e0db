"""For a graph that may not break, as with ``fullgraph=True``. The compiler traces the functions."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ..._mask import Mask
from ..._mask_lines import WORD_BITS
from .. import _private
from . import _blocks, _reuse
from ._blocks import Sizes
from ._evaluate import kept_pairs

_STEP_PAIRS = 1 << 26  # large, since the graph has a copy of the code for each step


def must_stay_in_graph() -> bool:
    """Tell whether a compiler is at work, and would not let a call run outside its graph."""
    if torch.compiler.is_dynamo_compiling():
        return not _private.may_break_graph()
    return torch.compiler.is_exporting()


def _listed(counts: Tensor, columns: Tensor, sizes: Sizes, grid: tuple[int, int]) -> Tensor:
    counts, columns = _blocks.as_4d(counts, columns, sizes, grid[0])
    is_used = torch.arange(columns.shape[-1]) < counts[..., None]
    places = torch.where(is_used, columns.long().clamp(0, grid[1]), grid[1])
    return is_used.new_zeros(*counts.shape, grid[1] + 1).scatter(-1, places, True)


def _only_save_time(given: BlockMask) -> Tensor:
    """Return a bool: whether the lists were made from `mask_mod`, and so may be out of date."""
    pairs = list(zip(_blocks.lists_of(given), _reuse.lists_made_from_rule(given), strict=False))
    if not pairs or any(now is None or now.shape != then.shape for now, then in pairs):
        return torch.zeros((), dtype=torch.bool)
    return torch.stack([(now == then).all() for now, then in pairs]).all()


def as_mask(given: BlockMask, sizes: Sizes) -> Mask:
    """Convert with tensor operations of fixed shapes alone, to a bit for each pair."""
    B, H, L, S = sizes
    mask_mod, block, tensors = given.mask_mod, given.BLOCK_SIZE, _blocks.lists_of(given)
    grid = _blocks.grid(sizes, block)
    rule_decides = _only_save_time(given)
    partial = _listed(tensors[0], tensors[1], sizes, grid) | rule_decides
    full = None
    if tensors[2] is not None:
        full = _listed(tensors[2], tensors[3], sizes, grid) & ~rule_decides
    width = -(-S // WORD_BITS)
    keys = torch.arange(width * WORD_BITS).clamp(max=S - 1)
    matrices = torch.arange(B * H)
    step = max(_STEP_PAIRS // (B * H * S), 1)
    words = []
    for first in range(0, L, step):
        queries = torch.arange(first, min(first + step, L))
        i, j = queries.expand(B * H, -1), keys.expand(B * H, -1)
        kept = kept_pairs(mask_mod, matrices // H, matrices % H, i, j).reshape(
            B, H, len(queries), -1
        )
        row, column = queries[:, None] // block[0], keys // block[1]
        kept = kept & partial[:, :, row, column]
        if full is not None:
            kept = kept | full[:, :, row, column]
        bits = kept.reshape(B, H, -1, width, WORD_BITS).int() << torch.arange(WORD_BITS).int()
        words.append(bits.sum(-1, dtype=torch.int32))
    offsets = torch.arange(B * H * L, dtype=torch.int32).reshape(B, H, L) * width
    rows = torch.stack([offsets, torch.full_like(offsets, -width), torch.zeros_like(offsets)], -1)
    return Mask._from_parts(rows, torch.cat(words, 2).flatten(), sizes)
