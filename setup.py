"""Builds one abi3 extension for the baseline CPU, with each target under its own flags."""

from __future__ import annotations

import runpy
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

tools = SimpleNamespace(**runpy.run_path("csrc/toolchain.py"))

# _PYTHON_HOST_PLATFORM changes this, for a cross build.
PLATFORM = sysconfig.get_platform()
WINDOWS = {"win-amd64": "x86_64", "win-arm64": "aarch64", "win32": "x86"}


class BuildTargets(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        if PLATFORM in WINDOWS:
            return f"{Path(*fullname.split('.'))}.pyd"
        return super().get_ext_filename(fullname)

    def build_extension(self, extension: Extension) -> None:
        if PLATFORM in WINDOWS:
            self.build_for_windows(extension)
            return
        compiler = self.compiler
        compiler.compiler_so = command = list(tools.exact(compiler.compiler_so))
        compiler.linker_so = list(tools.exact(compiler.linker_so))
        if sys.platform == "darwin":
            from _osx_support import compiler_fixup

            command = compiler_fixup(command, [])  # as setuptools does, for ARCHFLAGS and the SDK
        # For a universal binary, the linker takes each architecture's objects and skips the others.
        extension.extra_objects = tools.compile_core(command, Path(self.build_temp))
        super().build_extension(extension)

    def build_for_windows(self, extension: Extension) -> None:
        """Call Clang directly, since setuptools knows only MSVC and GCC there."""
        clang = tools.clang_for_windows(WINDOWS[PLATFORM])
        command = tools.exact([*clang, *tools.words_of("CPPFLAGS"), *tools.words_of("CFLAGS")])
        objects = tools.compile_core(command, Path(self.build_temp))
        flags = [f"-D{name}={value}" for name, value in extension.define_macros]
        flags += ["-DMS_WIN64"] * (PLATFORM != "win32")  # pyconfig.h may work it out only for MSVC
        flags += [f"-I{folder}" for folder in (*extension.include_dirs, *self.include_dirs)]
        flags += [*extension.extra_compile_args, *extension.extra_link_args, "-shared"]
        flags += tools.exact(tools.words_of("LDFLAGS"))
        flags += [f"-L{folder}" for folder in self.library_dirs if Path(folder).is_dir()]
        # Linked apart, because the linker leaves files beside its output that no wheel needs.
        linked = Path(self.build_temp, "_core.pyd")
        tools.run(*command, *flags, *extension.sources, *objects, "-lpython3", "-o", linked)
        destination = Path(self.get_ext_fullpath(extension.name))
        destination.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(linked), str(destination))


# Hidden visibility leaves the init functions as the only exports. Nothing needs the other names.
STRIP = ["-Wl,-x"] if PLATFORM.startswith("macosx") else ["-s"]
# Warnings that only the generated code raises.
CYTHON_NOISE = ["-Wno-sign-compare", "-Wno-unused-parameter"]

DIRECTIVES = {
    "language_level": 3,
    "infer_types": True,
    "boundscheck": False,
    "wraparound": False,
    "cdivision": True,
    "cpow": True,
    "auto_pickle": False,
    "binding": False,
}
modules = cythonize("fastattn/**/*.pyx", build_dir="build", compiler_directives=DIRECTIVES)

# One library holds all the modules, so that they share one C core. _core.pyx loads them.
core = Extension(
    "fastattn._core",
    sorted(source for module in modules for source in module.sources),
    include_dirs=["csrc"],
    depends=sorted(str(path) for path in Path("csrc").rglob("*.[ch]")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
    extra_compile_args=["-O2", "-g0", "-fvisibility=hidden", *CYTHON_NOISE],
    extra_link_args=STRIP,
    libraries=["m", "pthread", "dl"] if PLATFORM.startswith("linux") else [],
)

setup(
    ext_modules=[core],
    cmdclass={"build_ext": BuildTargets},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
