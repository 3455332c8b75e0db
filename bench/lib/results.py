"""From times to ratios, to verdicts against the targets, and to a table."""

from __future__ import annotations

from collections.abc import Sequence

from ..targets import ENOUGH, Target
from .command import Record, table
from .peers import PEERS
from .problems import Work

_GOALS = {
    "share": "{:.0%} of limit",
    "lead": "lead {:g}x",
    "over_torch": "{:g}x PyTorch",
    "relative": "time {:.2f}x",
}


def judged(
    name: str,
    times: dict[str, float],
    target: Target,
    work: Work | None = None,
    against: str = "",
    notes: Sequence[str] = (),
) -> Record:
    """Return a row's record. The peers in `times` are named "title: form"."""
    ours, peers = times["fastattn"], {}
    for label in sorted(times, key=times.__getitem__):
        if ": " in label:
            peers.setdefault(label.partition(": ")[0], times[label])
    ratios = {
        "share": max(times["fma"], times["read"]) / ours if work else None,
        "lead": min(peers.values()) / ours if peers else None,
        "over_torch": peers["PyTorch"] / ours if "PyTorch" in peers else None,
        "relative": ours / times["baseline"] if "baseline" in times else None,
    }
    goals = {kind: goal for kind, goal in target._asdict().items() if goal is not None}

    def met(kind: str) -> bool | None:
        ratio = ratios[kind]
        if ratio is None:
            return None
        if kind == "relative":
            return ratio <= goals[kind]
        return ratio >= goals[kind] or (kind != "share" and (ratios["share"] or 0) >= ENOUGH)

    return {
        "name": name,
        "work": work and work._asdict(),
        "seconds": times,
        "peers": peers,
        **ratios,
        "against": against,
        "target": goals,
        "met": {kind: met(kind) for kind in goals},
        "notes": list(notes),
    }


def duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    value = seconds * scale
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} {unit}"


def _cells(record: Record) -> dict[str, str]:
    times, work, lead, relative = (record[key] for key in ("seconds", "work", "lead", "relative"))
    cells = {"row": record["name"], "fastattn": duration(times["fastattn"])}
    cells["rate"] = cells["of limit"] = ""
    if work:
        memory = times["read"] > times["fma"]
        amount, unit = (work["bytes"], "GB/s") if memory else (work["operations"], "GFLOP/s")
        rate = amount / times["fastattn"] / 1e9
        cells["rate"] = f"{rate:.1f} {unit}"
        cells["of limit"] = f"{record['share']:.1%} of {rate / record['share']:.0f}"
    cells["time vs our own"] = f"{relative:.3f}x {record['against']}" if relative else ""
    for title in (peer.title for peer in PEERS.values()):
        cells[title] = duration(record["peers"][title]) if title in record["peers"] else ""
    cells["lead"] = "" if lead is None else f"{lead:.2f}x{' LOSS' * (lead < 1)}"
    verdicts = {True: "met", False: "MISSED", None: "not raced"}
    cells["targets"] = ", ".join(
        f"{_GOALS[kind].format(goal)} {verdicts[record['met'][kind]]}"
        for kind, goal in record["target"].items()
    )
    return cells | record.get("cells", {})


def results_table(records: Sequence[Record]) -> str:
    notes = [f"- {record['name']}: {note}" for record in records for note in record["notes"]]
    return "\n\n".join(filter(None, [table([_cells(r) for r in records]), "\n".join(notes)]))
