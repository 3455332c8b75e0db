"""Attention in PyTorch's own operators, with L x S arrays: for ONNX and for second derivatives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernel, _schema
from ._kernel import Options


def attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, kept: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the result and the log-sum-exp. `kept` is the pattern of dropout, if it is known."""
    if "mask_rows" in options:
        raise ValueError("mask is a Mask, which ONNX cannot hold: pass its to_dense() as a tensor")
    dtype = _kernel.result_type(q, k, v)
    has_heads = max(q.ndim, k.ndim, v.ndim) > 2
    tokens_first = "cu_seqlens_q" in options or options.get("layout") == "LHD"
    q, k, v = (_heads_first(x, tokens_first).to(_kernel.sums_type(dtype)) for x in (q, k, v))
    k, v = _for_each_head(k, q.shape[-3]), _for_each_head(v, q.shape[-3])
    places = _Places(options, q.shape[-2], k.shape[-2])

    scores = _adjust(q @ k.transpose(-2, -1) * options.get("scale", q.shape[-1] ** -0.5), places)
    sink = places.by_head("sinks").to(scores.dtype) if "sinks" in options else None
    weights, lse = _softmax(scores, sink)
    if kept is not None:
        weights = weights * kept / (1 - options["dropout"])
    elif "dropout" in options:
        weights = torch.nn.functional.dropout(weights, options["dropout"])
    out = (weights @ v).to(dtype)
    lse = lse.expand(out.shape[:-1])
    if not has_heads:
        return out[0], lse[0]
    if tokens_first:
        return out.transpose(-3, -2).contiguous(), lse.transpose(-2, -1).contiguous()
    return out, lse


def _heads_first(x: Tensor, tokens_first: bool) -> Tensor:
    return x[None] if x.ndim == 2 else x.transpose(-3, -2) if tokens_first else x


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    if x.shape[-3] in (1, heads):
        return x
    return x.index_select(-3, torch.arange(heads, device="cpu") // (heads // x.shape[-3]))


class _Places:
    """Where the queries and keys are. Its tensors broadcast to (..., H, L, S)."""

    def __init__(self, options: Options, L: int, S: int) -> None:
        self.options = options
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


def _adjust(scores: Tensor, places: _Places) -> Tensor:
    options, distance, dtype = places.options, places.distance, scores.dtype
    if "softcap" in options:
        scores = options["softcap"] * torch.tanh(scores / options["softcap"])
    if "alibi_slopes" in options:
        scores = scores - places.by_head("alibi_slopes").to(dtype) * distance.abs().to(dtype)
    if "bias" in options:
        scores = scores + _dense_bias(options, distance).to(dtype)

    rules = list(places.rules)
    left, right = options.get("window", (None, None))
    if left is not None:
        rules.append(distance >= -left)
    if options.get("causal") or right is not None:
        rules.append(distance <= (0 if options.get("causal") else right))
    if "mask" in options:
        rules.append(options["mask"])
    if "mask_starts" in options:
        starts, ends = options["mask_starts"][..., None], options["mask_ends"][..., None]
        rules.append(((starts <= places.j) & (places.j < ends)).any(-2))
    if "key_mask" in options:
        rules.append(torch.atleast_1d(options["key_mask"])[..., None, None, :].bool())  # type: ignore[no-untyped-call]
    for keep in rules:
        scores = torch.where(keep, scores, -math.inf)
    return scores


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


def _softmax(scores: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the weights and the log-sum-exp. A row that sees no key has weights of 0."""
    top = scores.detach().amax(-1, keepdim=True)
    if sink is not None:
        top = torch.maximum(top, sink.detach())
    is_empty = top == -math.inf
    base = top.masked_fill(is_empty, 0)
    weights = torch.exp(scores - base)
    total = weights.sum(-1, keepdim=True)
    if sink is not None:
        total = total + torch.exp(sink - base)
    total = total.masked_fill(is_empty, 1)
    return weights / total, (top + total.log())[..., 0]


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
