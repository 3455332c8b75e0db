"""The custom operators' arguments, and the way between them and a dict of options.

Saved graphs hold these operators, so a new argument goes last, with a default.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._kernel import Options

# After q, k and v, each operator takes the options in _FIRST, its own arguments, and _LATER.
_FIRST = {
    "bias": "Tensor",
    "sinks": "Tensor",
    "mask": "Tensor",
    "key_mask": "Tensor",
    "q_offsets": "Tensor",
    "kv_lengths": "Tensor",
    "alibi_slopes": "Tensor",
    "cu_seqlens_q": "Tensor",
    "cu_seqlens_k": "Tensor",
    "seed": "Tensor",
    "causal": "bool",
    "scale": "float",
    "left": "SymInt",
    "right": "SymInt",
    "q_offset": "SymInt",
    "softcap": "float",
    "dropout": "float",
    "layout": "str",
    "threads": "int",
}
_LATER = {
    "precision": "str",
    # See _structure.py.
    "mask_rows": "Tensor",
    "mask_words": "Tensor",
    "mask_keys": "SymInt",
    "mask_starts": "Tensor",
    "mask_ends": "Tensor",
    "relative": "bool",
    "by_column": "Tensor",
}

# The `mode` of the forward operator. Without one, it gives the rounded result and the statistics.
INFERENCE = "inference"  # no statistics, which cost a decoding step a second pass
TRAINING = "training"  # the result stays in the type of the sums

# `torch.library.custom_op` would do, but its first call imports the compiler, which takes seconds.
LIBRARY: Any = torch.library.Library("fastattn", "DEF")  # type: ignore[no-untyped-call]


def _define(name: str, own: str, results: int) -> Any:
    first = ", ".join(f"{kind}? {name}" for name, kind in _FIRST.items())
    later = ", ".join(f"{kind}? {name}=None" for name, kind in _LATER.items())
    returned = ", ".join(["Tensor"] * results)
    torch.library.define(
        f"fastattn::{name}",
        f"(Tensor q, Tensor k, Tensor v, {first}, {own}, {later}) -> ({returned})",
        lib=LIBRARY,
        tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
    )
    return getattr(torch.ops.fastattn, name).default


#: Returns the result, the log-sum-exp and the row statistics.
FORWARD = _define("attention", "str order, str? mode=None", 3)

#: Returns the `wanted` ones among the gradients of q, k, v, bias and sinks. With `by_column`, the
#: fourth is flat, and holds that of bias and then that of by_column. Only with `twice` can they be
#: differentiated again.
BACKWARD = _define(
    "attention_backward",
    "Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool[] wanted, bool? twice=None",
    5,
)


LIBRARY.define("dense_mask(Tensor rows, Tensor words, SymInt keys) -> Tensor")

#: `Mask.to_dense` on a mask's two arrays, for graphs.
DENSE_MASK = torch.ops.fastattn.dense_mask.default


def flatten(options: Options, *own: Any) -> list[Any]:
    """Return an operator's arguments after q, k and v."""
    flat = dict(options)
    if "window" in flat:
        flat["left"], flat["right"] = flat["window"]
    if isinstance(flat.get("q_offset"), Tensor):
        flat["q_offsets"] = flat.pop("q_offset")
    return [*[flat.get(name) for name in _FIRST], *own, *[flat.get(name) for name in _LATER]]


def unflatten(arguments: Sequence[Any], own_count: int) -> tuple[Options, list[Any]]:
    """Undo `flatten`. The dispatcher leaves out the last arguments if they have their defaults."""
    start = len(_FIRST)
    later = start + own_count
    pairs = (*zip(_FIRST, arguments, strict=False), *zip(_LATER, arguments[later:], strict=False))
    options = {name: x for name, x in pairs if x is not None}
    if "left" in options or "right" in options:
        options["window"] = options.pop("left", None), options.pop("right", None)
    if "q_offsets" in options:
        options["q_offset"] = options.pop("q_offsets")
    own = list(arguments[start:later])
    return options, own + [None] * (own_count - len(own))


def of_forward(arguments: Sequence[Any]) -> tuple[Options, list[Any]]:
    """Return the options, and the order and the mode."""
    return unflatten(arguments, 2)


def of_backward(arguments: Sequence[Any]) -> tuple[Options, list[Any]]:
    """Return the options, and out, stats, d_out, d_lse, wanted and twice."""
    return unflatten(arguments, 6)
