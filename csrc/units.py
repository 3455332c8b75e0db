"""What to compile, and with which flags. setup.py and the native tests both build from this."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

COMMON_FLAGS = ("-std=c11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden")

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
_TARGETS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {"avx2": _AVX2, "avx512": _AVX512, "avx512_bf16": (*_AVX512, "-mavx512bf16")},
    "aarch64": {"neon": ()},
}


class Unit(NamedTuple):
    name: str
    source: str  # relative to this folder
    flags: tuple[str, ...]


def units(machine: str) -> list[Unit]:
    """List the translation units for a CPU family, such as "x86_64" or "aarch64"."""
    folder = Path(__file__).parent
    portable = sorted(path.relative_to(folder) for path in folder.rglob("*.c"))
    found = [
        Unit("_".join(path.with_suffix("").parts), path.as_posix(), ())
        for path in portable
        if path.parts[0] != "targets"
    ]
    for target, flags in {"generic": (), **_TARGETS.get(machine, {})}.items():
        source = f"targets/{target}.c"
        found.append(Unit(f"{target}_float32", source, (*flags, "-DFA_DOUBLE=0")))
        if target != "avx512_bf16":
            found.append(Unit(f"{target}_float64", source, (*flags, "-DFA_DOUBLE=1")))
    return found
