"""The chart of each precision's speed beside the baselines', with a panel for each run."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .lib.tables import TIMES

BARS = {"low": "#2f7fcc", "high": "#74b0e8", "highest": "#c6e0f7"}  # the longest goes first
HALF = "fastest baseline in a half type"
# Shapes as well as colours, for print and for colour-blind readers.
MARKS = {
    "PyTorch": ("o", "#e8590c"),
    "ONNX Runtime": ("s", "#212529"),
    "OpenVINO": ("D", "#9c36b5"),
    HALF: ("X", "#2b8a3e"),
}


def _speeds(rows: dict[str, Any], name: str) -> dict[str, float]:
    """Return everyone's speed on a workload, with the fastest baseline in float32 as 1."""
    exact = rows[f"float32/{name}"]["figures"]
    fastest = exact["time"] * exact["speed-up"]
    speeds = {x: fastest / exact[f"time: {x}"] for x in MARKS if f"time: {x}" in exact}
    speeds["highest"] = exact["speed-up"]
    for precision in "high", "low":
        lower = rows.get(f"precision/{name} {precision}", {}).get("figures")
        if lower and lower.get("error") != "exact":
            speeds[precision] = exact["speed-up"] * lower["gain"]
            # Up to this much, the two rows' baselines differ by noise alone.
            if (half := speeds[precision] / lower.get("speed-up", float("inf"))) > 1.15:
                speeds[HALF] = half
    return speeds


def _panel(axes: Axes, title: str, speeds: dict[str, dict[str, float]]) -> None:
    for who in *BARS, *MARKS:
        found = {place: x[who] for place, x in enumerate(speeds.values()) if who in x}
        if found and who in BARS:
            style = {"color": BARS[who], "edgecolor": "#1764ab", "label": f'fastattn, "{who}"'}
            axes.barh(list(found), list(found.values()), 0.7, **style)
        elif found:
            style = {"marker": MARKS[who][0], "color": MARKS[who][1], "edgecolor": "white"}
            axes.scatter(list(found.values()), list(found), 42, label=who, zorder=3, **style)
    for place, x in enumerate(speeds.values()):
        text = " / ".join(f"{x[who]:.1f}" for who in reversed(BARS) if who in x)
        axes.text(max(x.values()), place, f"  {text}{TIMES}", va="center", weight="bold")
    axes.axvline(1, color="#555", linewidth=0.8)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.set_xlim(0, 1.4 * max(max(x.values()) for x in speeds.values()))
    axes.set(title=title, xlabel="speed, with the fastest baseline in float32 as 1")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


def draw(runs: dict[str, Any], path: Path) -> None:
    panels = {}
    for title, rows in ((title, run["rows"]) for title, run in runs.items()):
        raced = [x for x in rows if {"time", "speed-up"} <= rows[x].get("figures", {}).keys()]
        names = [x.removeprefix("float32/") for x in raced if x.startswith("float32/")]
        if names and any("gain" in row.get("figures", {}) for row in rows.values()):
            panels[title] = {name: _speeds(rows, name) for name in names}
    figure = Figure(figsize=(2.6 + 4.8 * len(panels), 5), layout="constrained")
    legend = {}
    for axes, title in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        _panel(axes, title, panels[title])
        legend |= {x.get_label(): x for x in axes.get_legend_handles_labels()[0]}
    place = {"loc": "outside lower center", "ncols": 3 * len(panels), "frameon": False}
    figure.legend(handles=legend.values(), **place)
    figure.savefig(path, dpi=130, facecolor="white")
