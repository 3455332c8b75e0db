"""Measurements that concern a whole process: its peak memory, and the CPUs that it may use."""

import ctypes
import gc
import multiprocessing
import os
import platform
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from .rows import Skipped
from .timing import Call

_M_MMAP_THRESHOLD = -3  # of glibc's malloc.h
_CLEAR_REFS = Path("/proc/self/clear_refs")
MEASURES_MEMORY = platform.libc_ver()[0] == "glibc" and os.access(_CLEAR_REFS, os.W_OK)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Call) -> tuple[Any, int | None]:
    """Return a call's result, and the most by which it raised resident memory, if that is known."""
    if not MEASURES_MEMORY:
        return call(), None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed blocks unseen
    _CLEAR_REFS.write_text("5")  # forgets the peak so far
    before = _status("VmRSS")
    result = call()
    return result, max(0, _status("VmHWM") - before)


def _in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _map_each_block(function: Callable[..., Any], *arguments: Any) -> Any:
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    return function(*arguments)


def with_exact_memory(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fresh process, where each large block has a mapping of its own.

    The holes in glibc's heap add up to a third to a peak. Doing without them costs time.
    """
    if not MEASURES_MEMORY:
        raise Skipped("peak memory needs glibc and /proc/self/clear_refs")
    return _in_fresh_process(_map_each_block, function, *arguments)


def on_cpus(count: int, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a function in a fresh process, which inherits only `count` CPUs."""
    if not hasattr(os, "sched_setaffinity"):
        raise Skipped("this system cannot confine a process to some CPUs")
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        return _in_fresh_process(function, *arguments)
    finally:
        os.sched_setaffinity(0, allowed)
