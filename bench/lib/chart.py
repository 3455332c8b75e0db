"""The README's chart: each contender's speed on each workload, one panel for each run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .command import Record

_OURS = "#1764ab"
_BARS = {
    "highest": ("fastattn, exact", "#c6e0f7"),
    "high": ('precision="high"', "#74b0e8"),
    "low": ('precision="low"', "#2f7fcc"),
}
_HALF = "fastest peer in a half type"
# Shapes as well as colours, for print and for colour-blind readers.
_MARKS = {
    "PyTorch": ("o", "#e8590c"),
    "FlexAttention": ("P", "#c2255c"),
    "ONNX Runtime": ("s", "#212529"),
    "OpenVINO": ("D", "#9c36b5"),
    "NumPy": ("^", "#2b8a3e"),
    _HALF: ("X", "#2b8a3e"),
}


def _leads(row: Record) -> dict[str, float]:
    """Return each precision's lead over the peers' float32. One that changes no bit has none."""
    lower = row.get("precisions", {}).items()
    gains = {"highest": 1} | {name: x["gain"] for name, x in lower if x["error"]}
    return {name: row["lead"] * gain for name, gain in gains.items()}


def _speeds(row: Record) -> dict[str, float]:
    """Return each peer's speed, and that of the fastest in a half type if that is faster."""
    speeds = {title: min(row["peers"].values()) / x for title, x in row["peers"].items()}
    if "low" in (leads := _leads(row)):
        half = leads["low"] / row["precisions"]["low"]["lead"]
        speeds |= {_HALF: half} if half > 1.05 else {}
    return speeds


def _panel(axes: Axes, run: Record, right: float) -> None:
    rows = [row for row in run["rows"] if row["lead"]]
    places = range(len(rows))
    # The longest bar goes first, so that each shows past the end of the next.
    for precision, (label, colour) in reversed(_BARS.items()):
        bars = {place: _leads(row).get(precision) for place, row in enumerate(rows)}
        bars = {place: lead for place, lead in bars.items() if lead}
        if bars:
            style = {"height": 0.7, "color": colour, "edgecolor": _OURS, "linewidth": 0.8}
            axes.barh(list(bars), list(bars.values()), label=label, **style)
    for place, row in enumerate(rows):
        leads = _leads(row).values()
        end = max(*leads, 1) + 0.02 * right
        colour = _OURS if row["lead"] >= 1 else "#c92a2a"
        text = " / ".join(f"{lead:.1f}" for lead in leads) + "\N{MULTIPLICATION SIGN}"
        axes.text(end, place, text, va="center", weight="bold", color=colour)
        axes.text(right, place, f"{row['share']:.0%}", va="center", ha="right", color="#555")
    axes.text(
        right, -0.8, "exact, of hardware limit", va="center", ha="right", color="#555", size=9
    )
    for title, (marker, colour) in _MARKS.items():
        points = [(x[title], place) for place, x in enumerate(map(_speeds, rows)) if title in x]
        if points:
            style = {"marker": marker, "color": colour, "edgecolor": "white", "linewidth": 0.6}
            axes.scatter(*zip(*points, strict=True), s=42, label=title, zorder=3, **style)
    axes.axvline(1, color="#555", linewidth=0.8)
    axes.set_yticks(places, [row["name"] for row in rows])
    axes.set(xlim=(0, right), ylim=(len(rows) - 0.4, -1.2))
    axes.set_xlabel("speed, with the fastest peer on the same inputs as 1 (longer is faster)")
    mean = f"exact: geometric mean {run['mean_lead']:.2f}\N{MULTIPLICATION SIGN}"
    axes.set_title(f"{run['machine']}\n{run['inputs']}; {mean}", loc="left", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(runs: Sequence[Record], path: Path) -> None:
    height = 1.7 + 0.3 * max(len(run["rows"]) for run in runs)
    figure = Figure(figsize=(2.6 + 4.8 * len(runs), height), layout="constrained")
    leads = [_leads(row).values() for run in runs for row in run["rows"] if row["lead"]]
    right = max(max(*x, 1) * (1.05 + 0.22 * len(x)) for x in leads)  # with room for the labels
    legend = {}
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        _panel(axes, run, right)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    ours = [label for label, _ in _BARS.values()]
    labels = [label for label in (*ours, *_MARKS) if label in legend]
    handles = [legend[label] for label in labels]
    columns = min(len(labels), 4 * len(runs))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=130, facecolor="white")
