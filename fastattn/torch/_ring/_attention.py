"""`ring_attention`: the call, and the checks on which all ranks must agree."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._types import Layout, Precision
from .._arguments import check_inputs, convert
from .._dispatch import attend, autocast
from .._kernel import Options
from ._passes import NO_KEYS, Differentiable, Ring, token_axis
from ._peers import Peers
from ._schedule import Schedule

_Array = Tensor | Sequence[Any] | float


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: torch.distributed.ProcessGroup | None = None,
    balanced: bool = False,
    causal: bool = False,
    scale: float | None = None,
    window: tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    alibi_slopes: _Array | None = None,
    sinks: _Array | None = None,
    layout: Layout = "HLD",
    precision: Precision = "highest",
) -> Tensor:
    """Compute self-attention over one sequence that is spread across ranks, with autograd.

    Every rank of the group must make the call, and later its backward pass.

    Parameters
    ----------
    q, k, v : Tensor
        This rank's tokens, shaped as for `fastattn.torch.attention`. Rank ``r`` holds the
        ``r``-th run of the sequence, of any length.
    group : ProcessGroup, optional
        A group on Gloo. By default, all ranks.
    balanced : bool
        The sequence is cut into ``2 * ranks`` equal runs instead, and rank ``r`` holds run ``r``
        followed by run ``2 * ranks - 1 - r``. That evens out the work of ``causal=True``.
    causal, scale, window, softcap, alibi_slopes, sinks, layout, precision
        As in `fastattn.torch.attention` on the whole sequence, and the same on every rank. The
        gradient of `sinks` is this rank's share of the sum.

    Returns
    -------
    Tensor
        The result for this rank's tokens, contiguous.

    Raises
    ------
    TypeError, ValueError
        The same on every rank, if any has bad input or they disagree. The group stays usable.
    RuntimeError
        If another rank dies or fails during the call. The group is then closed.

    Examples
    --------
    >>> import torch.distributed as dist
    >>> from fastattn.torch import ring_attention
    >>> dist.init_process_group("gloo")  # doctest: +SKIP
    >>> out = ring_attention(q, k, v, causal=True)  # doctest: +SKIP
    """
    given = {
        "causal": causal,
        "scale": scale,
        "window": window,
        "softcap": softcap,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "layout": layout,
        "precision": precision,
    }
    run: Callable[..., Tensor] = _agree_and_attend
    if torch.compiler.is_compiling():
        run = torch.compiler.disable(run)  # type: ignore[no-untyped-call]
    return run(q, k, v, group, balanced, given)


def _agree_and_attend(
    q: Tensor, k: Tensor, v: Tensor, group: Any, balanced: bool, given: Options
) -> Tensor:
    peers = Peers(group)
    terms: dict[str, str] | Exception
    with peers.failing_together():  # on an interrupt
        try:
            check_inputs(q, k, v)
            options = convert(given)
            attend(q, k, v, options | NO_KEYS, "contiguous")
            q, k, v = _cast(q), _cast(k), _cast(v)
            tokens, terms = _length(q, k, options), _terms(q, k, v, balanced, options)
            terms |= {name: _describe(options.get(name)) for name in given}
        except Exception as error:  # the others must hear of it, or they would wait for this rank
            tokens, terms = 0, error
    schedule = Schedule(peers.agree(tokens, terms), balanced, options)
    sinks = options.pop("sinks", None)
    if "alibi_slopes" in options:  # the backward pass must find them as they are now
        options["alibi_slopes"] = options["alibi_slopes"].detach().clone()
    if not _learned(q, k, v, sinks):  # else the statistics must be those that backward finds
        options["states"] = True
    ring = Ring(peers, schedule, options)
    out: Tensor = Differentiable.apply(ring, q, k, v, sinks)  # type: ignore[no-untyped-call]
    return out


def _cast(x: Tensor) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        x = autocast(x)
    return x if x.is_floating_point() else x.double()


def _length(q: Tensor, k: Tensor, options: Options) -> int:
    queries, keys = (x.shape[token_axis(x, options)] for x in (q, k))
    if queries != keys:
        raise ValueError(f"q has {queries} tokens and k has {keys}, but they must be the same ones")
    return queries


def _learned(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> list[str]:
    inputs = {"q": q, "k": k, "v": v, "sinks": sinks} if torch.is_grad_enabled() else {}
    return [name for name, x in inputs.items() if x is not None and x.requires_grad]


def _terms(q: Tensor, k: Tensor, v: Tensor, balanced: bool, options: Options) -> dict[str, str]:
    """Put into words what must be the same on every rank, besides the options."""
    if not isinstance(balanced, bool):
        raise TypeError(f"balanced must be True or False, not {balanced!r}")
    terms = {"balanced": str(balanced), "layout": _describe(options.get("layout"))}
    for name, x in ("q", q), ("k", k), ("v", v):
        sizes = [str(size) for size in x.shape]
        sizes[token_axis(x, options)] = "tokens"
        terms[f"the shape of {name}"] = f"({', '.join(sizes)})"
        terms[f"the dtype of {name}"] = str(x.dtype)
    terms["what requires a gradient"] = str(_learned(q, k, v, options.get("sinks")))
    return terms


def _describe(option: object) -> str:
    if isinstance(option, Tensor):
        digest = hashlib.sha256(option.detach().double().numpy().tobytes()).hexdigest()
        return f"an array of shape {tuple(option.shape)} with the checksum {digest[:16]}"
    return "the default" if option is None else repr(option)
