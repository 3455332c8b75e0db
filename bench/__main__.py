"""Measure fastattn's speed, memory and error. docs/benchmarks.md describes the method."""

import argparse
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import fastattn

from . import suites
from .lib.baselines import BASELINES, missing
from .lib.rows import Group, Settings

QUICK_SECONDS, QUICK_ROUNDS = 0.4, 2


def _positive(kind: Callable[[str], Any]) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < float("inf"):
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def _output_file(text: str) -> Path:
    path = Path(text)
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be a file in a folder that exists, not {text}")
    return path


def _checkout(text: str) -> Path:
    if not any(Path(text, "fastattn").glob("_core*.so")):
        raise argparse.ArgumentTypeError(f"must be a checkout that is built in place, not {text}")
    return Path(text).resolve()


def _parser() -> argparse.ArgumentParser:
    about = {name: importlib.import_module(f"bench.{name}").__doc__ for name in suites.SUITES}
    about["all"] = "All of those. The race needs --against."
    parser = argparse.ArgumentParser(
        "python -m bench",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:9} {text}" for name, text in about.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suite", choices=about, metavar="SUITE")
    add("rows", nargs="*", metavar="ROW", help="GROUP, GROUP/ROW or ROW; each may be a pattern")
    add("--list", action="store_true", help="show the groups and rows, and measure nothing")
    add("--quick", action="store_true", help="a few rows of the main groups, each timed briefly")
    add("--json", type=_output_file, metavar="FILE", help="save the machine and every figure")
    add("--cpu", metavar="NAME", help="what to call this CPU (default: its model name)")
    add("--threads", type=_positive(int), default=fastattn.get_num_threads())
    add("--seconds", type=_positive(float), help="how long each row's turns go on")
    add("--rounds", type=_positive(int), help="the least number of turns for each call")
    add("--baselines", nargs="+", choices=[*BASELINES, "none"], help="default: each group's own")
    add("--against", type=_checkout, metavar="DIR", help="the other build of the race")
    add("--cpu-time", action="store_true", help="race in CPU time, for a busy machine")
    add("--ggml", type=Path, metavar="DIR", help="race the caches against DIR/libggml-cpu.so")
    return parser


def _set_threads(threads: int) -> None:
    """Libraries read these variables as they load, and NumPy has. So this restarts the program."""
    forced = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")  # which would slow the baseline
    wanted = {name: value for name, value in os.environ.items() if name not in forced}
    wanted |= {f"{x}_NUM_THREADS": str(threads) for x in ("FASTATTN", "OMP", "OPENBLAS", "MKL")}
    wanted |= {"VECLIB_MAXIMUM_THREADS": str(threads), "MKL_DYNAMIC": "FALSE"}
    if wanted != os.environ:
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], wanted)


def _list(groups: Mapping[str, Group]) -> None:
    print("Rows in brackets run only when they are named. --quick runs those with a star.")
    for name, group in groups.items():
        usual, quick = (suites.matching(group.rows, x) for x in (group.usual, group.quick))
        rows = [x + "*" * (x in quick) if x in usual + quick else f"[{x}]" for x in group.rows]
        print(f"\n{name}: {group.about}\n  {' '.join(rows)}")


def _settings(args: argparse.Namespace, group: Group, skipped: dict[str, str]) -> Settings:
    wanted = [x for x in args.baselines or group.baselines if x != "none"]
    for name in filter(missing, wanted):
        skipped[BASELINES[name].title] = f"{missing(name)[0]} is not installed"
    return Settings(
        args.threads,
        args.seconds or (QUICK_SECONDS if args.quick else group.seconds),
        args.rounds or (min(QUICK_ROUNDS, group.rounds) if args.quick else group.rounds),
        [name for name in wanted if not missing(name)],
        args.against,
        args.ggml,
        args.cpu_time,
    )


def main() -> int:
    parser = _parser()
    args = parser.parse_intermixed_args()
    if args.suite == "race" and not (args.against or args.list):
        parser.error("the race needs --against")
    if args.against and args.suite not in ("race", "all"):
        parser.error("--against is for the race")
    if args.cpu_time and (args.suite, args.threads) != ("race", 1):
        parser.error("--cpu-time is for the race, with --threads 1")
    _set_threads(args.threads)
    every = [x for x in suites.SUITES if x != "race" or args.against or args.list]
    groups, skipped = suites.load(every if args.suite == "all" else [args.suite])
    for module, reason in skipped.items():
        suites.progress(f"skipping {module}: {reason}")
    if args.list:
        _list(groups)
        return 0
    try:
        chosen = suites.select(groups, args.rows, args.quick)
    except ValueError as error:
        parser.error(str(error))
    run = suites.Run(args.cpu, args.threads, args.quick, args.json)
    run.record["skipped"] |= skipped
    for name, rows in chosen.items():
        run.measure(name, groups[name], rows, _settings(args, groups[name], run.record["skipped"]))
    return run.finish()


if __name__ == "__main__":
    sys.exit(main())
