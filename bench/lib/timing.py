"""A timer for machines whose speed drifts: the contenders take turns, in one process."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

Call = Callable[[], object]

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


def turn(call: Call) -> list[float]:
    """Pause, then return the seconds per call of each batch in one turn."""
    settle()
    samples, repeats = [], 1
    now = time.perf_counter()
    end = now + TURN
    while now < end:
        if isinstance(call, SelfTimed):
            samples.append(call())
        else:
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            samples.append((time.perf_counter() - start) / repeats)
            repeats = 1 + int(BATCH / max(samples[-1], 1e-7))
        now = time.perf_counter()
    return samples


def take_turns(
    calls: Mapping[str, Call], seconds: float = 2.0, *, rounds: int = 3, peers: Collection[str] = ()
) -> dict[str, list[float]]:
    """Return every time of each call, over at least `seconds` and at least `rounds` rounds.

    One of `peers` that has had two turns, needs over 0.25 s and is under half as fast as the best
    of them sits out the rest: it cannot decide the lead, and would use up the others' time.
    """
    samples: dict[str, list[float]] = {name: [] for name in calls}
    playing, played = list(calls), 0
    end = time.perf_counter() + seconds
    while played < rounds or time.perf_counter() < end:
        for name in playing:
            samples[name] += turn(calls[name])
        played += 1
        if played >= 2 and peers:
            best = {name: min(samples[name]) for name in peers}
            cut = max(0.25, 2 * min(best.values()))
            playing = [name for name in playing if best.get(name, 0.0) <= cut]
    return samples


def best_times(
    calls: Mapping[str, Call], seconds: float = 2.0, *, rounds: int = 3
) -> dict[str, float]:
    """Let `calls` take turns, and return each one's best time in seconds."""
    return {name: min(times) for name, times in take_turns(calls, seconds, rounds=rounds).items()}
