"""Rotary position embeddings, in FlashAttention's two pairings of features."""

from __future__ import annotations

import torch
from torch import Tensor

from ._arguments import Integers, check_floats


def check_tables(cos: Tensor, sin: Tensor, features: int, positions: int) -> None:
    check_floats(("positions", "rotary_dim / 2"), rotary_cos=cos, rotary_sin=sin)
    shape = tuple(cos.shape)
    if sin.shape != shape:
        raise ValueError(f"rotary_sin has shape {tuple(sin.shape)}, but rotary_cos has {shape}")
    if shape[0] < positions or 2 * shape[1] > features:
        raise ValueError(
            f"rotary_cos has shape {shape}, but needs {positions} rows, and may have at most "
            f"{features // 2} columns"
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Integers, interleaved: bool) -> Tensor:
    """Rotate the first features of a (B, n, H, D) tensor whose tokens have (B, n) positions."""
    rows, pairs = torch.from_numpy(positions), cos.shape[1]
    wide = torch.promote_types(x.dtype, torch.float32)
    cos, sin = (table[rows][:, :, None].to(wide) for table in (cos, sin))
    if interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(pairs), slice(pairs, 2 * pairs)
    a, b, rotated = x[..., first], x[..., second], x.clone()
    rotated[..., first] = a * cos - b * sin
    rotated[..., second] = a * sin + b * cos
    return rotated
