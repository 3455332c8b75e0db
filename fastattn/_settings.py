"""The thread count and the kernel set."""

from __future__ import annotations

import contextlib
import os

import numpy as np

from . import _core
from ._version import __version__

with contextlib.suppress(ImportError):  # threadpoolctl is optional
    from . import _threadpoolctl  # noqa: F401


def set_num_threads(n: int) -> None:
    """Set the number of threads for calls that do not name one.

    Parameters
    ----------
    n : int
        At least 1. Small calls use fewer. No result depends on it.

    Examples
    --------
    >>> import fastattn
    >>> before = fastattn.get_num_threads()
    >>> fastattn.set_num_threads(1)
    >>> fastattn.get_num_threads()
    1
    >>> fastattn.set_num_threads(before)
    """
    _core.set_threads(n)


def get_num_threads() -> int:
    """Return the number of threads for calls that do not name one.

    Returns
    -------
    int
        The first of: what `set_num_threads` or threadpoolctl last set, ``FASTATTN_NUM_THREADS``,
        ``OMP_NUM_THREADS``, and the CPUs that affinity and the cgroup quota allow.

    Examples
    --------
    >>> import fastattn
    >>> fastattn.get_num_threads() >= 1
    True
    """
    return _core.default_threads()


def show_config() -> None:
    """Print the version, kernel set, the arithmetic of each precision and bfloat16, and threads.

    Examples
    --------
    >>> import fastattn
    >>> fastattn.show_config()  # doctest: +ELLIPSIS
    fastattn ..., NumPy ...
    kernels: ...
    precision: ...
    bfloat16: ...
    threads: ...
    """
    print(f"fastattn {__version__}, NumPy {np.__version__}")
    print(f"kernels: {_core.selected()} (this CPU can run {', '.join(_core.targets())})")
    print(f"precision: {', '.join(map(_arithmetic, ('high', 'low')))}")
    print(f"bfloat16: in {_core.arithmetic('bfloat16', 'highest')}")
    print(f"threads: {get_num_threads()}")


def _arithmetic(precision: str) -> str:
    name = _core.arithmetic("float32", precision)
    return f'"{precision}" ' + ("exact" if name == "float32" else f"in {name}")


if _wanted := os.environ.get("FASTATTN_ISA"):
    try:
        _core.select(_wanted)
    except ValueError as error:
        raise ValueError(f"FASTATTN_ISA is set, but {error}") from None
