"""Builds Bochs 3.0, the first release with AMX, from Debian 13's source, and keeps it in a cache.

Debian's own binary will not do: it cannot run Linux with AMX until `PATCHES` are applied.
"""

from __future__ import annotations

import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

# Each is a file in cpu/, a regular expression that must match, and its replacement.
PATCHES = (
    # Signed byte products treat their bytes as unsigned.
    ("avx/amx.cc", r"Bit32s(?=\([xy]byte)", "Bit8s"),
    # XSAVE swaps a tile's rows with its width, saves half of the rows, and inverts "in use".
    ("xsave.cc", r"(vmm16u\(8\+n\) +=.*\.)rows", r"\1bytes_per_row"),
    ("xsave.cc", r"(vmmubyte\(48\+n\) +=.*\.)bytes_per_row", r"\1rows"),
    ("xsave.cc", r"(?<=row < )BX_TILE_REGISTERS", "BX_TILE_MAX_ROWS"),
    ("xsave.cc", r"(?<=tile_use_tracker )== 0(?=\);)", "!= 0 && !xfd[0]"),
    # vcvtne2ps2bf16 reads its upper half from past the end of its operand.
    ("avx/avx512_bf16.cc", r"(?<=to_bfloat16\(op1\.vmm32u\()n", "n - DWORD_ELEMENTS(len)"),
    # sttilecfg is decoded with the wrong W bit.
    ("decoder/fetchdecode_opmap_avx.cc", r"VEX_W1(?=.*BX_IA_STTILECFG)", "VEX_W0"),
    # Rewritten code can stay in the cache of decoded instructions.
    ("icache.h", r"line_mask(?= > mask\) break)", "line_mask / 2"),
    # Linux enables AMX only with XFD, which traps a thread's first use of the tiles. These add its
    # two registers (for one CPU), its two bits in CPUID, and the trap.
    ("cpu.h", r"#define BX_CPU_H\n", r"\g<0>extern Bit64u xfd[2];\n"),
    (
        "msr.cc",
        r"#define LOG_THIS.*\n",
        r"\g<0>Bit64u xfd[2];\n#define XFD (index - BX_MSR_IA32_XFD)\n",
    ),
    ("msr.cc", r"::rdmsr\(.*\n\{", r"\g<0> if (XFD < 2) return *msr = xfd[XFD], true;"),
    ("msr.cc", r"::wrmsr\(.*\n\{", r"\g<0> if (XFD < 2) return xfd[XFD] = val_64, true;"),
    ("cpuid.cc", r"(?<=leaf->eax \|= )\(1<<3\);", "3 << 3;"),
    (
        "cpuid.cc",
        r"leaf->ecx = \(cpu->ia32_xss_suppmask.*",
        r"\g<0> leaf->ecx |= (subfunction == 18) << 2;",
    ),
    (
        "avx/amx.cc",
        r"::(check_tile|TILEZERO_Tnnn)\(.*\n\{",
        r"\g<0> if (xfd[0]) xfd[1] = xfd[0], exception(BX_NM_EXCEPTION, 0);",
    ),
)
OPTIONS = (
    *("--with-nogui", "--disable-plugins", "--disable-docbook", "--disable-readline"),
    *("--enable-all-optimizations", "--enable-pci"),
    *("--enable-x86-64", "--enable-avx", "--enable-evex", "--enable-amx"),
    *("CFLAGS=-O1", "CXXFLAGS=-O1"),  # building takes longer than the tests do
)
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def output(*command: object, folder: Path | None = None, given: bytes | None = None) -> bytes:
    return subprocess.check_output([str(word) for word in command], cwd=folder, input=given or b"")


def _unpack(package: Path, member: str, to: Path) -> None:
    files = output("dpkg-deb", "--fsys-tarfile", package)
    to.write_bytes(output("tar", "xO", "--wildcards", member, given=files))


def _download(folder: Path) -> None:
    """Fetch the system's current kernel, and Debian 13's Bochs and ROMs. Nothing is installed."""
    apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root"]
    depends = output("apt-cache", "depends", "linux-image-cloud-amd64").decode()
    output(*apt, "download", re.findall(r"Depends: (\S+)", depends)[0], folder=folder)

    mirror = output(*apt, "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[0]
    source = f"[signed-by={KEYRING}] {mirror.decode()} trixie main\n"
    (folder / "sources.list").write_text(f"deb {source}deb-src {source}")
    (folder / "lists/partial").mkdir(parents=True)
    apt += [f"-oDir::Etc::SourceList={folder}/sources.list", "-oDir::Etc::SourceParts=/dev/null"]
    apt += [f"-oDir::State::Lists={folder}/lists", f"-oDir::Cache={folder}"]
    apt += ["-oDir::State::status=/dev/null"]
    output(*apt, "update", folder=folder)
    output(*apt, "source", "--download-only", "bochs", folder=folder)
    output(*apt, "download", "bochsbios", "vgabios", folder=folder)


def _compile(source: Path) -> Path:
    for name, pattern, replacement in PATCHES:
        path = source / "cpu" / name
        text, count = re.subn(pattern, replacement, path.read_text("latin-1"))
        if not count:
            raise SystemExit(f"Bochs's cpu/{name} has no {pattern}")
        path.write_text(text, "latin-1")
    for command in ("./configure", "-q", *OPTIONS), ("make", f"-j{os.cpu_count()}", "bochs"):
        done = subprocess.run(command, cwd=source, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"Bochs did not build: {done.stderr[-2000:]}")
    return source / "bochs"


def installed() -> Path:
    """Return a folder with `bochs`, `bios`, `vgabios` and `linux`, which is built if need be."""
    recipe = hashlib.sha256(repr((PATCHES, OPTIONS)).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = cache / f"fastattn-bochs-{recipe}"
    if home.exists():
        return home
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        folder, ready = Path(scratch), Path(scratch, "ready")
        _download(folder)
        ready.mkdir()
        _unpack(next(folder.glob("linux-image*.deb")), "./boot/vmlinuz*", ready / "linux")
        _unpack(next(folder.glob("bochsbios*.deb")), "*/bochs/BIOS-bochs-latest", ready / "bios")
        _unpack(next(folder.glob("vgabios*.deb")), "*/vgabios/vgabios.bin", ready / "vgabios")
        output("tar", "xf", next(folder.glob("bochs_3.0*.orig.tar.*")), folder=folder)
        _compile(folder / "bochs-3.0").rename(ready / "bochs")
        ready.rename(home)
    return home
