"""Attention over one sequence whose tokens lie on several ranks.

| module | job |
|---|---|
| `_attention` | the call and its checks |
| `_schedule` | which of one rank's queries see which of another's keys |
| `_passes` | the forward and backward passes |
| `_peers` | messages, agreement and failure |
"""

from ._attention import ring_attention

__all__ = ["ring_attention"]
