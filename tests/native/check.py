"""Builds the C core without Python, in several ways, and runs the self-test on each build.

CONTRIBUTING.md lists the checks and the tools that they need.
"""

from __future__ import annotations

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from emulator import bochs

HERE = Path(__file__).resolve().parent
CORE = HERE.parents[1] / "csrc"
os.environ["FASTATTN_PLAIN_TILES"] = "1"  # offers the sets that `memory` needs
TOOLS = runpy.run_path(str(CORE / "toolchain.py"))
UNITS, run = TOOLS["UNITS"], TOOLS["run"]

WARNINGS = ("-Wall", "-Wextra", "-Werror")
RELEASE = ("-fPIC", "-DNDEBUG")  # what setuptools adds, so that the machine code is the wheel's
# With the kernels' forced inlining and unrolling, a sanitized unit takes minutes to compile.
PLAIN_LOOPS = ("-O1", "-Dalways_inline=unused", "-D_Pragma(x)=", "-Wno-builtin-macro-redefined")
DEBUG = (*PLAIN_LOOPS, "-DFA_DEBUG", "-gline-tables-only", "-fno-sanitize-recover=all")
MEMORY = (*DEBUG, "-fsanitize=address,undefined")
STATIC = ("-static", "-Wl,--no-warnings")  # about dlopen, which the test never reaches
WRAPPED = "-Wl,--wrap=malloc,--wrap=calloc,--wrap=free,--wrap=fa_cpu_features"

ARM_GCC = ("aarch64-linux-gnu-gcc",)
ZIG = (sys.executable, "-m", "ziglang", "cc")

CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
_AVX512 = {"avx512dq", "avx512bw", "avx512vl"}
#: The newer x86 kernels: the flags that they need, and how many problems Bochs gets.
NEWER_X86 = {
    "avx2_vnni_float32": ({"avx_vnni"}, 2),
    "avx512_float32": (_AVX512, 2),
    "avx512_float64": (_AVX512, 1),
    "avx512_vnni_float32": (_AVX512 | {"avx512_vnni"}, 2),
    "avx512_bf16_float32": (_AVX512 | {"avx512_vnni", "avx512_bf16"}, 10),
    "amx_float32": (_AVX512 | {"avx512_vnni", "avx512_bf16", "amx_bf16"}, 8),
}
EMULATED = {name: count for name, (needs, count) in NEWER_X86.items() if needs - CPU_FLAGS}

Commands = Sequence[Sequence[object]]


def natively(commands: Commands) -> None:
    for command in commands:
        run(*command)


def on_newer_x86(commands: Commands) -> None:
    natively([command for command in commands if command[-1] not in EMULATED])
    if emulated := [command for command in commands if command[-1] in EMULATED]:
        bochs.run(emulated)


#: For each Arm kernel set, the oldest of QEMU's CPUs that must run it. The one before must not.
ARM_CPUS = {"neon": "cortex-a72", "neon_dot": "neoverse-n1", "neon_mm": "max"}


def on_arm(commands: Commands) -> None:
    cpus = list(ARM_CPUS.values())
    for command in commands:
        place = list(ARM_CPUS).index(str(command[-1]).rpartition("_")[0])
        run("qemu-aarch64", "-cpu", cpus[place], *command)
        if place:
            older = ["qemu-aarch64", "-cpu", cpus[place - 1], *map(str, command)]
            if "cannot run" not in subprocess.run(older, capture_output=True, text=True).stderr:
                raise SystemExit(f"{cpus[place - 1]} did not refuse {command[-1]}")


@dataclass(frozen=True)
class Build:
    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    #: For each target and type to test, the number of problems. Without any, all is only linked.
    problems: dict[str, int]
    link_flags: tuple[str, ...] = ()
    callers: int = 1


# The bfloat16 kernels' text on AVX2, so that any CPU runs it under the sanitizers.
PLAIN = {"plain_pairs_float32": 60, "plain_tiles_float32": 60}
NATIVE = {name: 200 for name in NEWER_X86 if name not in EMULATED}
CHECKS: dict[str, tuple[Callable[[Commands], None], list[Build]]] = {
    "memory": (
        natively,
        [Build(("clang",), MEMORY, {"avx2_float32": 200, "avx2_float64": 100} | PLAIN)],
    ),
    "threads": (
        natively,
        [Build(("clang",), (*DEBUG, "-fsanitize=thread"), {"generic_float32": 60}, callers=2)],
    ),
    "amx": (
        on_newer_x86,
        [Build(("gcc",), RELEASE, NATIVE | EMULATED)]
        + [Build(("clang",), MEMORY, dict.fromkeys(NATIVE, 100))] * bool(NATIVE),
    ),
    "neon": (
        on_arm,
        [
            Build(
                ARM_GCC,
                RELEASE,
                {
                    "neon_float32": 30,
                    "neon_float64": 15,
                    "neon_dot_float32": 30,
                    "neon_mm_float32": 30,
                },
                STATIC,
            )
        ],
    ),
    # Zig 0.17's linker for macOS crashes at any other level of optimisation.
    "macos": (
        natively,
        [Build((*ZIG, "-target", "aarch64-macos"), RELEASE + PLAIN_LOOPS, {}, ("-O0",))],
    ),
}


