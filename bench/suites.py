"""Finds the rows that a command asks for, runs them, and records the machine and every figure."""

import importlib
import importlib.metadata
import json
import platform
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import fastattn

from .lib.rows import Group, Result, Settings, Skipped
from .lib.tables import results_table

#: Each is a package whose `MODULES` have `GROUPS`. No two groups have the same name.
SUITES = ("kernels", "options", "threads", "race", "jobs", "accuracy")
PACKAGES = ("numpy", "torch", "onnxruntime", "openvino", "jax", "transformers", "diffusers")
PACKAGES += ("sentence-transformers",)


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _absent(error: ModuleNotFoundError) -> str:
    """Say which optional package is missing. A missing module of our own is a fault."""
    package = (error.name or "bench").partition(".")[0]
    if package in ("bench", "fastattn"):
        raise error
    return f"{package} is not installed"


def load(suites: Iterable[str]) -> tuple[dict[str, Group], dict[str, str]]:
    """Return the suites' groups, and for each module that cannot be imported here the reason."""
    groups, skipped = {}, {}
    for suite in suites:
        for name in importlib.import_module(f"bench.{suite}").MODULES:
            try:
                groups |= importlib.import_module(f"bench.{suite}.{name}").GROUPS
            except ModuleNotFoundError as error:
                skipped[f"bench/{suite}/{name}.py"] = _absent(error)
    return groups, skipped


def matching(names: Iterable[str], patterns: str) -> list[str]:
    return [name for name in names if any(fnmatchcase(name, x) for x in patterns.split())]


def select(
    groups: Mapping[str, Group], patterns: Sequence[str], quick: bool
) -> dict[str, list[str]]:
    """Return the rows of each group that GROUP, GROUP/ROW or ROW name. Each may be a pattern."""
    chosen: dict[str, set[str]] = {name: set() for name in groups}
    for pattern in patterns or ["*"]:
        of_group, slash, of_row = pattern.partition("/")
        names, found = matching(groups, of_group), False
        for name in names if names or slash else groups:
            group = groups[name]
            if names and not slash:
                rows = matching(group.rows, group.quick) if quick else []
                if not rows and not (quick and of_group == "*"):
                    rows = matching(group.rows, group.usual)
            else:
                rows = matching(group.rows, of_row if slash else pattern)
            chosen[name].update(rows)
            found |= bool(rows)
        if patterns and not found:
            raise ValueError(f"{pattern!r} names no row that can run here; --list shows them")
    return {
        name: [x for x in groups[name].rows if x in rows] for name, rows in chosen.items() if rows
    }


def _cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


class Run:
    """Prints each group's table, and saves after each row, so that a run may be cut short."""

    def __init__(self, cpu: str | None, threads: int, quick: bool, path: Path | None) -> None:
        installed = {x.name: x.version for x in importlib.metadata.distributions()}
        versions = {name: installed[name] for name in PACKAGES if name in installed}
        self.path = path
        self.record: dict[str, Any] = {
            "cpu": cpu or _cpu(),
            "kernels": fastattn._core.selected(),
            "bfloat16": None,
            "threads": threads,
            "quick": quick,
            "versions": {"fastattn": fastattn.__version__, **versions},
            "skipped": {},
            "failed": {},
            "rows": {},
        }
        software = ", ".join(" ".join(pair) for pair in self.record["versions"].items())
        print("{cpu}, {kernels} kernels, threads: {threads};".format(**self.record), software)

    def measure(self, name: str, group: Group, rows: Sequence[str], settings: Settings) -> None:
        results: dict[str, Result] = {}
        for number, row in enumerate(rows, 1):
            progress(f"[{number}/{len(rows)}] {name}/{row}")
            try:
                given = group.rows[row](settings)
            except Skipped as reason:
                self.record["skipped"][f"{name}/{row}"] = str(reason)
            except ModuleNotFoundError as error:
                self.record["skipped"][f"{name}/{row}"] = _absent(error)
            except Exception as error:  # the other rows still count, and the exit status tells
                traceback.print_exc()
                self.record["failed"][f"{name}/{row}"] = f"{type(error).__name__}: {error}"
            else:
                for result in given if isinstance(given, list) else [given]:
                    results[f"{row} {result.part}".strip()] = result
            self._save(name, results)
        if results:
            if group.summary and (summary := group.summary(results, settings)):
                results["all"] = summary
                self._save(name, results)
            print(f"\n## {name}\n\n{group.about}\n\n{results_table(results)}", flush=True)

    def _save(self, group: str, results: Mapping[str, Result]) -> None:
        for row, x in results.items():
            entry = {"figures": x.figures, "target": x.target, "met": x.met(), "notes": x.notes}
            entry = {key: value for key, value in {**entry, **x.raw}.items() if value}
            self.record["rows"][f"{group}/{row}"] = entry
        # Only a call shows whether the system allows AMX.
        self.record["bfloat16"] = fastattn._core.arithmetic("bfloat16", "highest")
        if self.path:
            partial = self.path.with_name(f"{self.path.name}.partial")
            partial.write_text(as_json(self.record), encoding="utf-8")
            partial.replace(self.path)

    def finish(self) -> int:
        """List what was skipped and what failed, and return the exit status."""
        self._save("", {})
        for kind in "skipped", "failed":
            rows: dict[str, list[str]] = {}
            for row, reason in self.record[kind].items():
                rows.setdefault(reason, []).append(row)
            for reason, names in rows.items():
                print(f"\n{kind.capitalize()} {', '.join(names)}: {reason}")
        return int(bool(self.record["failed"]))


def as_json(record: Mapping[str, Any]) -> str:
    """Give each row one line, with numbers of four digits: these files are kept and compared."""
    short = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.4g}"))
    rows = [f"  {json.dumps(name)}: {json.dumps(row)}" for name, row in short.pop("rows").items()]
    head = json.dumps(short, indent=1).removesuffix("\n}")
    return head + ',\n "rows": {\n' + ",\n".join(rows) + "\n }\n}\n"
