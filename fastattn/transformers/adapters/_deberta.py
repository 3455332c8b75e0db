"""DeBERTa-v2 and v3, whose disentangled attention adds two terms to each score.

One is the query's product with an embedding of the distance, and the other the key's. Distances
fall into a few hundred buckets, so each term is a table with a row for each token, from which a
score program gathers inside the kernel.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from ...torch import _plain, _program
from ...torch._dispatch import attend
from ...torch._kernel import Options
from .._masks.documents import as_options, find_documents
from .._names import PRECISIONS, is_ours
from .._running import note, running_bounds
from .._weights import attention_with_weights
from ._fitting import failing_clearly, keep_configs, prove, replace


@dataclasses.dataclass(frozen=True)
class _Pairs:
    """What the layers get in place of DeBERTa's L x L mask and its L x L distances."""

    #: Which tokens are real, as ``(B, L)``, or None for all.
    real: Tensor | None
    #: The options that keep packed documents apart.
    documents: Options
    #: The rows of the relative embeddings that some pair needs.
    rows: slice
    #: The place among those rows of query i and key j, at ``j - i + L - 1``.
    slots: Tensor | None

    @property
    def options(self) -> Options:
        return self.documents | ({} if self.real is None else {"key_mask": self.real})


def adapt(source: ModuleType, prefix: str, model: nn.Module) -> None:
    with failing_clearly(prefix):
        attention, encoder = source.DisentangledSelfAttention, source.DebertaV2Encoder
        parameters = "output_attentions query_states relative_pos rel_embeddings"
        replace(attention, "forward", f"hidden_states attention_mask {parameters}", _forward)
        replace(encoder, "get_attention_mask", "attention_mask", functools.partial(_pairs, source))
        replace(encoder, "get_rel_pos", "hidden_states query_states relative_pos", _no_distances)
        keep_configs(attention, model)
        keep_configs(encoder, model)
        sizes = {"hidden_size": 4, "num_attention_heads": 2, "intermediate_size": 4}
        terms = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"]}
        buckets = {"position_buckets": 8, "max_relative_positions": 16}
        prove(
            (attention, encoder),
            lambda: source.DebertaV2Config(num_hidden_layers=1, **sizes, **terms, **buckets),
            encoder,
            (1, 24, 4),
            (torch.arange(24, device="cpu") < 21)[None],
        )
    source.DebertaV2PreTrainedModel._can_set_attn_implementation = classmethod(lambda _: True)


def _no_distances(
    original: Callable[..., Any],
    encoder: Any,
    hidden_states: Tensor,
    query_states: Tensor | None = None,
    relative_pos: Tensor | None = None,
) -> Any:
    """A layer that runs the library's code makes the distances itself, if it gets none."""
    if is_ours(encoder):
        return relative_pos
    return original(encoder, hidden_states, query_states, relative_pos)


def _pairs(
    source: ModuleType, original: Callable[..., Tensor], encoder: Any, attention_mask: Tensor
) -> Any:
    if not is_ours(encoder) or attention_mask.ndim != 2:
        return original(encoder, attention_mask)
    real, (B, L) = attention_mask != 0, attention_mask.shape
    is_known = _program.can_run(real)  # whether values may be read, and not only traced
    documents: Options = {}
    reach = L - 1
    if (bounds := running_bounds(encoder.config)) is not None:
        note("bounds")
        starts, ends = find_documents(bounds, B, L, L, real)
        documents = as_options((starts, ends))
        reach = int((ends - starts).max()) - 1 if is_known else reach
    rows, slots = slice(None), None
    if encoder.relative_attention:
        distances = torch.arange(L - 1, -L, -1, device="cpu").clamp(-reach, reach)
        slots = _buckets(source, encoder, distances)
        if is_known:
            rows = slice(int(slots.min()), int(slots.max()) + 1)
            slots = slots - rows.start
    return _Pairs(None if is_known and real.all() else real, documents, rows, slots)


def _buckets(source: ModuleType, encoder: Any, distances: Tensor) -> Tensor:
    """Return the row of the relative embeddings for each distance from key to query."""
    span = encoder.max_relative_positions
    if encoder.position_buckets > 0:
        distances = source.make_log_bucket_position(distances, encoder.position_buckets, span)
        span = encoder.position_buckets
    return torch.clamp(distances.long() + span, 0, 2 * span - 1)


