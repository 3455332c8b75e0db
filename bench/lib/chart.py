"""The README's chart: each contender's speed on each workload, one panel for each run."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .command import Record

_OURS = "#1764ab"
# Shapes as well as colours, for print and for colour-blind readers.
_MARKS = {
    "PyTorch": ("o", "#e8590c"),
    "FlexAttention": ("P", "#c2255c"),
    "ONNX Runtime": ("s", "#212529"),
    "OpenVINO": ("D", "#9c36b5"),
    "NumPy": ("^", "#2b8a3e"),
}


def _panel(axes: Axes, run: Record, right: float) -> None:
    rows = [row for row in run["rows"] if row["lead"]]
    places, leads = range(len(rows)), [row["lead"] for row in rows]
    axes.barh(places, leads, height=0.7, color="#8ec1ee", edgecolor=_OURS, label="fastattn")
    for place, row in enumerate(rows):
        end = max(row["lead"], 1) + 0.02 * right
        colour = _OURS if row["lead"] >= 1 else "#c92a2a"
        text = f"{row['lead']:.2f}\N{MULTIPLICATION SIGN}"
        axes.text(end, place, text, va="center", weight="bold", color=colour)
        axes.text(right, place, f"{row['share']:.0%}", va="center", ha="right", color="#555")
    axes.text(right, -0.8, "of hardware limit", va="center", ha="right", color="#555", size=9)
    for title, (marker, colour) in _MARKS.items():
        points = [
            (min(row["peers"].values()) / row["peers"][title], place)
            for place, row in enumerate(rows)
            if title in row["peers"]
        ]
        if points:
            style = {"marker": marker, "color": colour, "edgecolor": "white", "linewidth": 0.6}
            axes.scatter(*zip(*points, strict=True), s=42, label=title, zorder=3, **style)
    axes.axvline(1, color="#555", linewidth=0.8)
    axes.set_yticks(places, [row["name"] for row in rows])
    axes.set(xlim=(0, right), ylim=(len(rows) - 0.4, -1.2))
    axes.set_xlabel("speed, with the fastest peer as 1 (longer is faster)")
    mean = f"geometric mean {run['mean_lead']:.2f}\N{MULTIPLICATION SIGN}"
    axes.set_title(f"{run['machine']}\n{run['inputs']}; {mean}", loc="left", size=10)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0)


def draw(runs: Sequence[Record], path: Path) -> None:
    height = 1.7 + 0.3 * max(len(run["rows"]) for run in runs)
    figure = Figure(figsize=(2 + 4.8 * len(runs), height), layout="constrained")
    right = 1.3 * max(max(row["lead"] or 0, 1) for run in runs for row in run["rows"])
    legend = {}
    for axes, run in zip(figure.subplots(1, len(runs), squeeze=False)[0], runs, strict=True):
        _panel(axes, run, right)
        handles, labels = axes.get_legend_handles_labels()
        legend.update(zip(labels, handles, strict=True))
    labels = [label for label in ("fastattn", *_MARKS) if label in legend]
    handles = [legend[label] for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(path, dpi=130, facecolor="white")
