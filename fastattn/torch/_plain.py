"""The dense form: attention in PyTorch's own operators, with L x S arrays.

It serves ONNX, second derivatives, and callers who ask for the weights or for a mask's values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernel, _schema
from ._kernel import Options
from ._structure import take_apart


def for_onnx(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    """Return the result and the log-sum-exp, in standard operators alone."""
    if "mask_rows" in options:
        raise ValueError("mask is a Mask, which ONNX cannot hold: pass its to_dense() as a tensor")
    return attention(q, k, v, options)


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, kept: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the result and the log-sum-exp. `kept` is the pattern of dropout, if it is known."""
    dtype = _kernel.result_type(q, k, v)
    has_heads = max(q.ndim, k.ndim, v.ndim) > 2
    tokens_first = "cu_seqlens_q" in options or options.get("layout") == "LHD"
    q, k, v = (_heads_first(x, tokens_first).to(_kernel.sums_type(dtype)) for x in (q, k, v))
    shares, lse = weights(q, k, options)
    if kept is not None:
        shares = shares * kept / (1 - options["dropout"])
    elif "dropout" in options:
        shares = torch.nn.functional.dropout(shares, options["dropout"])
    out = grouped_product(shares, v).to(dtype)
    lse = lse.expand(out.shape[:-1])
    if not has_heads:
        return out[0], lse[0]
    if tokens_first:
        return out.transpose(-3, -2).contiguous(), lse.transpose(-2, -1).contiguous()
    return out, lse