def _forward(
    original: Callable[..., Any],
    layer: Any,
    hidden_states: Tensor,
    attention_mask: Any,
    output_attentions: bool = False,
    query_states: Tensor | None = None,
    relative_pos: Tensor | None = None,
    rel_embeddings: Tensor | None = None,
) -> Any:
    pairs, others = attention_mask, (output_attentions, query_states, relative_pos, rel_embeddings)
    if not isinstance(pairs, _Pairs):
        return original(layer, hidden_states, attention_mask, *others)
    L = hidden_states.shape[1]
    if query_states is not None or relative_pos is not None:
        keep = _plain.visible(pairs.options, L, L)
        keep = keep if pairs.real is None else keep & pairs.real[:, None, :, None]
        return original(layer, hidden_states, keep, *others)

    note("attention")
    projections = layer.query_proj, layer.key_proj, layer.value_proj
    q, k, v = (_heads(layer, project(hidden_states)) for project in projections)
    scale = (q.shape[-1] * (1 + sum(x in layer.pos_att_type for x in ("c2p", "p2c")))) ** -0.5
    options = pairs.options | {"scale": scale}
    if layer.dropout.training and layer.dropout.p:
        options["dropout"] = float(layer.dropout.p)
    c2p = p2c = None
    if layer.relative_attention and rel_embeddings is not None:
        c2p, p2c = _tables(layer, q, k, layer.pos_dropout(rel_embeddings[pairs.rows]), scale)

    out, weights = _attend(layer, q, k, v, c2p, p2c, pairs.slots, options, output_attentions)
    out = out.transpose(1, 2).flatten(2)
    if pairs.real is not None:
        # A padding token has every score masked, and so weighs all the tokens of its row alike.
        out = torch.where(pairs.real[..., None], out, _means(v.transpose(1, 2).flatten(2), pairs))
        if weights is not None:
            alike = _plain.visible(pairs.documents, L, L).to(weights.dtype)
            alike = alike / alike.sum(-1, keepdim=True)
            weights = torch.where(pairs.real[:, None, :, None], weights, alike)
    return out, weights


def _heads(layer: Any, x: Tensor) -> Tensor:
    return torch.unflatten(x, -1, (layer.num_attention_heads, -1)).transpose(1, 2)


def _tables(
    layer: Any, q: Tensor, k: Tensor, embeddings: Tensor, scale: float
) -> tuple[Tensor | None, Tensor | None]:
    """Return the ``(B, H, L, buckets)`` terms of the queries, and of the keys."""

    def table(tokens: Tensor, term: str, projection: str) -> Tensor | None:
        if term not in layer.pos_att_type:
            return None
        project = getattr(layer, projection if layer.share_att_key else f"pos_{projection}")
        return tokens @ (_heads(layer, project(embeddings[None])) * scale).mT

    return table(q, "c2p", "key_proj"), table(k, "p2c", "query_proj")


def _attend(
    layer: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    c2p: Tensor | None,
    p2c: Tensor | None,
    slots: Any,
    options: Options,
    wants_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    if c2p is not None or p2c is not None:
        if not wants_weights and _program.can_run(q, k, v, c2p, p2c):
            out = _program.disentangled(q, k, v, c2p, p2c, slots, slots, options, "tokens_first")
            return out, None
        # A graph cannot hold a program, so there the terms are an L x L bias.
        tokens = torch.arange(q.shape[2], device="cpu")
        index = slots[tokens - tokens[:, None] + q.shape[2] - 1].expand(*q.shape[:2], -1, -1)
        by_query = 0 if c2p is None else c2p.gather(3, index)
        options["bias"] = by_query + (0 if p2c is None else p2c.gather(3, index.mT).mT)
    if (precision := PRECISIONS[layer.config._attn_implementation]) != "highest":
        options["precision"] = precision
    if wants_weights:
        return attention_with_weights(layer, q, k, v, options, None)
    return attend(q, k, v, options, "tokens_first"), None


def _means(values: Tensor, pairs: _Pairs) -> Tensor:
    """Return the mean of ``(B, L, features)`` over each token's document."""
    if not pairs.documents:
        return values.mean(1, keepdim=True)
    starts, ends = pairs.documents["mask_starts"][:, 0], pairs.documents["mask_ends"][:, 0]
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    first = starts.expand_as(values)
    sums = torch.zeros_like(wide).scatter_add(1, first, wide).gather(1, first)
    return (sums / (ends - starts)).to(values.dtype)  # type: ignore[no-any-return]
