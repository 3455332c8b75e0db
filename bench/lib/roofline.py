"""The least time in which this machine could do a workload, measured by roofline.c."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from .problems import Work, placed
from .rows import Skipped
from .timing import SelfTimed

#: The names in roofline.c. A CPU has only some.
UNITS = ("float64", "float32", "int16", "int8", "int8-matrix")
UNITS += ("bfloat16-dot", "bfloat16-matrix", "bfloat16-tiles")

# Less than this for each thread is too short to time, so its rate is taken from this much.
_LEAST_READ = 2**25
_LEAST_BUFFER = 2**16


@functools.cache
def _library() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC", "cc"))
    if not shutil.which(compiler[0]):
        raise Skipped("the roofline needs GCC or Clang: set CC to one")
    native = "-mcpu=native" if platform.machine() in ("arm64", "aarch64") else "-march=native"
    flags = ["-O2", native, "-ffp-contract=fast", "-pthread", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, path = Path(__file__).with_suffix(".c"), Path(folder, "roofline.so")
        subprocess.run([*compiler, *flags, source, "-o", path], check=True)
        library = ctypes.CDLL(str(path))
    library.peak_rate.argtypes = [ctypes.c_char_p, ctypes.c_double, ctypes.c_int]
    library.read_rate.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
    library.peak_rate.restype = library.read_rate.restype = ctypes.c_double
    return library


def _seconds(amount: float, rate: float) -> float:
    if rate <= 0:
        raise Skipped("this CPU, system or compiler lacks the unit, or its threads did not start")
    return amount / rate


def at_peak(work: Work, threads: int) -> SelfTimed:
    """Return a call that times the operations of `work` at the peak rate of its unit."""
    rate = functools.partial(_library().peak_rate, work.unit.encode(), work.operations, threads)
    return SelfTimed(lambda: _seconds(work.operations, rate()))


def roofline(work: Work, threads: int) -> dict[str, SelfTimed]:
    """Return calls that time `work` at the arithmetic's peak and at the read bandwidth."""
    # As large as the keys and values, so that it sits in the same level of cache.
    data = placed(np.ones(max(work.bytes, _LEAST_BUFFER * threads), np.uint8))
    passes, rate = -(-_LEAST_READ * threads // data.size), _library().read_rate

    def read() -> float:
        return _seconds(work.bytes, rate(data.ctypes.data, data.size, passes, threads))

    return {"peak": at_peak(work, threads), "read": SelfTimed(read)}
