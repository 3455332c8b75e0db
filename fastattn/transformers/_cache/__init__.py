"""Where keys and values lie during generation.

| file | job |
|---|---|
| cache | `FastattnCache`, and how `generate` comes to use it |
| growing | Tokens in the model's own type, in buffers with room to grow |
| stored, store | Tokens in another type: the layers, and their pages |
| batching | The library's own pages, in `generate_batch` |
"""
