"""The parts of a suite: groups of rows, the settings that a row gets, and its results."""

import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .timing import Call, take_turns

#: A figure's name is its kind, and then perhaps ": " and its subject. tables.py lists the kinds.
Figures = dict[str, Any]
#: A bound for some of a row's figures.
Target = Mapping[str, float]

MORE_IS_BETTER = ("speed-up", "gain", "roofline")
ENOUGH = 0.85  # a speed-up that would need more of the roofline than this is met at this share


class Skipped(Exception):
    """This machine lacks something that the row needs."""


@dataclass(frozen=True)
class Settings:
    threads: int
    seconds: float
    rounds: int
    baselines: Sequence[str] = ()
    against: Path | None = None
    ggml: Path | None = None
    cpu_time: bool = False

    def times(
        self,
        calls: Mapping[str, Call],
        summary: Callable[[Iterable[float]], float] = min,
        baselines: Collection[str] = (),
    ) -> dict[str, float]:
        """Let `calls` take turns, and return the seconds of each: by default its best."""
        clock = time.process_time if self.cpu_time else time.perf_counter
        samples = take_turns(calls, self.seconds, self.rounds, baselines, clock)
        return {name: summary(times) for name, times in samples.items()}


@dataclass
class Result:
    """One line of a table. A row that gives several names each by its `part`."""

    figures: Figures
    target: Target = field(default_factory=dict)
    part: str = ""
    notes: Sequence[str] = ()
    raw: Mapping[str, Any] = field(default_factory=dict)  # saved and not shown: each form's time

    def met(self) -> dict[str, bool | None]:
        """Judge each target. One whose figure was not measured is neither met nor missed."""

        def verdict(name: str, bound: float) -> bool | None:
            if (figure := self.figures.get(name)) is None:
                return None
            if name.startswith("speed-up") and self.figures.get("roofline", 0) >= ENOUGH:
                return True
            return bool(figure >= bound if name.startswith(MORE_IS_BETTER) else figure <= bound)

        return {name: verdict(name, bound) for name, bound in self.target.items()}


Row = Callable[[Settings], Result | list[Result]]


@dataclass(frozen=True)
class Group:
    """Rows that share a table. `usual` and `quick` are patterns of their names, between spaces."""

    about: str
    rows: Mapping[str, Row]
    usual: str = "*"  # the others run only when a pattern asks for them
    quick: str = ""
    seconds: float = 2
    rounds: int = 3
    baselines: Sequence[str] = ()
    #: Sums up the results in a last line, named "all". It may measure some again.
    summary: Callable[[dict[str, Result], Settings], Result | None] | None = None