def weights(
    q: Tensor, k: Tensor, options: Options, row_sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the ``(..., H, L, S)`` weights before dropout, and the log-sum-exp.

    q and k have their heads first. `row_sinks` are further scores of each row, with no values.
    """
    sums = _kernel.sums_type(torch.promote_types(q.dtype, k.dtype))
    places = _Places(options, q.shape[-2], k.shape[-2])
    scores = grouped_product(q.to(sums), k.to(sums).transpose(-2, -1)).to(sums)  # under autocast
    scores = scores * options.get("scale", q.shape[-1] ** -0.5)
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if "alibi_slopes" in options:
        scores = scores - places.by_head("alibi_slopes").to(sums) * places.distance.abs().to(sums)
    if "bias" in options:
        scores = scores + _dense_bias(places.options, places.distance).to(sums)
    for keep in _rules(places):
        scores = torch.where(keep, scores, -math.inf)
    sinks = [places.by_head("sinks")] if "sinks" in options else []
    return _softmax(scores, [x.to(sums) for x in (*sinks, row_sinks) if x is not None])


def visible(options: Options, L: int, S: int) -> Tensor:
    """Return the pairs that the options keep, in a shape that broadcasts to ``(..., H, L, S)``."""
    keep = torch.ones(L, S, dtype=torch.bool, device="cpu")
    for rule in _rules(_Places(options, L, S)):
        keep = keep & rule
    return keep


def dense_bias(options: Options, L: int, S: int) -> Tensor:
    """Return the bias as a tensor, which it may or may not be."""
    places = _Places(options, L, S)
    return _dense_bias(places.options, places.distance)


def grouped_product(rows: Tensor, shared: Tensor) -> Tensor:
    """Multiply each head of `rows` by its group's head of `shared`."""
    heads, groups = rows.shape[-3], shared.shape[-3]
    if groups in (1, heads):
        return rows @ shared
    return rows @ shared.index_select(-3, torch.arange(heads, device="cpu") // (heads // groups))


def _heads_first(x: Tensor, tokens_first: bool) -> Tensor:
    return x[None] if x.ndim == 2 else x.transpose(-3, -2) if tokens_first else x


class _Places:
    """Where the queries and keys are. Its tensors broadcast to (..., H, L, S)."""

    def __init__(self, options: Options, L: int, S: int) -> None:
        self.options = take_apart(options)
        self.sequences: Tensor | None = None
        self.rules: list[Tensor] = []
        i = torch.arange(L, device="cpu")[:, None]
        self.j = torch.arange(S, device="cpu")
        offset: Any = S - L
        if "cu_seqlens_q" in options:
            queries, keys = options["cu_seqlens_q"].long(), options["cu_seqlens_k"].long()
            self.sequences = (i >= queries[1:]).sum(-1)
            of_query = self.sequences[:, None]
            of_key = (self.j[:, None] >= keys[1:]).sum(-1)
            self.rules.append(of_query == of_key)
            offset = (keys[1:] - keys[:-1] - queries[1:] + queries[:-1])[of_query]
            i, self.j = i - queries[of_query], self.j - keys[of_key]
        if "kv_lengths" in options:
            self.rules.append(self.j < self.by_entry("kv_lengths"))
            offset = self.by_entry("kv_lengths") - L
        if "q_offset" in options:
            offset = self.by_entry("q_offset")
        self.distance = self.j - (i + offset)

    def by_entry(self, name: str) -> Any:
        x = self.options[name]
        if not isinstance(x, Tensor) or x.numel() == 1:
            return x.reshape(()) if isinstance(x, Tensor) else x
        return x[..., None, None, None] if self.sequences is None else x[self.sequences][:, None]

    def by_head(self, name: str) -> Tensor:
        x: Tensor = self.options[name]
        if self.sequences is None or x.ndim < 2:
            return x[..., None, None]
        return (x[self.sequences] if x.shape[0] > 1 else x).transpose(0, 1)[..., None]


def _rules(places: _Places) -> list[Tensor]:
    """Return what each option keeps."""
    options, distance = places.options, places.distance
    rules = list(places.rules)
    left, right = options.get("window", (None, None))
    if left is not None:
        rules.append(distance >= -left)
    if options.get("causal") or right is not None:
        rules.append(distance <= (0 if options.get("causal") else right))
    if "mask" in options:
        rules.append(options["mask"])
    if "mask_rows" in options:
        rows = options["mask_rows"]
        rules.append(_schema.DENSE_MASK(rows, options["mask_words"], options["mask_keys"]))
    if "mask_starts" in options:
        starts, ends = options["mask_starts"][..., None], options["mask_ends"][..., None]
        rules.append(((starts <= places.j) & (places.j < ends)).any(-2))
    if "key_mask" in options:
        rules.append(torch.atleast_1d(options["key_mask"])[..., None, None, :].bool())  # type: ignore[no-untyped-call]
    return rules


def _dense_bias(options: Options, distance: Tensor) -> Tensor:
    bias: Tensor = options["bias"]
    if "by_column" in options:
        return (bias[..., :, None] + options["by_column"][..., None, :]).flatten(-2)  # type: ignore[no-any-return]
    if not options.get("relative"):
        return bias
    reach = bias.shape[-1] // 2
    rows = torch.broadcast_shapes((*bias.shape[:-1], 1), distance.shape[:-1])  # type: ignore[no-untyped-call]
    index = distance.clamp(-reach, reach) + reach
    return bias[..., None, :].expand(*rows, -1).gather(-1, index.expand(*rows, -1))


def _softmax(scores: Tensor, sinks: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the weights and the log-sum-exp. A row that sees no key has weights of 0."""
    top = scores.detach().amax(-1, keepdim=True)
    for sink in sinks:
        top = torch.maximum(top, sink.detach().amax(-1, keepdim=True))
    is_empty = top == -math.inf
    base = top.masked_fill(is_empty, 0)
    powers = torch.exp(scores - base)
    total = powers.sum(-1, keepdim=True)
    for sink in sinks:
        total = total + torch.exp(sink - base).sum(-1, keepdim=True)
    total = total.masked_fill(is_empty, 1)
    return powers / total, (top + total.log())[..., 0]


def gradients(
    q: Tensor, k: Tensor, v: Tensor, options: Options, d_out: Tensor, wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Return the drop-in's gradients for q, k, v and bias, which can be differentiated again."""
    goes_on = torch.is_grad_enabled()
    kept = (
        _dropout_pattern(d_out.shape[:-1], k.shape[-2], options) if "dropout" in options else None
    )
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        given = q, k, v, options.get("bias")
        inputs: list[Any] = [x if x is None else x.view_as(x) for x in given]
        if inputs[3] is not None:
            options = {**options, "bias": inputs[3]}
        out, _ = attention(inputs[0], inputs[1], inputs[2], options, kept)
        return [*pull_back([out], [d_out], inputs, wanted, goes_on), None, None]


def pull_back(
    results: Sequence[Any],
    d_results: Sequence[Any],
    inputs: Sequence[Any],
    wanted: Sequence[bool],
    goes_on: bool,
) -> list[Tensor | None]:
    """Call `torch.autograd.grad`, with None for whatever takes no part."""
    pairs = [
        (x, d)
        for x, d in zip(results, d_results, strict=False)
        if x is not None and d is not None and x.requires_grad
    ]
    chosen = [i for i, is_wanted in enumerate(wanted[: len(inputs)]) if is_wanted]
    found: list[Tensor | None] = [None] * len(inputs)
    if pairs and chosen:
        ends, d_ends = zip(*pairs, strict=True)
        starts = [inputs[i] for i in chosen]
        answers = torch.autograd.grad(ends, starts, d_ends, create_graph=goes_on, allow_unused=True)
        for i, answer in zip(chosen, answers, strict=True):
            found[i] = answer
    return found


def _dropout_pattern(rows: Sequence[int], S: int, options: Options) -> Tensor:
    """Ask the kernels which weights they keep.

    With equal scores, values of 1 and a result of 0, a score has a gradient only if it was kept.
    """

    def filled(value: float, *shape: int) -> Tensor:
        return torch.full((), value, dtype=torch.float32, device="cpu").expand(shape)

    zeros, ones, keys = filled(0, *rows, 1), filled(1, *rows, 1), filled(1, S, 1)
    probe = {"dropout": options["dropout"], "seed": options["seed"], "bias": filled(0, *rows, S)}
    _, _, stats = _schema.FORWARD(zeros, keys, keys, *_schema.flatten(probe, "contiguous", None))
    wanted = [False, False, False, True, False]
    arguments = _schema.flatten(probe, zeros, stats, ones, None, wanted, False)
    d_scores: Tensor = _schema.BACKWARD(zeros, keys, keys, *arguments)[3]
    return d_scores != 0