def each(function: Callable[[Any], Any], items: Sequence[Any], jobs: int) -> list[Any]:
    with ThreadPoolExecutor(jobs) as pool:
        return list(pool.map(function, items))


def units_of(build: Build) -> tuple[list[Any], list[str]]:
    """Return the units to compile, and the names of the kernels that no test here will reach."""
    machine = TOOLS["machine_of"](build.compiler)
    if not build.problems:
        return UNITS["units"](machine), []
    tested = [name.rpartition("_") for name in build.problems]
    bases = {name: target.simd for name, target in UNITS["TARGETS"][machine].items()}
    reached = {f"{bases.get(target) or target}_{real}" for target, _, real in tested}
    units = UNITS["units"](machine, targets=[target for target, _, _ in tested])
    idle = [x.name for x in units if x.source == "kernel/kernels.c" and x.name not in reached]
    return [x for x in units if x.name not in idle], idle


def link(build: Build, folder: Path, jobs: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    units, idle = units_of(build)
    compiler = [*build.compiler, *UNITS["COMMON_FLAGS"], *TOOLS["hints_for"](build.compiler)]
    compiler += [*WARNINGS, *build.flags]

    def compile_unit(unit: Any) -> Path:
        flags = TOOLS["spelled_for"](build.compiler, unit.flags)
        run(*compiler, *flags, "-c", CORE / unit.source, "-o", folder / f"{unit.name}.o")
        return folder / f"{unit.name}.o"

    objects = each(compile_unit, units, jobs)
    if build.problems:
        run(*build.compiler, "-r", "-nostdlib", WRAPPED, *objects, "-o", folder / "core.o")
        rest = [f"-I{CORE}", folder / "core.o", *sorted(HERE.glob("*.c"))]
        rest += [f"-Wl,--defsym=fa_{name}=0" for name in idle]
    else:
        rest = ["-shared", *objects]
    run(*compiler, *rest, *build.link_flags, "-lm", "-pthread", "-o", folder / "linked")
    return folder / "linked"


def check_headers(jobs: int) -> None:
    """Parse each header alone. One that is named after a target gets that target's flags."""
    targets = {
        name: (f"--target={machine}-linux-gnu", *target.flags)
        for machine, known in UNITS["TARGETS"].items()
        for name, target in known.items()
    }
    # simd/vector.h declares what an instruction set must define.
    flags = (*UNITS["COMMON_FLAGS"], "-Werror", "-Wno-undefined-internal", "-fsyntax-only", "-xc")

    def parses(header: Path) -> bool:
        command = ["clang", *flags, *targets.get(header.stem, ()), str(header)]
        return subprocess.run(command).returncode == 0

    headers = sorted(CORE.rglob("*.h"))
    if broken := [
        str(x) for x, ok in zip(headers, each(parses, headers, jobs), strict=True) if not ok
    ]:
        raise SystemExit(f"these do not parse alone: {' '.join(broken)}")
    print(f"headers: each of {len(headers)} parses alone")


def check(name: str, folder: Path, arguments: argparse.Namespace) -> None:
    launch, builds = CHECKS[name]
    start, commands = time.monotonic(), []
    for number, build in enumerate(builds):
        program = link(build, folder / f"{name}-{number}", arguments.jobs)
        for kernels, count in build.problems.items():
            count = arguments.problems or count
            commands.append([program, arguments.first, count, build.callers, kernels])
    print(f"{name}: built in {time.monotonic() - start:.0f} s", flush=True)
    launch(commands)


def main() -> None:
    names = ["headers", *CHECKS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="compilers at once")
    parser.add_argument("--first", type=int, default=0, help="the first problem's seed")
    parser.add_argument("--problems", type=int, help="how many for each target and type")
    parser.add_argument("--keep", type=Path, help="a folder to build in, which is kept")
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(names):
        parser.error(f"there is no check named {', '.join(sorted(unknown))}")

    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.checks or names:
            if name == "headers":
                check_headers(arguments.jobs)
            else:
                check(name, (arguments.keep or Path(scratch)).resolve(), arguments)


if __name__ == "__main__":
    main()
