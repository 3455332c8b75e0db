"""Finds out what a C compiler builds for and what it accepts, and compiles the core with it."""

from __future__ import annotations

import functools
import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Command = tuple[str, ...]

CORE = Path(__file__).resolve().parent
UNITS = runpy.run_path(str(CORE / "units.py"))

# The rules for NaN and infinity, and every bit, depend on IEEE arithmetic. These flags are dropped
# and not just overridden, because a linker that sees one may add code that flushes denormals in
# the whole process.
_INEXACT = {
    *("-Ofast", "-ffast-math", "-ffp-model=fast", "-ffp-model=aggressive", "-mdaz-ftz"),
    *("-funsafe-math-optimizations", "-fassociative-math", "-freciprocal-math", "-fapprox-func"),
    *("-ffinite-math-only", "-fno-honor-nans", "-fno-honor-infinities", "-fno-signed-zeros"),
    *("-fsingle-precision-constant", "-mfpmath=387"),
}

# Each is used where the compiler knows it. GCC otherwise clears a small struct with `rep stos`,
# which is slow to start.
_HINTS = ("-mstringop-strategy=libcall",)

# A new compiler may come with an old assembler, so a flag is tried with one of its instructions.
_INSTRUCTIONS = {
    "-mavx512vnni": "vpdpbusd %zmm0, %zmm1, %zmm2",
    "-mavx512bf16": "vdpbf16ps %zmm0, %zmm1, %zmm2",
    "-mamx-bf16": "tdpbf16ps %tmm0, %tmm1, %tmm2",
    "-mavxvnni": "{vex} vpdpbusd %ymm0, %ymm1, %ymm2",
    "-DFA_MMLA": r"bfmmla v0.4s, v1.8h, v2.8h\n smmla v0.4s, v1.16b, v2.16b",
}


def exact(command: Sequence[str]) -> Command:
    """Return the command without the flags that give up IEEE arithmetic."""
    return tuple(word for word in command if word not in _INEXACT)


def for_each_architecture(command: Sequence[str]) -> list[Command]:
    """Split a command for a universal macOS binary, since each CPU family has its own units."""
    rest: list[str] = []
    names: list[str] = []
    words = iter(command)
    for word in words:
        if word == "-arch":
            names.append(next(words))
        else:
            rest.append(word)
    return [(*rest, "-arch", name) for name in dict.fromkeys(names)] or [tuple(rest)]


@functools.cache
def compiles(compiler: Command, source: str) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "probe.c")
        path.write_text(f"extern int not_empty;\n{source}\n")
        command = [*compiler, "-c", str(path), "-o", str(path.with_suffix(".o"))]
        try:
            return subprocess.run(command, capture_output=True).returncode == 0
        except OSError:
            return False


def defines(compiler: Command, macro: str) -> bool:
    return compiles(compiler, f"#ifndef {macro}\n#error\n#endif")


def spelled_for(compiler: Command, flags: Sequence[str]) -> Command:
    """Zig takes -march for the name of a CPU, to which features are added."""
    if not any(Path(word).stem in ("zig", "ziglang") for word in compiler):
        return tuple(flags)
    return tuple(re.sub(r"^-march=armv[\d.]+-a", "-mcpu=baseline", flag) for flag in flags)


def accepts(compiler: Command, flags: Sequence[str]) -> bool:
    lines = [f'__asm__("{_INSTRUCTIONS[flag]}");' for flag in flags if flag in _INSTRUCTIONS]
    return compiles((*compiler, *spelled_for(compiler, flags)), "\n".join(lines))


def hints_for(compiler: Command) -> Command:
    return tuple(flag for flag in _HINTS if accepts(compiler, [flag]))


def machine_of(compiler: Command) -> str:
    """Name the CPU family that the compiler builds for, which need not be the one it runs on."""
    return next((name for name in ("x86_64", "aarch64") if defines(compiler, f"__{name}__")), "")


def units_for(compiler: Command) -> list[Any]:
    """List the units to build, without the targets whose instructions the compiler lacks."""
    units: list[Any] = UNITS["units"](machine_of(compiler), functools.partial(accepts, compiler))
    return units


def run(*command: object) -> None:
    words = [str(word) for word in command]
    if status := subprocess.run(words).returncode:
        raise SystemExit(f"exit status {status} from: {shlex.join(words)}")


def compile_core(command: Sequence[str], folder: Path) -> list[str]:
    """Compile every unit for every architecture that `command` names, and return the objects."""
    jobs: dict[str, Command] = {}
    for number, compiler in enumerate(for_each_architecture(exact(command))):
        units = units_for(compiler)
        missing = {x.name for x in UNITS["units"](machine_of(compiler))} - {x.name for x in units}
        if missing:
            print(f"{compiler[0]} is too old for these, left out: {', '.join(sorted(missing))}")
        common = (*UNITS["COMMON_FLAGS"], *hints_for(compiler), "-fno-wrapv", "-g0")
        for unit in units:
            flags = (*common, *spelled_for(compiler, unit.flags))
            source = os.path.relpath(CORE / unit.source)
            jobs[str(folder / f"{unit.name}.{number}.o")] = (*compiler, *flags, "-c", source)
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda built: run(*jobs[built], "-o", built), jobs))
    return list(jobs)


def words_of(variable: str) -> Command:
    """Split an environment variable. On Windows, a backslash is part of a path."""
    words = shlex.split(os.environ.get(variable, ""), posix=os.name != "nt")
    return tuple(word.replace('"', "") if os.name == "nt" else word for word in words)


def clang_for_windows(machine: str) -> Command:
    """Find a Clang: MSVC has no vector extensions, and GCC misaligns spilled vectors on Windows."""
    choices = [words_of("CC")]
    if (zig := importlib.util.find_spec("ziglang")) and zig.origin:
        # Without a target, Zig would build for this very CPU.
        program = str(Path(zig.origin).with_name("zig"))
        choices.append((program, "cc", "-target", f"{machine}-windows-gnu"))
    for compiler in (*choices, ("clang",)):
        if compiler and defines(compiler, "__clang__") and defines(compiler, "_WIN32"):
            return compiler
    raise SystemExit("fastattn needs Clang on Windows: pip install ziglang, or name one in CC")
