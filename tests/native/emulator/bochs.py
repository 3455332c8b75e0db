"""Runs x86-64 Linux programs on an emulated Sapphire Rapids, which has every instruction we use.

The machine has no disk and no network. It boots Debian's kernel from a CD image, with the programs
and their libraries as its only files.
"""

from __future__ import annotations

import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .build_bochs import installed, output

PATIENCE = 1500  # seconds

BOOT_FILES = ("/usr/lib/ISOLINUX/isolinux.bin", "/usr/lib/syslinux/modules/bios/ldlinux.c32")
KERNEL_OPTIONS = (
    "console=ttyS0,115200",
    "clearcpuid=fsrm",  # Linux hangs on Bochs's fast short string moves
    *("reboot=t", "panic=-1"),  # by a triple fault, which ends Bochs
    # These only shorten the start.
    *("quiet", "mitigations=off", "cryptomgr.notests", "init_on_alloc=0"),
)
# With five levels of page tables, Bochs stops in the firmware.
MACHINE = """
cpu: model=sapphire_rapids, exclude_features=la57, ips=200000000, reset_on_triple_fault=0
megs: 1024
romimage: file={home}/bios, options=fastboot
vgaromimage: file={home}/vgabios
ata0-master: type=cdrom, path=boot.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
log: log
error: action=ignore
panic: action=fatal
"""


def _pack_files(commands: Sequence[Sequence[object]], root: Path) -> bytes:
    root.mkdir()
    output("gcc", "-O1", "-static", "-s", Path(__file__).with_name("init.c"), "-o", root / "init")
    for program in {str(command[0]) for command in commands}:
        libraries = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        for path in program, *re.findall(r"(/\S+) \(0x", libraries):
            copy = root / path.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, copy)
    (root / "commands").write_text("".join(f"{' '.join(map(str, x))}\n" for x in commands))
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    return output("cpio", "--quiet", "-o", "-H", "newc", given=names.encode(), folder=root)


def run(commands: Sequence[Sequence[object]]) -> None:
    """Run the commands in turn, and print what they do. Programs need absolute paths."""
    home = installed()
    with tempfile.TemporaryDirectory() as scratch:
        folder, disc = Path(scratch), Path(scratch, "disc")
        disc.mkdir()
        (disc / "files").write_bytes(_pack_files(commands, folder / "root"))
        for path in *BOOT_FILES, home / "linux":
            shutil.copy(path, disc)
        options = " ".join(KERNEL_OPTIONS)
        (disc / "isolinux.cfg").write_text(f"default linux initrd=files {options}\n")
        bootable = "-b", "isolinux.bin", "-no-emul-boot", "-boot-load-size", 4, "-boot-info-table"
        output("genisoimage", "-quiet", *bootable, "-o", folder / "boot.iso", disc)
        (folder / "machine").write_text(MACHINE.format(home=home))
        console = folder / "console"
        console.touch()
        try:
            # It always exits with 1.
            done = subprocess.run(
                [home / "bochs", "-q", "-f", "machine"],
                stdin=subprocess.DEVNULL,
                cwd=folder,
                capture_output=True,
                timeout=PATIENCE,
            )
        finally:
            printed = console.read_text(errors="replace")
            print(printed, end="", flush=True)
        if "wait status 0" not in printed.splitlines():
            raise SystemExit(f"it failed under Bochs, which said: {done.stderr[-500:].decode()}")
