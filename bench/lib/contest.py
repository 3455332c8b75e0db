"""One row of a benchmark: check the contenders, then let them and the limit take turns."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from .. import targets
from ..targets import Target
from .checking import Checker
from .command import Record
from .limits import limits
from .peers import PEERS, builders
from .problems import Problem, Work
from .results import judged
from .timing import Call, take_turns


class Row(NamedTuple):
    """A race. Its problems are built when their turn comes, because they are large."""

    problem: Callable[[], Problem]
    target: Target = targets.NONE
    baseline: Callable[[], Problem] | None = None  # another call of ours, to compare with
    against: str = ""  # what the baseline is, in words
    per_operation: bool = False  # scale the baseline's time to this row's operations
    without: Collection[str] = ()  # forms that the peers may not use

    def __call__(self, name: str, args: argparse.Namespace) -> Record:
        problem = self.problem()
        ours, work = problem.ours(), problem.work()
        checker = Checker(problem, ours)
        peers, notes = {}, []
        for peer in args.peers:
            for form_name, build in builders(peer, problem, args.threads).items():
                if form_name in self.without:
                    continue
                label = f"{PEERS[peer].title}: {form_name}"
                try:
                    form = build()
                    fault = checker.fault(form)
                except Exception as error:  # each peer refuses a problem in its own way
                    fault = " ".join(f"{type(error).__name__}: {error}".split())[:200]
                if fault:
                    notes.append(f"{label} is left out: {fault}")
                else:
                    peers[label] = form
        calls, scale = {"fastattn": ours.call}, 1.0
        if self.baseline:
            other = self.baseline()
            baseline = other.ours()
            Checker(other, baseline)
            calls["baseline"] = baseline.call
            if self.per_operation:
                scale = work.operations / other.work().operations
        times = measure(args, calls, {label: form.call for label, form in peers.items()}, work)
        if self.baseline:
            times["baseline"] *= scale
        return judged(name, times, self.target, work, self.against, notes)


def measure(
    args: argparse.Namespace, ours: Mapping[str, Call], peers: Mapping[str, Call], work: Work
) -> dict[str, float]:
    """Return the best time of each call, and of `work` at each of the hardware's limits."""
    calls = {**ours, **limits(work, args.threads), **peers}
    samples = take_turns(calls, args.seconds, rounds=args.rounds, peers=peers)
    return {name: min(times) for name, times in samples.items()}
