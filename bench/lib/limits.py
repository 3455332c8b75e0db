"""The least time in which this machine could do a workload, measured by limits.c."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .problems import Work, placed
from .timing import SelfTimed

# Less than this for each thread is too short to time, so its rate is taken from this much.
_LEAST_OPERATIONS = 2e8
_LEAST_READ = 2**25
_LEAST_BUFFER = 2**16


@functools.cache
def _library() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    flags = ["-O2", native, "-ffp-contract=fast", "-pthread", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "limits.so")
        try:
            subprocess.run(
                [*compiler, *flags, Path(__file__).with_suffix(".c"), "-o", path], check=True
            )
        except (OSError, subprocess.CalledProcessError) as error:
            raise SystemExit(f"the limits need GCC or Clang; set CC to one: {error}") from error
        library = ctypes.CDLL(str(path))
    library.fma_rate.argtypes = [ctypes.c_double, ctypes.c_int, ctypes.c_int]
    library.read_rate.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
    library.fma_rate.restype = library.read_rate.restype = ctypes.c_double
    return library


def _seconds(amount: float, rate: float) -> float:
    if rate <= 0:
        raise SystemExit("the threads that measure the limits could not be started")
    return amount / rate


def limits(work: Work, threads: int) -> dict[str, SelfTimed]:
    """Return calls that time `work` at the FMA peak and at the read bandwidth."""
    library = _library()
    operations = max(work.operations, _LEAST_OPERATIONS * threads)
    # As large as the keys and values, so that it sits in the same level of cache.
    data = placed(np.ones(max(work.bytes, _LEAST_BUFFER * threads), np.uint8))
    passes = -(-_LEAST_READ * threads // data.size)

    def multiply() -> float:
        return _seconds(work.operations, library.fma_rate(operations, work.itemsize, threads))

    def read() -> float:
        return _seconds(work.bytes, library.read_rate(data.ctypes.data, data.size, passes, threads))

    return {"fma": SelfTimed(multiply), "read": SelfTimed(read)}


def integer_limit(work: Work, bits: int, threads: int) -> SelfTimed:
    """Return a call that times `work` at the peak rate of integer products of that width."""
    rate = _library().integer_rate
    rate.argtypes, rate.restype = [ctypes.c_double, ctypes.c_int, ctypes.c_int], ctypes.c_double
    operations = max(work.operations, _LEAST_OPERATIONS * threads)
    return SelfTimed(lambda: _seconds(work.operations, rate(operations, bits // 8, threads)))
