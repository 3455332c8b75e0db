"""FlashAttention's paged keys and values, ``(blocks, tokens, heads, features)``."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _core
from ..torch._kernel import Options, paged
from ._arguments import Integers


def read_block_table(block_table: Tensor, batch: int) -> Integers:
    """Return a copy, which cannot change between its check and its use."""
    table = np.array(_core.integers("block_table", block_table))
    if table.ndim != 2 or len(table) != batch:
        raise ValueError(f"block_table has shape {table.shape}, but must be ({batch}, blocks)")
    return table


def check_blocks(table: Integers, lengths: Integers, pages: Tensor) -> None:
    """Check the entries that hold each sequence's keys. The others may hold anything."""
    count, size = pages.shape[:2]
    if lengths.max(initial=0) > table.shape[1] * size:
        raise ValueError(
            f"block_table has room for {table.shape[1] * size} keys, but a sequence has "
            f"{lengths.max()}"
        )
    needed = table[np.arange(table.shape[1]) * size < lengths[:, None]]
    if (wrong := needed[(needed < 0) | (needed >= count)]).size:
        raise ValueError(f"block_table holds {wrong[0]}, but there are {count} blocks")


def places(
    table: Integers, sequences: Integers, keys: Integers, size: int
) -> tuple[Tensor, Tensor]:
    """Return the block, and the row in it, of each key of each sequence."""
    blocks, rows = np.divmod(keys, max(size, 1))
    return torch.from_numpy(table[sequences, blocks]), torch.from_numpy(rows)


def attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, table: Integers, lengths: Integers, options: Options
) -> Any:
    """Read the pages in place. There are no gradients."""
    q, k, v = (x.resolve_neg() for x in (q, k, v))
    return paged(q, k, v, table, lengths, options | {"layout": "LHD"})
