"""Gradients of attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from . import _core
from ._arrays import describe
from ._biases import BiasInput
from ._mask import MaskInput
from ._options import DIFFERENTIABLE
from ._types import Input, Layout, Precision, Result, Window


class Pullback(Protocol):
    def __call__(self, d_out: Input, wrt: Sequence[str] = ...) -> tuple[Result, ...]: ...


def attention_vjp(
    q: Input,
    k: Input,
    v: Input,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: MaskInput | None = None,
    key_mask: Input | None = None,
    bias: BiasInput | None = None,
    window: Window | None = None,
    q_offset: Input | None = None,
    kv_lengths: Input | None = None,
    softcap: float | None = None,
    alibi_slopes: Input | None = None,
    sinks: Input | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
    layout: Layout = "HLD",
    precision: Precision = "highest",
    threads: int | None = None,
) -> tuple[Result, Pullback]:
    """Compute attention, and return with it a function that gives its gradients.

    Parameters
    ----------
    q, k, v, causal, scale, mask, key_mask, bias, window, q_offset, kv_lengths
        As in `attention`.
    softcap, alibi_slopes, sinks, dropout, seed, layout, threads
        Likewise.
    precision : {"highest", "high", "low"}
        Accepted, and always exact.

    Returns
    -------
    out : ndarray
    pullback : callable
        ``pullback(d_out, wrt=("q", "k", "v"))`` returns a tuple of gradients in the order of
        `wrt`, which may also name "bias" and "sinks". Each has its input's shape and type. It can
        be called again. It raises ValueError if an input has changed since this call.

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> x = np.zeros((2, 1))
    >>> out, pullback = fastattn.attention_vjp(x, x, x, causal=True)
    >>> (dv,) = pullback(np.ones_like(out), wrt=["v"])
    >>> dv.ravel()
    array([1.5, 0.5])
    """
    options = dict(locals())
    call = _core.SavedCall(q, k, v, options)
    out = call.forward()

    def pullback(d_out: Input, wrt: Sequence[str] = ("q", "k", "v")) -> tuple[Result, ...]:
        if isinstance(wrt, str) or not isinstance(wrt, Sequence):
            raise TypeError(f"wrt must be a sequence of names, such as ['q'], not {describe(wrt)}")
        for name in wrt:
            if not isinstance(name, str) or name not in DIFFERENTIABLE:
                raise ValueError(f"wrt holds {describe(name)}, but may only name {DIFFERENTIABLE}")
            if options[name] is None:
                raise ValueError(f"wrt names {name!r}, but the call had no {name}")
        gradients = call.gradients(d_out, wrt)
        return tuple(gradients[name] for name in wrt)

    return out, pullback
