"""Attention layers for inference, which run weights trained in PyTorch with NumPy alone.

In every mask here, True means "keep". In the masks of PyTorch's layers it means "hide".

A layer copies its weights, and computes in float64 if any of them is float64 or an integer and
in float32 otherwise. Inputs are cast to that type.
"""

from ._additive import AdditiveAttention
from ._decoder import DecoderLayer
from ._encoder import EncoderLayer
from ._gates import CBAM, SqueezeExcite
from ._multi_head import MultiHeadAttention
from ._non_local import NonLocalBlock
from ._positions import sinusoidal_positions

__all__ = [
    "CBAM",
    "AdditiveAttention",
    "DecoderLayer",
    "EncoderLayer",
    "MultiHeadAttention",
    "NonLocalBlock",
    "SqueezeExcite",
    "sinusoidal_positions",
]
