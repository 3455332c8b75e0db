"""Peak memory beyond the inputs and the result, against sequence length. Needs Linux."""

from __future__ import annotations

import argparse
import os
import re
import signal
import sys
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import fastattn

from . import targets
from .lib import command
from .lib.checking import Checker
from .lib.peers import PEERS, builders
from .lib.problems import Form, Problem, Shape, normal

LONGEST = 65536
ROWS = {str(length): (length, "plain") for length in (1024, 2048, 4096, 8192, 16384, LONGEST)}
ROWS |= {f"{LONGEST}-{kind}": (LONGEST, kind) for kind in ("options", "mask")}


def _problem(length: int, kind: str, D: int) -> Problem:
    shape = Shape(1, 1, 1, length, length, D)
    if kind == "plain":
        return shape.problem()
    # Masks and biases that depend on j - i alone are dense L x S views of 2L numbers.
    distance = np.arange(1 - length, length)
    options = {
        "key_mask": np.arange(length)[None] < length - 100,
        "bias": sliding_window_view(normal(len(distance)), length)[::-1],
        "window": (4095, 0),
        "softcap": 30.0,
        "alibi_slopes": np.array([0.01]),
        "sinks": np.array([0.5]),
    }
    if kind == "mask":
        options["mask"] = sliding_window_view(distance % 5 == 0, length)[::-1]
    return shape.problem(cache="float16", causal=True, **options)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])


def peak_bytes(call: Callable[[], Any]) -> tuple[Any, int]:
    """Return a call's result, and the most by which it raised this process's resident memory."""
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = _status("VmRSS")
    result = call()
    return result, _status("VmHWM") - before


def _extra_bytes(who: str, row: str, args: argparse.Namespace) -> int:
    """Run in a fresh process, whose allocator has nothing lying around to reuse."""
    signal.setitimer(signal.ITIMER_REAL, args.seconds)
    fastattn.set_num_threads(args.threads)

    def form(problem: Problem) -> Form:
        if who == "fastattn":
            return problem.ours()
        return next(iter(builders(who, problem, args.threads).values()))()

    form(_problem(16, "plain", args.head_dim)).call()  # loading the code is not the call's cost
    problem = _problem(*ROWS[row], args.head_dim)
    call, read = form(problem)
    result, peak = peak_bytes(call)
    Checker(problem, Form(lambda: result, read), who)
    return max(0, peak - problem.q.nbytes)


def _row(name: str, args: argparse.Namespace) -> command.Record:
    length, kind = ROWS[name]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    extra: dict[str, int | str] = {}
    for who in ["fastattn", *args.peers]:
        if who != "fastattn" and kind != "plain":
            extra[who] = ""
        elif who == "numpy" and 4 * length**2 > physical / 4:
            extra[who] = f"not run: its scores take {4 * length**2 / 1e9:.0f} GB"
        else:
            try:
                extra[who] = command.in_fresh_process(_extra_bytes, who, name, args)
            except BrokenProcessPool:
                extra[who] = f"died, or ran over {args.seconds:g} s"
    allowed = met = None
    if length == LONGEST:
        allowed = targets.memory_bytes(args.threads, length**2 * (kind == "mask"))
        met = isinstance(extra["fastattn"], int) and extra["fastattn"] < allowed
    arrays = _problem(length, kind, args.head_dim)
    own = 2 * arrays.q.nbytes + arrays.k.nbytes + arrays.v.nbytes
    return {"name": name, "arrays": own, "extra": extra, "target": allowed, "met": met}


def _cells(record: command.Record) -> dict[str, str]:
    def size(x: float | str) -> str:
        return x if isinstance(x, str) else f"{x / 1e6:,.1f} MB"

    cells = {"L = S": record["name"], "q, k, v, result": size(record["arrays"])}
    for who, extra in record["extra"].items():
        cells[PEERS[who].title if who in PEERS else who] = size(extra)
    cells["target"] = ""
    if record["target"]:
        cells["target"] = f"under {size(record['target'])} {'met' if record['met'] else 'MISSED'}"
    return cells


def main() -> None:
    parser = command.parser(__doc__, ROWS, peers=("torch", "numpy"))
    about = "the most that one measurement may take (default: %(default)s)"
    parser.add_argument("--seconds", type=command.positive(float), default=120, help=about)
    about = "D (default: %(default)s)"
    parser.add_argument("--head-dim", type=command.positive(int), default=16, help=about)
    args = command.start(parser.parse_args())
    if sys.platform != "linux":
        parser.error("this reads the peak from /proc, so it needs Linux")
    # Otherwise glibc keeps large freed blocks, and a call could reuse them unseen.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    records = command.each(args.rows, lambda name: _row(name, args))
    title = f"Peak memory beyond the inputs and the result; one head, D = {args.head_dim}"
    table = command.table([_cells(record) for record in records])
    command.report(args, records, title, table, head_dim=args.head_dim)


if __name__ == "__main__":
    main()
