"""`patch`, which puts the stand-ins of `_stand_ins` into PyTorch's dispatcher, and takes them out.

Replacing Python's names would miss code that has already imported them, and the fused layers, which
call attention from C++. It would also leave our operator in every graph that is saved meanwhile.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

import torch

from ... import _core
from ..._types import Precision
from .. import _private
from .._private import hide_from_compiler
from . import _stand_ins


class Patch:
    """What `patch` returns: a context manager that undoes the patch at its end.

    Attributes
    ----------
    calls : int
        The eager forward calls that were served while this patch held, on any thread and under any
        later patch too.
    precision : str
    """

    def __init__(self, precision: Precision) -> None:
        self.calls = 0
        self._precision = precision

    @property
    def precision(self) -> Precision:
        return self._precision

    def undo(self) -> None:
        """End this patch. Any others go on, and a second call does nothing."""
        _PATCHES.remove(self)

    def __enter__(self) -> Self:
        if self not in _PATCHES.held:
            raise RuntimeError("this patch has been undone: call fastattn.torch.patch() again")
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def patch(precision: Precision = "highest") -> Patch:
    """Run PyTorch's own attention on fastattn's kernels from now on, in the whole process.

    That covers ``scaled_dot_product_attention`` under any name, ``nn.MultiheadAttention`` and the
    Transformer layers. Whatever the kernels cannot express stays with PyTorch.

    Parameters
    ----------
    precision : {"highest", "high", "low"}
        As in `fastattn.torch.attention`. Patches nest, and the latest that holds decides.

    Returns
    -------
    handle
        A context manager with ``undo()`` and ``calls``, the number of eager forward calls served.

    Examples
    --------
    >>> import torch, fastattn.torch
    >>> layer = torch.nn.TransformerEncoderLayer(64, 4, batch_first=True)
    >>> with fastattn.torch.patch() as handle:
    ...     result = layer(torch.randn(2, 100, 64))
    >>> handle.calls
    1
    """
    _core.check_options({"precision": precision})
    handle = Patch(precision)
    _PATCHES.add(handle)
    return handle


class _Patches:
    """The patches that hold, oldest first, and the registrations that serve them."""

    def __init__(self) -> None:
        self.held: tuple[Patch, ...] = ()
        self._library: Any = None
        self._lock = threading.RLock()

    def add(self, handle: Patch) -> None:
        with self._lock:
            if self._library is None:
                self._register()
            self.held += (handle,)

    def remove(self, handle: Patch) -> None:
        with self._lock:
            self.held = tuple(x for x in self.held if x is not handle)
            # PyTorch would free a kernel that another thread is about to enter. Beside other
            # threads the stand-ins therefore stay, and pass every call on.
            if self._library is not None and not self.held and threading.active_count() == 1:
                _private.unregister(self._library)
                self._library = None
                _forget_routes()

    def _register(self) -> None:
        library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call]
        # PyTorch has no kernel under these keys, so nothing is overwritten. A kernel under "CPU"
        # would tell tracers that the operator has no decomposition there, and they would keep it.
        library.impl(_stand_ins.SDPA, _sdpa, "AutogradCPU")  # type: ignore[no-untyped-call]
        library.impl(_stand_ins.SDPA, _sdpa_without_autograd, "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]
        for operator, stand_in in _stand_ins.KERNELS.items():
            kernel = hide_from_compiler(_above_the_backend(operator, stand_in))
            library.impl(operator, kernel, "BackendSelect", with_keyset=True)  # type: ignore[no-untyped-call]
        self._library = library
        _forget_routes()


_PATCHES = _Patches()


def _forget_routes() -> None:
    for operator in _stand_ins.SDPA, *_stand_ins.KERNELS:
        _private.forget_routes(operator)


class _Thread(threading.local):
    #: Whether PyTorch is choosing a kernel for a call that `_sdpa` has handed to it.
    handed_over = False


_THREAD = _Thread()


def _count(held: tuple[Patch, ...]) -> None:
    for handle in held:
        handle.calls += 1


@hide_from_compiler
def _sdpa(*arguments: Any, keys: Any = None, **keywords: Any) -> Any:
    held = _PATCHES.held
    if held and (result := _stand_ins.sdpa(held[-1].precision, *arguments, **keywords)) is not None:
        _count(held)
        return result
    before, _THREAD.handed_over = _THREAD.handed_over, True
    try:
        if keys is None:
            return _stand_ins.SDPA.decompose(*arguments, **keywords)
        return _private.below_backend_select(_stand_ins.SDPA, keys, *arguments, **keywords)
    finally:
        _THREAD.handed_over = before


@hide_from_compiler
def _sdpa_without_autograd(keys: Any, *arguments: Any, **keywords: Any) -> Any:
    """Under `inference_mode`, no autograd kernel runs."""
    return _sdpa(*arguments, keys=keys, **keywords)


def _above_the_backend(operator: Any, stand_in: Callable[..., Any]) -> Callable[..., Any]:
    """Return a kernel that runs after autograd, tracers and modes, and just before PyTorch's."""

    @functools.wraps(stand_in)
    def kernel(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        if held := _PATCHES.held:
            is_fused = operator is _stand_ins.FUSED
            may_train = is_fused and (_THREAD.handed_over or _stand_ins.may_be_differentiated())
            precision = "highest" if may_train else held[-1].precision
            if (results := stand_in(precision, *arguments, **keywords)) is not None:
                # A compiled graph calls the fused operator directly.
                if operator is _stand_ins.MULTI_HEAD or (is_fused and _THREAD.handed_over):
                    _count(held)
                return results
        return _private.below_backend_select(operator, keys, *arguments, **keywords)

    return kernel
