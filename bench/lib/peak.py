"""The memory that a call takes, measured in this process."""

from __future__ import annotations

import ctypes
import gc
import platform
import re
from pathlib import Path

from .timing import Call


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Call) -> int | None:
    """Return the rise in resident memory during a call, its result included. Needs glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed blocks unseen
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _status("VmRSS")
    call()
    return _status("VmHWM") - before


def megabytes(size: int | None) -> str:
    return "" if size is None else f"{size / 1e6:,.0f} MB"
