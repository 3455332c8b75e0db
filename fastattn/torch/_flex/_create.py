"""`create_block_mask`."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import BlockMask, noop_mask

from ..._mask_builders import as_size, as_sizes
from .. import _private
from .._arguments import flag
from .._bypass import outside_graphs
from . import _compiled, _reuse
from ._blocks import Lists, classify
from ._evaluate import Mod


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Build the `BlockMask` that PyTorch's function of this name does, in bounded memory.

    Parameters
    ----------
    mask_mod : callable
        ``mask_mod(b, h, q_idx, kv_idx)`` returns whether a pair is kept. It is asked about every
        pair, piece by piece.
    B, H : int or None
        The numbers of batch entries and heads. None is 1, which broadcasts.
    Q_LEN, KV_LEN : int
        The numbers of queries and keys.
    device : optional
        By default the CPU. For any other, PyTorch builds the mask.
    BLOCK_SIZE : int or (int, int)
    _compile : bool
        Deprecated in PyTorch, where it saves memory. It changes no result.
    separate_full_blocks, compute_dq_write_order, dq_kv_order : bool
        As in PyTorch.

    Returns
    -------
    torch.nn.attention.flex_attention.BlockMask

    Examples
    --------
    >>> from fastattn.torch import create_block_mask
    >>> create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256).to_dense().tolist()
    [[[[1, 0], [1, 1]]]]
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function, not {type(mask_mod).__name__}")
    if _compile:
        warnings.warn("_compile is deprecated, and not needed", DeprecationWarning, stacklevel=2)
    # Passed on only if they are set, since not every supported PyTorch has them.
    later: dict[str, Any] = {}
    if not flag("separate_full_blocks", separate_full_blocks):
        later["separate_full_blocks"] = False
    dq_kv_order = flag("dq_kv_order", dq_kv_order)
    if flag("compute_dq_write_order", compute_dq_write_order):
        later |= {"compute_dq_write_order": True, "dq_kv_order": dq_kv_order}

    device = torch.device("cpu" if device is None else device)
    arguments = mask_mod, B, H, Q_LEN, KV_LEN
    if device.type == "cpu" and not _compiled.must_stay_in_graph():
        return _create(*arguments, BLOCK_SIZE, later)
    return theirs.create_block_mask(*arguments, device, BLOCK_SIZE, **later)


def _numbers(x: Any) -> Any:
    """PyTorch takes a tensor of one element for an integer."""
    if isinstance(x, Tensor):
        return x.item() if x.numel() == 1 else x.tolist()
    return [_numbers(item) for item in x] if isinstance(x, tuple | list) else x


@outside_graphs
def _create(
    mask_mod: Mod, B: Any, H: Any, L: Any, S: Any, block_size: Any, later: dict[str, Any]
) -> BlockMask:
    B, H, L, S, block_size = _numbers((B, H, L, S, block_size))
    batch, heads = (1 if x is None else as_size(name, x) for name, x in (("B", B), ("H", H)))
    sizes = batch, heads, as_size("Q_LEN", L), as_size("KV_LEN", S)
    tall, wide = as_sizes("BLOCK_SIZE", block_size, 2)
    graph = _reuse.trace(mask_mod if all(sizes) else noop_mask)
    with _private.unwatched():
        partial, full = classify(graph, sizes, (tall, wide))
        kinds = (partial, full) if later.get("separate_full_blocks", True) else (partial | full,)
        lists: list[Any] = [
            torch.from_numpy(x.astype(np.int32)).expand(batch, heads, *x.shape[2:]).contiguous()
            for kind in kinds
            for x in Lists.of_dense(kind)
        ]
        named: Any = {"BLOCK_SIZE": (tall, wide), "mask_mod": mask_mod, "seq_lengths": sizes[2:]}
        mask = BlockMask.from_kv_blocks(*lists, **named)
        if "dq_kv_order" in later:
            _private.add_dq_write_order(mask, later["dq_kv_order"])
        _reuse.note_creation(mask, graph, sizes)
    return mask
