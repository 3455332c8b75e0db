"""Fill docs/performance.md, and draw its chart, from the runs that are saved in bench/results.

A table stands between ``<!-- PATTERNS | FIGURES -->`` and ``<!-- end -->``. Both lists have "; "
between their items. "against" adds a column, and "notes" adds the rows' notes. Two tables
have other requests: ``machines``, and ``timed | KERNEL SETS``.
"""

import argparse
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .lib.tables import shown, table

Runs = dict[str, dict[str, Any]]  # by the title of their column

HERE = Path(__file__).parent
BLOCK = re.compile(r"(<!-- (?!end)([^\n]+) -->\n).*?(<!-- end -->)", re.S)


def load(folder: Path) -> Runs:
    """Join the files of one CPU, thread count, kernel set and version into one run."""
    records = [json.loads(x.read_text(encoding="utf-8")) for x in sorted(folder.glob("*.json"))]
    runs: Runs = {}
    for x in records:
        kernels = {other["kernels"] for other in records if other["cpu"] == x["cpu"]}
        threads = f"{x['threads']} thread{'s' * (x['threads'] > 1)}"
        parts = x["cpu"], *[x["kernels"]] * (len(kernels) > 1), threads, x["versions"]["fastattn"]
        run = runs.setdefault(", ".join(parts), x)
        run["rows"] |= x["rows"]
        run["quick"] |= x["quick"]
    return runs


def _machines(runs: Runs) -> str:
    def software(run: dict[str, Any]) -> str:
        versions = [" ".join(x) for x in run["versions"].items() if x[0] != "fastattn"]
        remarks = [run.get("about"), run["quick"] and "Short runs, with `--quick`."]
        return " ".join(filter(None, [", ".join(versions) + ".", *remarks]))

    lines = [
        {"CPU, threads, fastattn": title, "kernels": f"`{run['kernels']}`", "beside": software(run)}
        for title, run in runs.items()
    ]
    return table(lines, padded=False)


def _timed(names: list[str], runs: Runs) -> str:
    """Say who timed each kernel set, in each kind of arithmetic."""

    def by(name: str, group: str) -> str:
        found = {
            f"{run['cpu']}, {run['versions']['fastattn']}": None
            for run in runs.values()
            if run["kernels"] == name and any(row.startswith(f"{group}/") for row in run["rows"])
        }
        return "; ".join(found) or "untimed"

    groups = {"float32": "float32", "bfloat16": "bfloat16", "precision": '`"high"`, `"low"`'}
    lines = [{"kernels": f"`{x}`"} | {groups[g]: by(x, g) for g in groups} for x in names]
    return table(lines, padded=False)


def _cell(figures: dict[str, Any], names: list[str]) -> str:
    """Trailing zeros go, since a saved figure may be known to fewer digits than its format has."""
    rounded = {x: round(v, 2) for x, v in figures.items() if "relative" in x and type(v) is float}
    texts = [shown(name, (figures | rounded).get(name)) for name in names]
    texts = [re.sub(r"\.0(?= [mµsM])", "", re.sub(r"(\.\d+?)0+\b", r"\1", x)) for x in texts]
    return re.sub(r"(^-| / -)+$", "", " / ".join(x or "-" for x in texts))


def _figures(request: str, runs: Runs) -> str:
    patterns, wanted = (part.split("; ") for part in request.split(" | "))
    names = [x for x in wanted if x not in ("against", "notes")]
    one_group = len({pattern.partition("/")[0] for pattern in patterns}) == 1
    lines: dict[str, dict[str, str]] = {}
    notes = []
    for pattern in patterns:
        for title, run in runs.items():
            for row in [row for row in run["rows"] if fnmatchcase(row, pattern)]:
                saved, label = run["rows"][row], row.partition("/")[2] if one_group else row
                notes += [f"- {title}: {x}" for x in saved.get("notes", []) if "notes" in wanted]
                if cell := _cell(saved.get("figures", {}), names):
                    line = lines.setdefault(row, {"row": label})
                    if "against" in wanted:
                        line.setdefault("against", saved["figures"].get("against", ""))
                    line[title] = cell
    order = ["row", "against", *runs]
    used = [x for x in order if any(line.get(x) for line in lines.values())]
    cells = [{x: line.get(x) or " " for x in used} for line in lines.values()]
    parts = [cells and table(cells, padded=False), "\n".join(notes)]
    return "\n\n".join(filter(None, parts)) or "Not measured yet."


def filled(page: str, runs: Runs) -> str:
    def block(found: re.Match[str]) -> str:
        kind, _, rest = found[2].partition(" | ")
        if kind == "machines":
            text = _machines(runs)
        else:
            text = _timed(rest.split("; "), runs) if kind == "timed" else _figures(found[2], runs)
        return f"{found[1]}\n{text}\n\n{found[3]}"

    return BLOCK.sub(block, page)


if __name__ == "__main__":
    argparse.ArgumentParser("python -m bench.page", description=__doc__).parse_args()
    from .chart import draw

    path, saved = HERE.parent / "docs" / "performance.md", load(HERE / "results")
    draw(saved, path.with_name("speed.png"))
    path.write_text(filled(path.read_text(encoding="utf-8"), saved), encoding="utf-8")
