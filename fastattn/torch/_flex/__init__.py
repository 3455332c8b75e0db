"""PyTorch's FlexAttention, with gradients and without a compiler.

| file | its job |
|---|---|
| `_attention`, `_create` | `flex_attention` and `create_block_mask`: their arguments and routes |
| `_trace`, `_graph` | A `mask_mod` or `score_mod` as a graph, and the tensors that it read |
| `_evaluate` | A function of one pair, on blocks of pairs |
| `_blocks`, `_compiled` | A `BlockMask` as a `Mask`: eagerly, and within a compiled graph |
| `_reuse`, `_snapshot` | Whether the last conversion, and a `BlockMask`'s own lists, still hold |
| `_hoist`, `_reach` | The parts of a `score_mod` that are linear in size, as tables |
| `_lower`, `_rules` | The rest, as a program for the kernels |
| `_fused`, `_scores` | Attention with a `score_mod`: in the kernels, or else in PyTorch |
"""

from ._attention import flex_attention
from ._create import create_block_mask

__all__ = ["create_block_mask", "flex_attention"]
