"""Builds one abi3 extension for the baseline CPU, with each target under its own flags."""

from __future__ import annotations

import os
import platform
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

UNITS = runpy.run_path("csrc/units.py")


def machine() -> str:
    """The CPU family to build for. On macOS, ARCHFLAGS may ask for the other one."""
    name = (os.environ.get("ARCHFLAGS", "").split() or [platform.machine()])[-1].lower()
    return {"arm64": "aarch64", "amd64": "x86_64"}.get(name, name)


class BuildTargets(build_ext):
    def build_extension(self, extension: Extension) -> None:
        def compile_unit(unit: Any) -> str:
            (built,) = self.compiler.compile(
                [f"csrc/{unit.source}"],
                output_dir=f"{self.build_temp}/{unit.name}",
                extra_postargs=[*UNITS["COMMON_FLAGS"], "-fno-wrapv", "-g0", *unit.flags],
            )
            return str(built)

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            extension.extra_objects = list(pool.map(compile_unit, UNITS["units"](machine())))
        super().build_extension(extension)


# Hidden visibility leaves the init function as the only export. Nothing needs the other names.
STRIP = ["-Wl,-x"] if sys.platform == "darwin" else ["-s"]
# Warnings that only the generated code raises.
CYTHON_NOISE = ["-Wno-sign-compare", "-Wno-unused-parameter"]

core = Extension(
    "fastattn._core",
    ["fastattn/_core.pyx"],
    include_dirs=["csrc"],
    depends=sorted(str(path) for path in Path("csrc").rglob("*.[ch]")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=["-O2", "-g0", "-fvisibility=hidden", *CYTHON_NOISE],
    extra_link_args=STRIP,
    libraries=["m", "pthread", "dl"] if sys.platform == "linux" else [],
)

setup(
    ext_modules=cythonize([core], build_dir="build"),
    cmdclass={"build_ext": BuildTargets},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
