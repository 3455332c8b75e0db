"""Figures as text, in Markdown tables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .rows import MORE_IS_BETTER, Result

TIMES = "\N{MULTIPLICATION SIGN}"


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_three_digits(seconds * scale)} {unit}"


def _three_digits(x: float) -> str:
    return f"{x:,.{2 if x < 10 else 1 if x < 100 else 0}f}"


KINDS: dict[str, Callable[[Any], str]] = {
    "time": duration,
    "memory": lambda size: f"{size / 1e6:,.{1 if size < 1e7 else 0}f} MB",
    # Their time over ours, where they are a baseline, or another call of ours.
    **dict.fromkeys(("speed-up", "gain"), lambda x: f"{x:.{2 if x < 10 else 0}f}{TIMES}"),
    "relative": lambda x: f"{x:.3f}".removesuffix("0"),  # our time over that of "against"
    **dict.fromkeys(("roofline", "efficiency"), "{:.0%}".format),
    "share": "{:.1%}".format,
    **dict.fromkeys(("GFLOP/s", "GB/s"), _three_digits),
    **dict.fromkeys(("error", "KL"), "{:.1e}".format),
    "count": "{:,.0f}".format,
}


def shown(name: str, value: Any) -> str:
    """Return a figure as text. A pair of numbers is a range."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list):
        return " to ".join(shown(name, x) for x in value)
    return KINDS[name.partition(":")[0]](value)


def table(lines: Sequence[Mapping[str, str]], padded: bool = True) -> str:
    """Return a table of the columns that hold anything."""
    names = list(dict.fromkeys(name for line in lines for name, cell in line.items() if cell))
    names.sort(key=lambda name: name == "targets")
    cells = [names, *([line.get(name, "") for name in names] for line in lines)]
    widths = [max(map(len, column)) if padded else 0 for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * (width or 3) for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in cells)


def _verdicts(result: Result) -> str:
    missed = [
        f"{name} {'>=' if name.startswith(MORE_IS_BETTER) else '<='} "
        f"{shown(name, result.target[name])} {'not measured' if met is None else 'MISSED'}"
        for name, met in result.met().items()
        if not met
    ]
    return ", ".join(missed) or ("met" if result.target else "")


def results_table(results: Mapping[str, Result]) -> str:
    lines = [
        {"row": row}
        | {name: shown(name, value) for name, value in result.figures.items()}
        | {"targets": _verdicts(result)}
        for row, result in results.items()
    ]
    notes = [f"- {row}: {note}" for row, result in results.items() for note in result.notes]
    return "\n\n".join(filter(None, [table(lines), "\n".join(notes)]))
