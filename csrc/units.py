"""What to compile, and with which flags. setup.py and the native tests both build from this."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).resolve().parent
COMMON_FLAGS = (
    *("-std=c11", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden"),
    f"-I{os.path.relpath(FOLDER)}",  # a compiler cache then serves every checkout
)


class Unit(NamedTuple):
    name: str
    source: str  # relative to this folder
    flags: tuple[str, ...]


class Target(NamedTuple):
    """A row of runtime/kernel_sets.c. Each of its entries becomes the symbol `fa_TARGET_ENTRY`."""

    simd: str  # a header in simd/
    flags: tuple[str, ...]
    entries: tuple[str, ...]
    #: The other targets whose entries its row names.
    uses: tuple[str, ...] = ()


# Each entry's source in kernel/, and its definitions.
ENTRIES = {
    "float32": ("kernels.c",),
    "float64": ("kernels.c", "-DFA_DOUBLE=1"),
    "int16": ("gemm/integer.c", "-DNUMBER_BITS=16"),
    "int8": ("gemm/integer.c", "-DNUMBER_BITS=8"),
    "dot": ("gemm/bf16_dot.c",),
    "tiles": ("gemm/bf16_amx.c",),
    "mmla": ("gemm/bf16_mmla.c",),
    "split1": ("gemm/bf16_split.c", "-DTERMS=1"),
    "split3": ("gemm/bf16_split.c", "-DTERMS=3"),
}

_FLOATS = ("float32", "float64")
_INTEGERS = ("int16", "int8")
_TILES = ("tiles", "split1", "split3")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl")
_BF16 = (*_AVX512, "-mavx512vnni", "-mavx512bf16")
_MMLA = ("-march=armv8.2-a+dotprod+bf16+i8mm", "-DFA_MMLA")
GENERIC = Target("generic", (), _FLOATS)
# Where int16 is missing, it multiplies no faster than float32.
TARGETS: dict[str, dict[str, Target]] = {
    "x86_64": {
        "avx2": Target("avx2", _AVX2, (*_FLOATS, *_INTEGERS)),
        "avx2_vnni": Target("avx2", (*_AVX2, "-mavxvnni"), _INTEGERS, ("avx2",)),
        "avx512": Target("avx512", _AVX512, (*_FLOATS, "int8")),
        "avx512_vnni": Target("avx512", (*_AVX512, "-mavx512vnni"), _INTEGERS, ("avx512",)),
        "avx512_bf16": Target("avx512", _BF16, ("dot",), ("avx512", "avx512_vnni")),
        "amx": Target(
            "avx512", (*_BF16, "-mamx-tile", "-mamx-bf16"), _TILES, ("avx512", "avx512_vnni")
        ),
    },
    "aarch64": {
        "neon": Target("neon", (), (*_FLOATS, "int8")),
        "neon_dot": Target("neon", ("-march=armv8.2-a+dotprod",), ("int8",), ("neon",)),
        "neon_mm": Target("neon", _MMLA, ("int8", "mmla"), ("neon",)),
    },
}

# A test build runs the bfloat16 kernels' text on AVX2, with their instructions in plain C.
if os.environ.get("FASTATTN_PLAIN_TILES"):
    _PLAIN = (*_AVX2, '-DFA_TILES="../tests/native/plain_tiles.h"')
    TARGETS["x86_64"]["plain_pairs"] = Target("avx2", _AVX2, ("dot",), ("avx2",))
    TARGETS["x86_64"]["plain_tiles"] = Target("avx2", _PLAIN, _TILES, ("avx2", "plain_pairs"))


def _units_of(name: str, target: Target) -> list[Unit]:
    found = []
    for entry in target.entries:
        source, *defines = ENTRIES[entry]
        defines += [f'-DFA_SIMD="simd/{target.simd}.h"', f"-DENTRY=fa_{name}_{entry}"]
        if entry not in _FLOATS:
            defines.append("-Wno-unused-function")  # it needs little of the shared headers
        found.append(Unit(f"{name}_{entry}", f"kernel/{source}", (*target.flags, *defines)))
    return found


def units(
    machine: str,
    accepts: Callable[[tuple[str, ...]], bool] | None = None,
    targets: Collection[str] | None = None,
) -> list[Unit]:
    """List the translation units for a CPU family, such as "x86_64" or "aarch64".

    A target is left out if `accepts` says that the compiler lacks its flags, or if `targets` names
    neither it nor one that uses it. The generic target is always there.
    """
    known = TARGETS.get(machine, {})
    wanted = set(known) if targets is None else {name.replace("-", "_") for name in targets}
    wanted |= {used for name in wanted & set(known) for used in known[name].uses}
    built = {
        name: target
        for name, target in known.items()
        if name in wanted and (not accepts or not target.flags or accepts(target.flags))
    }
    defines = tuple(f"-DFA_HAS_{name.upper()}" for name in built)
    found = []
    for path in sorted(path.relative_to(FOLDER) for path in FOLDER.rglob("*.c")):
        if path.parts[0] != "kernel":
            name = "_".join(path.with_suffix("").parts)
            found.append(Unit(name, path.as_posix(), defines if path.stem == "kernel_sets" else ()))
    for name, target in {"generic": GENERIC, **built}.items():
        found += _units_of(name, target)
    return found
