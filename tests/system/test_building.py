"""What the build makes of unusual compilers and flags. `.ci/run` builds with real ones."""

import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from children import linux_only

CORE = Path(__file__).parents[2] / "csrc"
if not (CORE.exists() and shutil.which("cc")):
    pytest.skip("needs the source and a compiler", allow_module_level=True)
tools = SimpleNamespace(**runpy.run_path(str(CORE / "toolchain.py")))
pytestmark = linux_only

# Stands in for Apple's compiler, which builds for the architecture that -arch names. It refuses a
# flag or a source of the other one, and the flags in $LACKS. Its output is its command line.
APPLE_CC = """#!/bin/sh
all="$*"
for flag in $LACKS; do case "$all" in *"$flag"*) exit 1 ;; esac; done
case "$all" in
*-arch*-arch*) exit 1 ;;
*"-arch arm64"*) other='__x86_64__|avx' ;;
*) other='__aarch64__|neon|armv8' ;;
esac
while [ "$1" != -c ]; do shift; done
case "$2" in */probe.c) ! grep -Eq "$other" "$2" || exit 1 ;; esac
! echo "$all" | grep -Eq "$other" && echo "$all" >"$4"
"""


def build_with(flags, folder):
    """Return each object's command, by the unit's name and the architecture's number."""
    compiler = folder / "cc"
    compiler.write_text(APPLE_CC)
    compiler.chmod(0o755)
    objects = map(Path, tools.compile_core([str(compiler), *flags.split()], folder / "built"))
    return {path.stem: path.read_text().split() for path in objects}


def test_a_universal_build_gives_each_architecture_its_own_units(tmp_path):
    built = build_with("-arch arm64 -g -arch x86_64", tmp_path)
    for number, machine in enumerate(("aarch64", "x86_64")):
        wanted = {f"{unit.name}.{number}" for unit in tools.UNITS["units"](machine)}
        assert {name for name in built if name.endswith(f".{number}")} == wanted
    assert (
        "-DFA_HAS_NEON" in built["runtime_kernel_sets.0"]
        and "-DFA_HAS_AVX2" in built["runtime_kernel_sets.1"]
    )


def test_targets_that_the_compiler_lacks_are_left_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("LACKS", "-mavx512bf16 -mavxvnni")
    built = build_with("", tmp_path)
    assert "avx512_vnni_int8.0" in built
    assert not [name for name in built if name.startswith(("avx512_bf16", "avx2_vnni", "amx"))]
    assert "-DFA_HAS_AVX512_BF16" not in built["runtime_kernel_sets.0"]
    assert "avx512_bf16" in capsys.readouterr().out


INEXACT = ["-ffast-math", "-Ofast", "-ffinite-math-only", "-funsafe-math-optimizations"]


def test_inexact_flags_are_dropped(tmp_path):
    for command in build_with(" ".join([*INEXACT, "-pipe"]), tmp_path).values():
        assert "-pipe" in command and not set(INEXACT) & set(command)


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_one_that_gets_through_is_refused(flag):
    command = ["cc", flag, "-E", CORE / "runtime/float_state.h"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "IEEE" in done.stderr


def test_the_real_compiler_is_asked():
    assert tools.accepts(("cc",), ["-O1"]) and not tools.accepts(("cc",), ["-mno-such-thing"])


def test_windows_without_clang_is_told_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setenv("CC", "cl.exe")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit, match="pip install ziglang"):
        tools.clang_for_windows("x86_64")
