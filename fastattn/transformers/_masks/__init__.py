"""Turns the masks of Transformers into options of the kernel, without an L x S array.

| file | job |
|---|---|
| create | The mask function that Transformers calls once in each forward pass |
| rules | The library's mask rules as runs of keys |
| documents | The bounds of packed documents as runs of keys |
| lazy | The tensor that carries those options through a model to its attention |
| compiled | The same under `torch.compile` |
"""
