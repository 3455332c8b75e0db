"""The options of attention, for every layer that has to carry, convert or batch them.

The extension judges their values, in _cython/. Each public signature takes some of these names, in
this order and with these defaults.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal["flag", "real", "integer", "word", "window", "array", "result"]


class Option(NamedTuple):
    kind: Kind
    default: object = None
    #: Of an array, the axes that follow the batch axes: heads, queries and keys.
    axes: str = ""
    has_gradient: bool = False


OPTIONS = {
    "causal": Option("flag", False),
    "scale": Option("real"),
    "mask": Option("array", axes="HLS"),  # or a Mask
    "key_mask": Option("array", axes="S"),
    "bias": Option("array", axes="HLS", has_gradient=True),  # or a StructuredBias
    "window": Option("window"),
    "q_offset": Option("array"),
    "kv_lengths": Option("array"),
    "softcap": Option("real"),
    "alibi_slopes": Option("array", axes="H"),
    "sinks": Option("array", axes="H", has_gradient=True),
    "dropout": Option("real", 0.0),
    "seed": Option("integer"),
    "layout": Option("word", "HLD"),
    "precision": Option("word", "highest"),
    "return_lse": Option("flag", False),
    "out": Option("result"),
    "threads": Option("integer"),
}

DEFAULTS = {name: option.default for name, option in OPTIONS.items()}
#: For each option that is an array, how many axes follow the batch axes.
ARRAY_AXES = {name: len(option.axes) for name, option in OPTIONS.items() if option.kind == "array"}
DIFFERENTIABLE = ("q", "k", "v", *(name for name, option in OPTIONS.items() if option.has_gradient))
