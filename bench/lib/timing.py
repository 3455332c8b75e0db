"""A timer for machines whose speed drifts: the contenders take turns, in one process."""

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

Call = Callable[[], Any]
Clock = Callable[[], float]

TURN = 0.03  # seconds; a short call repeats for this long, so that caches and clocks warm up
BATCH = 2e-4  # seconds; shorter calls are timed in batches, to keep the clock's cost out


@dataclass(frozen=True)
class SelfTimed:
    """A call that returns its own time in seconds, because only part of it counts."""

    call: Callable[[], float]

    def __call__(self) -> float:
        return self.call()


def settle() -> None:
    """Pause until the last contender's idle workers stop spinning, or for 0.3 s."""
    for _ in range(30):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.002:
            return


def turn(call: Call, clock: Clock = time.perf_counter) -> list[float]:
    """Pause, then return the seconds per call of each batch in one turn."""
    settle()
    samples, repeats = [], 1
    now = time.perf_counter()
    end = now + TURN
    while now < end:
        if isinstance(call, SelfTimed):
            samples.append(call())
        else:
            start = clock()
            for _ in range(repeats):
                call()
            samples.append((clock() - start) / repeats)
            repeats = 1 + int(BATCH / max(samples[-1], 1e-7))
        now = time.perf_counter()
    return samples


def take_turns(
    calls: Mapping[str, Call], seconds: float, rounds: int, baselines: Collection[str], clock: Clock
) -> dict[str, list[float]]:
    """Return every time of each call, over at least `seconds` and at least `rounds` rounds.

    One of `baselines` that needs over 0.25 s, and is under half as fast as the best of them, stops
    after two turns: it cannot decide the speed-up, and would use up the others' time.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    playing, played = list(calls), 0
    end = time.perf_counter() + seconds
    while played < rounds or time.perf_counter() < end:
        for name in playing:
            samples[name] += turn(calls[name], clock)
        played += 1
        if played >= 2 and baselines:
            best = {name: min(samples[name]) for name in baselines}
            cut = max(0.25, 2 * min(best.values()))
            playing = [name for name in playing if best.get(name, 0.0) <= cut]
    return samples
