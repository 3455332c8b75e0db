"""What the environment and the container allow in the way of threads."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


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
    for line in _lines(root / "proc/self/cgroup"):
        controllers, _, path = line.partition(":")[2].partition(":")
        # Version 1 names its controllers, and keeps the two numbers in two files.
        version = 1 if controllers else 2
        if version == 1 and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if version == 1 else ("cpu.max",)
        for folder in _folders(root, version, PurePosixPath(path)):
            with contextlib.suppress(ValueError):
                time, period = (int(x) for f in files for x in " ".join(_lines(folder / f)).split())
                if time > 0 and period > 0:
                    quota = min(quota, -(-time // period))
    return quota


def _folders(root: Path, version: int, group: PurePosixPath) -> Iterator[Path]:
    """Yield where a cgroup and its parents may be found."""
    for top, mount_point in _mounts(root, version):
        for level in (group, *group.parents):
            if level.is_relative_to(top):
                yield mount_point / level.relative_to(top)


def _mounts(root: Path, version: int) -> Iterator[tuple[str, Path]]:
    """Yield each mount of the CPU controller: the cgroup at its top, and its folder."""
    for line in _lines(root / "proc/self/mountinfo"):
        # id parent device top folder options... - type source controllers
        where, _, what = (part.split() for part in line.partition(" - "))
        if len(where) < 5 or len(what) < 3 or what[0] != ("cgroup" if version == 1 else "cgroup2"):
            continue
        if version == 2 or "cpu" in what[2].split(","):
            yield _unescape(where[3]), root / _unescape(where[4]).lstrip("/")
    # The usual places too, since a sandbox may hide its mounts or name them as its host does.
    usual = root / "sys/fs/cgroup"
    for name in ("cpu", "cpu,cpuacct", "cpuacct,cpu") if version == 1 else ("",):
        yield "/", usual / name


def _unescape(path: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), path)


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
