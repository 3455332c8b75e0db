"""What to compile, and with which flags. setup.py and the native tests both build from this."""

from __future__ import annotations

from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

COMMON_FLAGS = ("-std=c11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden")


class Unit(NamedTuple):
    name: str
    source: str  # relative to this folder
    flags: tuple[str, ...]


class Target(NamedTuple):
    """A row of cpu.c. One with a base uses that target's kernels, and adds only products."""

    flags: tuple[str, ...]
    products: tuple[str, ...] = ()
    base: str | None = None


_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
# Where int16 is missing, it multiplies no faster than float32.
TARGETS: dict[str, dict[str, Target]] = {
    "x86_64": {
        "avx2": Target(_AVX2, ("int16", "int8")),
        "avx2_vnni": Target((*_AVX2, "-mavxvnni"), ("int16", "int8"), "avx2"),
        "avx512": Target(_AVX512, ("int8",)),
        "avx512_vnni": Target((*_AVX512, "-mavx512vnni"), ("int16", "int8"), "avx512"),
        "avx512_bf16": Target((*_AVX512, "-mavx512bf16"), ("pairs",), "avx512"),
    },
    "aarch64": {
        "neon": Target((), ("int8",)),
        "neon_dot": Target(("-march=armv8.2-a+dotprod",), ("int8",), "neon"),
    },
}


def _units_of(name: str, target: Target) -> list[Unit]:
    found = []
    if not target.base:
        for double, real in enumerate(("float32", "float64")):
            flags = (*target.flags, f"-DFA_DOUBLE={double}")
            found.append(Unit(f"{name}_{real}", f"targets/{name}.c", flags))
    for kind in target.products:
        flags = (*target.flags, "-DFA_DOUBLE=0", f"-DPRODUCTS=fa_{name}_{kind}")
        flags += ("-Wno-unused-function",)  # products need little of the loader
        if kind == "pairs":
            found.append(Unit(f"{name}_{kind}", f"products/{name}.c", flags))
        else:
            flags += (f"-DNUMBER_BITS={kind.removeprefix('int')}",)
            found.append(Unit(f"{name}_{kind}", f"products/{target.base or name}.c", flags))
    return found


def units(
    machine: str,
    accepts: Callable[[tuple[str, ...]], bool] | None = None,
    targets: Collection[str] | None = None,
) -> list[Unit]:
    """List the translation units for a CPU family, such as "x86_64" or "aarch64".

    A target is left out if `accepts` says that the compiler lacks its flags, or if `targets` names
    neither it nor one that rests on it. The generic target is always there.
    """
    known = TARGETS.get(machine, {})
    wanted = set(known) if targets is None else {name.replace("-", "_") for name in targets}
    wanted |= {known[name].base or name for name in wanted & set(known)}
    built = {
        name: target
        for name, target in known.items()
        if name in wanted and (not accepts or not target.flags or accepts(target.flags))
    }
    defines = tuple(f"-DFA_HAS_{name.upper()}" for name in built)
    folder = Path(__file__).parent
    found = []
    for path in sorted(path.relative_to(folder) for path in folder.rglob("*.c")):
        if path.parts[0] not in ("targets", "products"):
            name = "_".join(path.with_suffix("").parts)
            found.append(Unit(name, path.as_posix(), defines if name == "cpu" else ()))
    for name, target in {"generic": Target(()), **built}.items():
        found += _units_of(name, target)
    return found
