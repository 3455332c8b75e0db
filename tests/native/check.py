"""Builds the C core without Python, in several ways, and runs the self-test on each build.

docs/platforms.md lists the checks and the tools that they need.
"""

from __future__ import annotations

import argparse
import os
import runpy
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CORE = HERE.parents[1] / "csrc"
UNITS = runpy.run_path(str(CORE / "units.py"))

WARNINGS = ("-Wall", "-Wextra", "-Werror")
# With the kernels' forced inlining and unrolling, a sanitized unit takes minutes to compile.
PLAIN_LOOPS = ("-O1", "-Dalways_inline=unused", "-D_Pragma(x)=", "-Wno-builtin-macro-redefined")
SANITIZED = (*PLAIN_LOOPS, "-gline-tables-only", "-fno-sanitize-recover=all")
MEMORY = (*SANITIZED, "-fsanitize=address,undefined")
WRAP_ALLOCATOR = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=free"


@dataclass(frozen=True)
class Check:
    compiler: tuple[str, ...]
    kernels: tuple[str, ...]  # the prefixes of the kernel units to build
    machine: str = "x86_64"
    flags: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    problems: int = 0  # for each kernel unit; 0 only links
    callers: int = 1


CHECKS = {
    "memory": Check(("clang",), ("avx2",), flags=MEMORY, problems=150),
    "threads": Check(
        ("clang",),
        ("generic_float32",),
        flags=(*SANITIZED, "-fsanitize=thread"),
        problems=60,
        callers=2,
    ),
    "avx512": Check((str(HERE / "emulating-cc"),), ("avx512",), flags=MEMORY, problems=100),
    "neon": Check(
        ("aarch64-linux-gnu-gcc",),
        ("neon",),
        machine="aarch64",
        link_flags=("-static", "-Wl,--no-warnings"),  # about dlopen, which the test never reaches
        launcher=("qemu-aarch64",),
        problems=40,
    ),
    "clang": Check(("clang",), ("",)),
    "macos": Check(
        (sys.executable, "-m", "ziglang", "cc", "-target", "aarch64-macos"), ("",), "aarch64"
    ),
}


def run(*command: object) -> None:
    words = [str(word) for word in command]
    if status := subprocess.run(words).returncode:
        raise SystemExit(f"exit status {status} from: {shlex.join(words)}")


def build(check: Check, folder: Path, jobs: int) -> tuple[Path, list[str]]:
    """Return the linked file, and the names of the kernel units in it."""
    sources, kernels, link_flags = {}, [], list(check.link_flags)
    for unit in UNITS["units"](check.machine):
        if unit.source.startswith("targets/"):
            if not unit.name.startswith(check.kernels):
                link_flags.append(f"-Wl,--defsym=fa_{unit.name}=0")
                continue
            kernels.append(unit.name)
        sources[CORE / unit.source, unit.name] = unit.flags
    common = [*UNITS["COMMON_FLAGS"], *WARNINGS, *check.flags]
    common += ["-fPIC"] * (not check.problems)

    def compile_one(unit: tuple[Path, str]) -> Path:
        built = folder / f"{unit[1]}.o"
        run(*check.compiler, *common, *sources[unit], "-c", unit[0], "-o", built)
        return built

    with ThreadPoolExecutor(jobs) as pool:
        inputs = list(pool.map(compile_one, sources))
    if check.problems:
        run(*check.compiler, "-r", "-nostdlib", WRAP_ALLOCATOR, *inputs, "-o", folder / "core.o")
        rest = [*common, f"-I{CORE}", folder / "core.o", *sorted(HERE.glob("*.c"))]
    else:
        rest = ["-shared", *inputs]
    run(*check.compiler, *rest, *link_flags, "-lm", "-pthread", "-o", folder / "linked")
    return folder / "linked", kernels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(CHECKS)}; default: all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compilers at once")
    parser.add_argument("--first", type=int, default=0, help="the first problem's seed")
    parser.add_argument("--problems", type=int, help="how many for each kernel unit")
    parser.add_argument("--keep", type=Path, help="a folder to build in, which is kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(CHECKS):
        parser.error(f"there is no check named {', '.join(sorted(unknown))}")

    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.checks or CHECKS:
            check, start = CHECKS[name], time.monotonic()
            folder = (arguments.keep or Path(scratch)) / name
            folder.mkdir(parents=True, exist_ok=True)
            program, kernels = build(check, folder, arguments.jobs)
            built = time.monotonic() - start
            print(f"{name}: built {', '.join(kernels)} in {built:.0f} s", flush=True)
            if check.problems:
                count = arguments.problems or check.problems
                run(*check.launcher, program, arguments.first, count, check.callers, *kernels)


if __name__ == "__main__":
    main()
