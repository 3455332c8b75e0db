"""What the environment and the container allow in the way of threads."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from pathlib import Path


def threads_from_environment() -> int | None:
    ours = os.environ.get("FASTATTN_NUM_THREADS", "").strip()
    if ours:
        if not ours.isdecimal() or not int(ours):
            raise ValueError(f"FASTATTN_NUM_THREADS must be an integer from 1 up, not {ours!r}")
        return int(ours)
    # This one is a list, one entry for each level of nesting. Its mistakes are not ours to report.
    theirs = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(theirs) if theirs.isdecimal() else None


@functools.cache
def cpu_quota(root: Path = Path("/")) -> int:
    """Return the tightest quota of this process's cgroups and their parents, rounded up."""
    quota = sys.maxsize
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except (OSError, ValueError):
        return quota
    for line in memberships:
        controllers, _, path = line.partition(":")[2].partition(":")
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 1 names its controllers, and keeps the two numbers in two files.
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / controllers / level
            with contextlib.suppress(OSError, ValueError):
                time, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if time > 0 and period > 0:
                    quota = min(quota, -(-time // period))
    return quota
