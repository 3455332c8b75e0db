"""Turns a mask rule of Transformers into a `Mask`, without an L x S array.

The library composes its rules from a few closures. Those are recognised by name, and give
runs of keys at once. Any other rule is asked about every pair, a few rows at a time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from ..._mask import Mask
from ...torch._kernel import Options

Rule = Callable[..., Any]
#: For each query, a first key and the key after the last. Both broadcast to ``(B, L)``.
Run = tuple[Tensor, Tensor]

_FAR = 2**40  # beyond any key
_BOTH_WAYS = "sliding_window_bidirectional_overlay"


class Request(NamedTuple):
    """What the library asks a mask for, in the order of its mask functions' arguments."""

    batch: int
    L: int
    S: int
    q_offset: Any
    kv_offset: Any
    rule: Rule

    def dense_rows(self, first: Any, count: int, use_vmap: bool, padding: Any = None) -> Tensor:
        """Return `count` rows of the mask, as bools."""
        sizes = (self.batch, count, self.S, self.q_offset + first, self.kv_offset)
        rows: Tensor = masking_utils.sdpa_mask(  # type: ignore[assignment]
            *sizes, self.rule, padding, allow_is_causal_skip=False, use_vmap=use_vmap
        )
        return rows


def band_of(rule: Rule) -> Options | None:
    """Return the options that mean the same as a rule, if there are such."""
    if rule is masking_utils.causal_mask_function:
        return {"causal": True}
    if rule is masking_utils.bidirectional_mask_function:
        return {}
    name, held = _opened(rule)
    if name != "and_masks" or len(held["mask_functions"]) != 2:
        return None
    overlay, base = held["mask_functions"]
    name, held = _opened(overlay)
    size = held.get("sliding_window")
    if type(size) is int and size > 0:
        if name == "sliding_window_overlay" and base is masking_utils.causal_mask_function:
            return {"causal": True, "window": (size - 1, 0)}
        if name == _BOTH_WAYS and base is masking_utils.bidirectional_mask_function:
            return {"window": (size, size)}
    return None


def mask_of(request: Request, use_vmap: bool, origins: Tensor | None) -> Mask:
    """Return a rule as a mask. `origins` holds the first token of each query's document."""
    B, L, S, q_offset, kv_offset, rule = request
    positions = torch.arange(q_offset, q_offset + L, device="cpu").expand(B, L)
    try:
        runs = _runs(rule, positions, origins)
    except _Unknown:
        return Mask.from_rule(functools.partial(_ask, request, use_vmap), L, S, batch=B)
    return mask_of_runs([(start - kv_offset, end - kv_offset) for start, end in runs], S)


def mask_of_runs(runs: list[Run], S: int) -> Mask:
    starts, ends = (torch.stack(x, dim=-1)[:, None].numpy() for x in zip(*runs, strict=True))
    return Mask.from_runs(starts, ends, S)


def _ask(request: Request, use_vmap: bool, b: Any, h: Any, i: Any, j: Any) -> Any:
    """Answer for one piece, whose queries and keys are each consecutive."""
    piece = request._replace(S=j.size, kv_offset=request.kv_offset + int(j.min()))
    return piece.dense_rows(int(i.min()), i.size, use_vmap).bool().numpy()


class _Unknown(Exception):
    """A rule, or what it holds, is not one whose runs we can work out."""


def _opened(rule: Rule) -> tuple[str, dict[str, Any]]:
    """Return the name of the library's function that made a rule, and what the rule holds."""
    if getattr(rule, "__globals__", None) is not vars(masking_utils):
        return "", {}
    cells = zip(rule.__code__.co_freevars, rule.__closure__ or (), strict=True)
    return rule.__qualname__.partition(".")[0], {name: cell.cell_contents for name, cell in cells}


def _runs(rule: Rule, at: Tensor, origins: Tensor | None, packed: bool = False) -> list[Run]:
    """Return the runs that a rule keeps for the queries at the positions `at`.

    If `packed`, they need only be right within each query's document.
    """
    nowhere = torch.full_like(at, -_FAR)
    if rule is masking_utils.causal_mask_function:
        return [(nowhere, at + 1)]
    if rule is masking_utils.bidirectional_mask_function:
        return [(nowhere, -nowhere)]
    match _opened(rule):
        case "or_masks", {"mask_functions": [*parts]} if parts:
            return [run for part in parts for run in _runs(part, at, origins, packed)]
        case "and_masks", {"mask_functions": [*parts]} if parts:
            packed |= any(_opened(part)[0] == "packed_sequence_mask_function" for part in parts)
            return functools.reduce(_both, (_runs(part, at, origins, packed) for part in parts))
        case "sliding_window_overlay", {"sliding_window": int(size)}:
            return [(at - size + 1, -nowhere)]
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(size)}:
            return [(at - size, at + size + 1)]
        case "chunked_overlay", {"chunk_size": int(size), "left_padding": Tensor() as left}:
            origin = left[: len(at), None] if origins is None else origins
            start = at - (at - origin) % size
            return [(start, start + size)]
        case "packed_sequence_mask_function", {"packed_sequence_mask": Tensor() as ids}:
            return [_stretches(ids, at, lowest=None)]
        case "blockwise_overlay", {"block_sequence_ids": Tensor() as ids}:
            return [_stretches(ids, at, lowest=0)]
        case "remap_positions_for_packed_sequence", {"mask_function": inner, "position_ids": ids}:
            if packed and ids.ndim == 2 and not ids.is_floating_point():
                return _remapped(inner, ids.long(), at)
    raise _Unknown


def _both(these: list[Run], those: list[Run]) -> list[Run]:
    return [(a.maximum(c), b.minimum(d)) for a, b in these for c, d in those]


def _remapped(rule: Rule, positions: Tensor, at: Tensor) -> list[Run]:
    """The library ends a document wherever positions do not rise by 1: within one, they shift."""
    if not _only_compares(rule):
        raise _Unknown
    inner = positions.gather(1, at)
    return [(start + at - inner, end + at - inner) for start, end in _runs(rule, inner, None)]


def _only_compares(rule: Rule) -> bool:
    """Whether a rule looks up no token by its position."""
    name, held = _opened(rule)
    if name in ("and_masks", "or_masks"):
        return all(map(_only_compares, held["mask_functions"]))
    return name not in ("packed_sequence_mask_function", "blockwise_overlay")


def _stretches(ids: Tensor, at: Tensor, lowest: int | None) -> Run:
    """Return the keys that have each query's id, which must lie together. Low ids keep none."""
    if ids.ndim != 2 or len(ids) < len(at) or not at.numel() or ids.shape[1] <= at.max():
        raise _Unknown
    ids = ids[: len(at)].long()
    counts = torch.ones_like(ids, dtype=torch.bool) if lowest is None else ids >= lowest
    opens = ids.diff(prepend=ids[:, :1] - 1) != 0
    for row, firsts in zip(ids, opens & counts, strict=True):
        if len(row[firsts].unique()) != firsts.sum():
            raise _Unknown
    stretch = opens.cumsum(1)
    own = stretch.gather(1, at)
    start, end = (torch.searchsorted(stretch, own, right=right) for right in (False, True))
    return start, torch.where(counts.gather(1, at), end, start)
