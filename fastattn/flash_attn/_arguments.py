"""Checks FlashAttention's arguments under their own names, and translates them to ours."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _core
from .._arrays import as_integer, as_number
from ..torch import _dispatch
from ..torch._arguments import convert
from ..torch._kernel import AS_QUERY, FLOATS, Options

Integers = NDArray[np.int64]

AXES = ("batch", "tokens", "heads", "features")


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Any:
    """Run a checked call. As in FlashAttention, the result lies in memory as q does."""
    given = dict(options)
    return_lse = given.pop("return_lse")
    return _dispatch.attend(q, k, v, convert(given), AS_QUERY, return_lse)


def check_floats(axes: Sequence[str], **tensors: Tensor) -> None:
    """Check tensors that have these axes, and one type between them."""
    first, model = next(iter(tensors.items()))
    for name, x in tensors.items():
        _check_float(name, x)
        if x.dtype != model.dtype:
            raise TypeError(f"{name} is {x.dtype}, but must be {model.dtype}, as {first} is")
        if x.ndim != len(axes):
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be ({', '.join(axes)})")


def unpack(name: str, packed: Tensor, axes: Sequence[str]) -> tuple[Tensor, ...]:
    """Return views of the parts of `qkv` or `kv`, each with the given axes."""
    wanted = (*axes[:-2], str(len(name)), *axes[-2:])
    check_floats(wanted, **{name: packed})
    if packed.shape[-3] != len(name):
        shape = tuple(packed.shape)
        raise ValueError(f"{name} has shape {shape}, but must be ({', '.join(wanted)})")
    return packed.unbind(-3)


def translate(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    *,
    keys: int,
    batch: int,
    heads: int,
) -> Options:
    """Return the options that all the functions share. No sequence has more than `keys` keys."""
    options: Options = {"causal": causal if type(causal) is bool else _flag("causal", causal)}
    if softmax_scale is not None:
        options["scale"] = _finite("softmax_scale", softmax_scale)
    if (cap := _finite("softcap", softcap)) > 0:
        options["softcap"] = cap
    if not isinstance(window_size, (tuple, list, Tensor, np.ndarray)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair (left, right), not {window_size!r}")
    # FlashAttention opens a side that is negative, or as long as the keys.
    sides = [whole("window_size", side) for side in window_size]
    left, right = (side if 0 <= side < keys else None for side in sides)
    if left is not None or right is not None:
        options["window"] = left, right
    if alibi_slopes is not None:
        _check_float("alibi_slopes", alibi_slopes)
        if alibi_slopes.shape not in ((heads,), (batch, heads)):
            raise ValueError(
                f"alibi_slopes has shape {tuple(alibi_slopes.shape)}, but must be ({heads},) or "
                f"({batch}, {heads})"
            )
        options["alibi_slopes"] = alibi_slopes.detach()  # FlashAttention gives it no gradient.
    return options


def translate_dropout(dropout_p: float, return_attn_probs: bool) -> Options:
    dropout = _finite("dropout_p", dropout_p)
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout_p must be at least 0 and below 1, not {dropout}")
    if dropout and return_attn_probs:
        raise ValueError(
            "return_attn_probs must be False with dropout_p, because the dropout pattern is never "
            "stored: fastattn.attention_weights gives the weights before dropout"
        )
    return {"dropout": dropout, "return_lse": bool(return_attn_probs)}


def as_flash_lse(lse: Tensor) -> Tensor:
    """Put the heads before the tokens, and give a row that sees no key +inf, as FlashAttention."""
    return lse.masked_fill(lse == -math.inf, math.inf).transpose(-1, -2).contiguous()


def with_probabilities(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Without dropout, FlashAttention's third result is empty too."""
    return out, as_flash_lse(lse), out.new_empty(0)


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """FlashAttention keeps the type of its inputs."""
    if torch.is_autocast_enabled("cpu"):
        return torch.autocast("cpu", enabled=False)
    return contextlib.nullcontext()


def whole(name: str, x: Any) -> Any:
    """Return an integer, which may have come as a tensor, as ``lengths.max()`` does."""
    x = x.item() if isinstance(x, Tensor) and x.numel() == 1 else x
    return x if type(x) is int or isinstance(x, torch.SymInt) else as_integer(name, x)


def one_for_each(name: str, given: Any, batch: int, most: int | Integers) -> Integers:
    """Return a copy of one integer for each sequence, from 0 to `most`."""
    values = np.array(_core.integers(name, given))
    if values.shape != (batch,):
        raise ValueError(f"{name} has shape {values.shape}, but must be ({batch},)")
    if ((values < 0) | (values > most)).any():
        raise ValueError(f"{name} is {values}, but must be from 0 to {most}")
    return values


def boundaries(side: str, given: Tensor, longest: int, tokens: int | None) -> Integers:
    """Return a checked copy of `cu_seqlens`. `side` ends its name and that of `max_seqlen`."""
    name = f"cu_seqlens{side}"
    starts = np.array(_core.integers(name, given))
    if starts.ndim != 1 or not starts.size:
        raise ValueError(f"{name} has shape {starts.shape}, but must be (batch + 1,)")
    if starts.min() < 0 or (starts[1:] < starts[:-1]).any():
        raise ValueError(f"{name} is {starts}, but must not be negative or decrease")
    if tokens is not None and starts[-1] > tokens:
        raise ValueError(f"{name} ends at {starts[-1]}, but there are {tokens} tokens")
    if (actual := np.diff(starts).max(initial=0)) > longest:
        raise ValueError(f"max_seqlen{side} is {longest}, but a sequence has {actual} tokens")
    return starts


def check_tensor(name: str, x: object) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")


def _flag(name: str, x: Any) -> bool:
    """FlashAttention's C++ takes None, a number or an array of one, but no string or list."""
    if (x is None or hasattr(x, "__bool__")) and math.prod(getattr(x, "shape", ())) == 1:
        return bool(x)
    raise TypeError(f"{name} must be True or False, not {x!r}")


def _check_float(name: str, x: Tensor) -> None:
    check_tensor(name, x)
    if not x.is_cpu:
        raise TypeError(f"{name} is on {x.device}, but must be on the CPU")
    if x.dtype not in FLOATS:
        raise TypeError(f"{name} is {x.dtype}, but must be a float type of 16 bits or more")


def _finite(name: str, x: Any) -> float:
    number = x if type(x) is float else as_number(name, _one_number(x))
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} must be a finite number, not {number}")
    return number


def _one_number(x: Any) -> Any:
    """FlashAttention's C++ also takes a bool, or a tensor of one element, for a number."""
    if isinstance(x, Tensor) and x.numel() == 1:
        return x.reshape(())
    return int(x) if type(x) is bool else x
