"""Runs x86-64 Linux programs on an emulated CPU with AVX-512 and VNNI: Debian's Bochs.

The machine has no disk and no network. It boots Debian's kernel from a CD image, with the programs
and their libraries as its only files.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

PATIENCE = 1500  # seconds

BOOT_FILES = ("/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32")
KERNEL_OPTIONS = (
    "console=ttyS0,115200",
    # Bochs 2.7 reports a wrong size for the compact XSAVE area, at which Linux turns AVX off; and
    # Linux hangs on its fast short string moves.
    "clearcpuid=xsaves,xsavec,pku,fsrm",
    # These only shorten the start.
    *("quiet", "mitigations=off", "cryptomgr.notests", "init_on_alloc=0"),
)
MACHINE = """
cpu: model=tigerlake, ips=200000000, reset_on_triple_fault=0
megs: 1024
romimage: file=/usr/share/bochs/BIOS-bochs-latest, options=fastboot
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
log: log
error: action=ignore
panic: action=fatal
"""


def _output(*command: object, **options: object) -> bytes:
    return subprocess.check_output([str(word) for word in command], **options)


def _fetch_kernel(to: Path) -> None:
    """Unpack the current kernel, without installing it. Its package's name holds its version."""
    depends = _output("apt-cache", "depends", "linux-image-cloud-amd64").decode()
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o777)  # apt downloads as another user
        _output("apt-get", "-qq", "download", re.findall(r"Depends: (\S+)", depends)[0], cwd=folder)
        files = _output("dpkg-deb", "--fsys-tarfile", *Path(folder).glob("*.deb"))
        to.write_bytes(_output("tar", "xO", "--wildcards", "./boot/vmlinuz*", input=files))


def _pack_files(commands: Sequence[Sequence[object]], root: Path) -> bytes:
    root.mkdir()
    _output("gcc", "-O1", "-static", "-s", Path(__file__).with_name("init.c"), "-o", root / "init")
    for program in {str(command[0]) for command in commands}:
        libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        for path in program, *re.findall(r"(/\S+) \(0x", libraries):
            copy = root / path.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    (root / "commands").write_text("".join(f"{' '.join(map(str, x))}\n" for x in commands))
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    return _output("cpio", "--quiet", "-o", "-H", "newc", input=names.encode(), cwd=root)


def run(commands: Sequence[Sequence[object]]) -> None:
    """Run the commands in turn, and print what they do. Programs need absolute paths."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, disc = Path(scratch), Path(scratch, "disc")
        disc.mkdir()
        _fetch_kernel(disc / "linux")
        (disc / "files").write_bytes(_pack_files(commands, folder / "root"))
        for path in BOOT_FILES:
            shutil.copy(path, disc)
        options = " ".join(KERNEL_OPTIONS)
        (disc / "isolinux.cfg").write_text(f"default linux initrd=files {options}\n")
        bootable = "-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", 4, "-boot-info-table"
        _output("genisoimage", "-quiet", *bootable, "-o", folder / "boot.iso", disc)
        (folder / "machine").write_text(MACHINE)
        console = folder / "console"
        console.touch()
        try:
            # Debian's build starts in its debugger, which "c" continues. It always exits with 1.
            done = subprocess.run(
                ["bochs", "-f", "machine"],
                input=b"c\n",
                cwd=folder,
                env=os.environ | {"TERM": "dumb"},
                capture_output=True,
                timeout=PATIENCE,
            )
        finally:
            printed = console.read_text(errors="replace")
            print(printed, end="", flush=True)
        if "wait status 0" not in printed.splitlines():
            raise SystemExit(f"it failed under Bochs, which said: {done.stderr[-500:].decode()}")
