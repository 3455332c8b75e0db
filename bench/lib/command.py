"""What the commands share: their arguments, their start, their tables and their JSON."""

from __future__ import annotations

import argparse
import fnmatch
import importlib.metadata
import importlib.util
import json
import multiprocessing
import os
import platform
import sys
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import fastattn

from .peers import PEERS, missing

Record = dict[str, Any]


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def output_file(text: str) -> Path:
    """Refuse a bad path now, and not after minutes of measuring."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, not {text}")
    return path


def parser(
    doc: str | None,
    rows: Collection[str],
    *,
    seconds: float | None = None,
    peers: Sequence[str] = (),
    other_peers: Sequence[str] = (),
    threads: int | None = None,
) -> argparse.ArgumentParser:
    """Return the common arguments. `seconds`, `peers` and `threads` are the defaults."""

    def matching(pattern: str) -> list[str]:
        if found := fnmatch.filter(rows, pattern):
            return found
        raise argparse.ArgumentTypeError(f"{pattern!r} matches none of: {' '.join(rows)}")

    result = argparse.ArgumentParser(description=doc, epilog=f"rows: {' '.join(rows)}")
    result.set_defaults(all_rows=list(rows), peers=[])
    add = result.add_argument
    add("rows", nargs="*", type=matching, metavar="ROW", help="names or patterns (default: all)")
    threads = threads or fastattn.get_num_threads()
    add("--threads", type=positive(int), default=threads, help="default: %(default)s")
    add("--json", type=output_file, metavar="FILE", help="also save the measurements")
    if seconds is not None:
        about = "how long the turns of each row go on (default: %(default)s)"
        add("--seconds", type=positive(float), default=seconds, help=about)
        about = "the least number of turns for each contender (default: %(default)s)"
        add("--rounds", type=positive(int), default=3, help=about)
    if peers:
        about = f"default: {' '.join(peers)}"
        add("--peers", nargs="+", choices=[*peers, *other_peers, "none"], default=peers, help=about)
    return result


def start(args: argparse.Namespace) -> argparse.Namespace:
    """Resolve the rows and the peers, and set the threads. This may restart the program."""
    peers = [peer for peer in dict.fromkeys(args.peers) if peer != "none"]
    # A BLAS reads its settings as it loads, and NumPy has already loaded it.
    forced = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")
    wanted = {name: value for name, value in os.environ.items() if name not in forced}
    for name in ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS"):
        wanted[name] = str(args.threads)
    if wanted != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], wanted)
    for peer in peers:
        if missing(peer):
            progress(f"skipping {PEERS[peer].title}: {' and '.join(missing(peer))} not installed")
    args.peers = [peer for peer in peers if not missing(peer)]
    args.rows = list(dict.fromkeys(row for rows in args.rows for row in rows)) or args.all_rows
    fastattn.set_num_threads(args.threads)
    return args


def require(*packages: str) -> None:
    if absent := [name for name in packages if importlib.util.find_spec(name) is None]:
        raise SystemExit(f"this needs {' and '.join(absent)}: see docs/benchmarks.md")


def each(names: Collection[str], run: Callable[[str], Record | None]) -> list[Record]:
    """Run the rows, showing progress. One that cannot run on this machine returns None."""
    records = []
    for number, name in enumerate(names, 1):
        progress(f"[{number}/{len(names)}] {name}")
        if record := run(name):
            records.append(record)
    if not records:
        raise SystemExit("none of these rows can run here")
    return records


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def table(rows: Sequence[dict[str, str]]) -> str:
    """Return a Markdown table of the first row's columns, without those that are empty."""
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [names, *([row[name] for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def report(args: argparse.Namespace, records: list[Record], *blocks: str, **more: Any) -> Record:
    """Print the machine and `blocks`, and return the whole run, which `--json` saves."""
    versions = {"fastattn": fastattn.__version__}
    for peer in args.peers:
        versions[PEERS[peer].title] = importlib.metadata.version(PEERS[peer].packages[0])
    kernels = fastattn._core.selected()
    machine = f"{_cpu()}, {kernels} kernels, {args.threads} thread{'s' * (args.threads > 1)}"
    software = ", ".join(f"{name} {version}" for name, version in versions.items())
    print("\n\n".join(filter(None, [f"{machine}; {software}", *blocks])))
    run = {"machine": machine, "threads": args.threads, "versions": versions, **more}
    run["rows"] = records
    if args.json:
        args.json.write_text(json.dumps(run, indent=1) + "\n")
    return run
