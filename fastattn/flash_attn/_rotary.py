"""Rotary position embeddings, in FlashAttention's two pairings of features."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import check_floats


def check_tables(features: int, positions: int, **tables: Tensor) -> None:
    """Check the cosines and then the sines, which are given under their arguments' names."""
    check_floats(("positions", "rotary_dim / 2"), **tables)
    (cos_name, cos), (sin_name, sin) = tables.items()
    shape = tuple(cos.shape)
    if sin.shape != shape:
        raise ValueError(f"{sin_name} has shape {tuple(sin.shape)}, but {cos_name} has {shape}")
    if shape[0] < positions or 2 * shape[1] > features:
        raise ValueError(
            f"{cos_name} has shape {shape}, but needs {positions} rows, and may have at most "
            f"{features // 2} columns"
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the first features of a (..., H, D) tensor by each token's (..., pairs) angles."""
    pairs = cos.shape[-1]
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = cos.unsqueeze(-2).to(wide), sin.unsqueeze(-2).to(wide)
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    a, b, rotated = x[..., first].to(wide), x[..., second].to(wide), x.clone()
    rotated[..., first] = a * cos - b * sin
    rotated[..., second] = a * sin + b * cos
    return rotated
