"""The time, the peak memory and the result of a whole job, with us and without."""

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal

import numpy as np

from ..lib.checking import require_rms
from ..lib.compare import judged
from ..lib.process import MEASURES_MEMORY, peak_bytes, with_exact_memory
from ..lib.rows import Result, Settings, Target
from ..lib.timing import Call, SelfTimed

#: Ours, and then each form of the baseline, as "library: form". A later library gets a speed-up
#: of its own.
Calls = dict[str, Call]


class Watched:
    """Times a call. It keeps the first one's result and peak memory, since one may take a minute.

    `around` gives a context for each call, whose own time does not count.
    """

    def __init__(self, call: Call, around: Callable[[], Any] = contextlib.nullcontext) -> None:
        self.call, self.around = call, around
        self.results: list[Any] = []
        self.bytes: int | None = None

    def _timed(self) -> float:
        start = time.perf_counter()
        result = self.call()
        seconds = time.perf_counter() - start
        self.results = self.results or [result]
        return seconds

    def __call__(self) -> float:
        with self.around():
            if self.results:
                return self._timed()
            seconds, self.bytes = peak_bytes(self._timed)
            return seconds


def _peaks(make: Callable[[], Calls]) -> dict[str, int | None]:
    return {name: peak_bytes(call)[1] for name, call in make().items()}


def measure(
    make: Callable[[], Calls],
    settings: Settings,
    target: Callable[[str], Target],
    tolerances: Mapping[str, float],
    *,
    steps: int = 1,
    memory: Literal["first", "exact"] | None = "first",
) -> list[Result]:
    """Return a result for each call of ours, whose name gives its target and its tolerance.

    The time is that of one of `steps`. The memory is that of the first call, or of one in another
    process.
    """
    calls = {name: x if isinstance(x, Watched) else Watched(x) for name, x in make().items()}
    times = settings.times({name: SelfTimed(call) for name, call in calls.items()})
    peaks = {name: call.bytes for name, call in calls.items()}
    if memory == "exact" and MEASURES_MEMORY:
        peaks = with_exact_memory(_peaks, make)
    others = {name: seconds / steps for name, seconds in times.items() if ": " in name}
    library = next(iter(others)).partition(": ")[0]
    theirs = {name: seconds for name, seconds in others.items() if name.startswith(library)}
    best = min(theirs, key=theirs.__getitem__)
    results = []
    for name in [name for name in calls if name not in others]:
        result = judged({"fastattn": times[name] / steps, **theirs}, target(name))
        result.part = name.removeprefix("fastattn").strip("_")
        result.figures["against"] = best.partition(": ")[2]
        for other in others.keys() - theirs.keys():
            result.figures[f"speed-up: {other.partition(': ')[0]}"] = times[other] / times[name]
        if memory and peaks[name] is not None:
            result.figures |= {"memory": peaks[name], "memory: baseline": peaks[best]}
            if "relative: memory" in result.target:
                result.figures["relative: memory"] = peaks[name] / peaks[best]
        if (got := calls[name].results[0]) is not None:
            wanted = (calls[other].results[0] for other in others)
            result.figures["error"] = max(_gap(name, got, x, tolerances[name]) for x in wanted)
        results.append(result)
    return results


def _gap(name: str, got: Any, want: Any, tolerance: float) -> float:
    got, want = np.asarray(got), np.asarray(want)
    if got.dtype.kind == "i":  # tokens, which must all agree
        tolerance = 0
    return require_rms(name, got, want, tolerance)
