"""FlashAttention's functions for batches of one length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..torch._kernel import Options
from ._arguments import (
    AXES,
    attend,
    check_floats,
    translate,
    translate_dropout,
    unpack,
    with_probabilities,
    without_autocast,
)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attend within a batch, with gradients. The queries are each sequence's last tokens.

    Parameters
    ----------
    q, k, v : Tensor
        ``(B, L, H, D)``, and twice ``(B, S, Hkv, D)``, of one float type.
    dropout_p : float
        The pattern comes from PyTorch's CPU generator.
    softmax_scale : float, optional
        The default is ``1 / sqrt(D)``.
    causal : bool
    window_size : (int, int)
        How many keys a query sees on each side of its own position. -1 leaves a side open.
    softcap : float
        Caps the scores, if it is above 0.
    alibi_slopes : Tensor, optional
        ``(H,)`` or ``(B, H)``.
    deterministic : bool
        Both passes are, whatever this says.
    return_attn_probs : bool
        Also return `softmax_lse` and `S_dmask`. It is refused with dropout.

    Returns
    -------
    out : Tensor, (B, L, H, D)
    softmax_lse : Tensor, (B, H, L)
        It is ``+inf`` for a row that sees no key.
    S_dmask : Tensor
        Empty, as FlashAttention's is without dropout.

    Examples
    --------
    >>> import torch
    >>> from fastattn.flash_attn import flash_attn_func
    >>> q, v = torch.zeros(1, 3, 1, 1), torch.tensor([2.0, 4.0]).reshape(1, 2, 1, 1)
    >>> flash_attn_func(q, v, v, causal=True).flatten().tolist()
    [0.0, 2.0, 3.0]
    """
    options = batch_options(q, k, v, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= translate_dropout(dropout_p, return_attn_probs)
    with without_autocast():
        result = attend(q, k, v, options)
    return with_probabilities(*result) if return_attn_probs else result


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Do what `flash_attn_func` does, on a `qkv` of ``(B, L, 3, H, D)``, read in place."""
    q, k, v = unpack("qkv", qkv, AXES)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Do what `flash_attn_func` does, on a `kv` of ``(B, S, 2, Hkv, D)``, read in place."""
    k, v = unpack("kv", kv, AXES)
    scores = softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, dropout_p, *scores, deterministic, return_attn_probs)


def batch_options(q: Tensor, k: Tensor, v: Tensor, *scores: Any) -> Options:
    """Check a batch, and return our options for the arguments that `translate` takes."""
    check_floats(AXES, q=q, k=k, v=v)
    batch, _, heads, _ = q.shape
    if not batch == k.shape[0] == v.shape[0]:
        raise ValueError(
            f"q, k and v have batches of {len(q)}, {len(k)} and {len(v)}, but must have one size"
        )
    return translate(*scores, keys=k.shape[1], batch=batch, heads=heads) | {"layout": "LHD"}
