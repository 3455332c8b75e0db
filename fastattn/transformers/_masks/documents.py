"""Packed documents, from the bounds that Transformers calls `cu_seq_lens_q` and `cu_seq_lens_k`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...torch._kernel import Options
from ...torch._private import assert_in_graph
from .._names import is_tower
from .._running import Bounds
from .rules import Run

_MISFIT = (
    "cu_seq_lens_q and cu_seq_lens_k must rise from 0 to the numbers of queries and of keys, "
    "cached ones included, and no document may span two rows of the batch"
)


def read_bounds(keywords: dict[str, Any], config: Any) -> Bounds | None:
    """Return the bounds among `keywords`, if they give several documents.

    Multimodal models hand the bounds of their text to the encoders of images and sound too.
    Those of `generate_batch`, which come with `write_index`, part requests and not documents.
    """
    of_q, of_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    if (of_q is None and of_k is None) or "write_index" in keywords or is_tower(config):
        return None
    q_bounds = _as_bounds("cu_seq_lens_q", of_k if of_q is None else of_q)
    k_bounds = q_bounds if of_k is None else _as_bounds("cu_seq_lens_k", of_k)
    if len(q_bounds) != len(k_bounds):
        raise ValueError("cu_seq_lens_q and cu_seq_lens_k must have the same length")
    return (q_bounds, k_bounds) if len(q_bounds) > 2 else None


def find_documents(bounds: Bounds, B: int, L: int, S: int, padding: Tensor | None = None) -> Run:
    """Return the keys of each query's document.

    As in FlashAttention, the bounds count through the rows of the batch, one after another.
    """
    q_bounds, k_bounds = (x.long().contiguous() for x in bounds)
    if padding is not None and _leave_out_padding(q_bounds, k_bounds, padding, (B, L, S)):
        q_bounds = k_bounds = _count_padding(q_bounds, padding)

    tokens = torch.arange(B * L, device="cpu").view(B, L)
    after = torch.searchsorted(q_bounds, tokens, right=True).clamp(1, len(q_bounds) - 1)
    first_key = torch.arange(B, device="cpu")[:, None] * S
    starts, ends = k_bounds[after - 1] - first_key, k_bounds[after] - first_key
    fits = _rises_to(q_bounds, B * L) & _rises_to(k_bounds, B * S)
    fits = fits & (starts >= 0).all() & (ends <= S).all()
    require(
        fits,
        _MISFIT,
        lambda: (
            f": they end at {int(q_bounds[-1])} and {int(k_bounds[-1])}, "
            f"and attention has {B} x {L} queries and {B} x {S} keys"
        ),
    )
    return starts, ends


def as_options(documents: Run) -> Options:
    """Return the options that keep documents apart, beside any other mask."""
    starts, ends = documents
    return {"mask_starts": starts[:, None, :, None], "mask_ends": ends[:, None, :, None]}


def require(condition: Tensor, message: str, detail: Callable[[], str] = str) -> None:
    """Raise ValueError unless `condition` holds. A compiled graph raises RuntimeError."""
    if torch.compiler.is_compiling():
        assert_in_graph(condition, message)
    elif not condition:
        raise ValueError(message + detail())


def _as_bounds(name: str, given: Any) -> Tensor:
    bounds = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    if bounds.is_floating_point() or bounds.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {bounds.dtype}")
    if bounds.ndim == 2 and len(bounds) == 1:  # as a data loader stacks them
        bounds = bounds[0]
    if bounds.ndim != 1:
        raise ValueError(f"{name} must have one axis, not the shape {tuple(bounds.shape)}")
    return bounds


def _rises_to(bounds: Tensor, total: int | Tensor) -> Tensor:
    return (bounds[0] == 0) & (bounds[-1] == total) & (bounds.diff() >= 0).all()


def _leave_out_padding(
    q_bounds: Tensor, k_bounds: Tensor, padding: Tensor, sizes: tuple[int, int, int]
) -> bool:
    """Whether the bounds count the real tokens alone."""
    B, L, S = sizes
    if torch.compiler.is_compiling() or padding.shape != (B, L) or L != S or padding.all():
        return False
    return torch.equal(q_bounds, k_bounds) and bool(_rises_to(q_bounds, padding.sum()))


def _count_padding(bounds: Tensor, padding: Tensor) -> Tensor:
    """Turn bounds among the real tokens into bounds among all. A new row starts a new document."""
    B, L = padding.shape
    real = padding.flatten().nonzero()[:, 0]
    rows = torch.arange(B + 1, device="cpu") * L
    return torch.cat([real[bounds[bounds < len(real)]], rows]).sort().values
