"""`fastattn.merge_states` for tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable

import torch
from torch import Tensor


def merge_states(outs: Iterable[Tensor], lses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Compute `fastattn.merge_states` on tensors, with autograd.

    Parameters
    ----------
    outs : sequence of Tensor, each (..., Dv)
        Results over disjoint sets of keys.
    lses : sequence of Tensor, each (...)
        As ``return_lse=True`` gives them. In the rows where its is ``-inf``, a part is ignored
        and its gradients are zero.

    Returns
    -------
    out, lse : Tensor
        Over the union of the keys.

    Examples
    --------
    >>> import torch
    >>> from fastattn.torch import attention, merge_states
    >>> q, k, v = torch.randn(3, 6, 4)
    >>> parts = [attention(q, k[s], v[s], return_lse=True) for s in (slice(0, 2), slice(2, 6))]
    >>> out, lse = merge_states(*zip(*parts))
    >>> torch.allclose(out, attention(q, k, v), atol=1e-5)
    True
    """
    results, logs = _parts("outs", outs), _parts("lses", lses)
    shape = tuple(results[0].shape)
    if len(logs) != len(results):
        raise ValueError(f"lses has {len(logs)} parts, but must have {len(results)}, like outs")
    if not shape or logs[0].shape != shape[:-1]:
        raise ValueError(
            f"the parts of lses have shape {tuple(logs[0].shape)} and those of outs {shape}, "
            "but an lse must have its result's shape without the last axis"
        )
    dtypes = {x.dtype if x.is_floating_point() else torch.float64 for x in results}
    sums = torch.float64 if torch.float64 in dtypes else torch.float32

    stacked = torch.stack([x.double() for x in logs])
    top = stacked.detach().amax(0)  # it cancels, so it needs no gradient
    is_empty = top == -math.inf
    weights = (stacked - top.masked_fill(is_empty, 0)).exp()
    total = weights.sum(0).masked_fill(is_empty, 1)
    shares = (weights / total).to(sums)[..., None]
    ignored = (stacked == -math.inf)[..., None]

    merged = results[0].new_zeros((), dtype=sums)
    for part, share, ignore in zip(results, shares, ignored, strict=True):
        merged = torch.addcmul(merged, part.to(sums).masked_fill(ignore, 0), share)
    return merged.to(dtypes.pop() if len(dtypes) == 1 else sums), (top + total.log()).to(sums)


def _parts(name: str, given: Iterable[Tensor]) -> list[Tensor]:
    if not isinstance(given, Iterable) or (isinstance(given, Tensor) and not given.ndim):
        raise TypeError(f"{name} must be a sequence of tensors, not {given!r}")
    parts = list(given)
    if not parts:
        raise ValueError(f"{name} is empty, but must hold at least one part")
    for i, part in enumerate(parts):
        if not isinstance(part, Tensor):
            raise TypeError(
                f"{name}[{i}] must be a torch.Tensor, not {type(part).__name__}: "
                "fastattn.merge_states takes other arrays"
            )
        if part.is_complex() or part.dtype == torch.bool:
            raise TypeError(f"{name}[{i}] must hold real numbers, not {part.dtype}")
        if part.shape != parts[0].shape:
            raise ValueError(
                f"{name}[{i}] has shape {tuple(part.shape)}, but must be {tuple(parts[0].shape)}"
            )
    return parts
