"""The usual row: our call takes turns with a plain one of ours, the baselines and the roofline."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from .baselines import BASELINES, builders
from .checking import Checker, Wrong
from .problems import Form, Problem, Work
from .roofline import roofline
from .rows import Figures, Result, Settings, Target
from .timing import Call


def judged(
    times: Mapping[str, float], target: Target, work: Work | None = None, against: str = ""
) -> Result:
    """Return the ratios of some times.

    They are named "fastattn", "plain" (which `against` describes), "peak" and "read" (which go
    with `work`), and for each form of a baseline "library: form".
    """
    ours = times["fastattn"]
    figures: Figures = {"time": ours}
    if work:
        least = max(times["peak"], times["read"])
        reads = times["read"] > times["peak"]
        unit, amount = ("GB/s", work.bytes) if reads else ("GFLOP/s", work.operations)
        figures |= {unit: amount / ours / 1e9, f"{unit}: roofline": amount / least / 1e9}
        figures["roofline"] = least / ours
    if "plain" in times:
        figures |= {"relative": ours / times["plain"], "against": against}
    theirs = {label: seconds for label, seconds in times.items() if ": " in label}
    for label, seconds in theirs.items():
        name = f"time: {label.partition(': ')[0]}"
        figures[name] = min(seconds, figures.get(name, seconds))
    if theirs:
        figures["speed-up"] = min(theirs.values()) / ours
    if "speed-up: PyTorch" in target and "time: PyTorch" in figures:
        figures["speed-up: PyTorch"] = figures["time: PyTorch"] / ours
    return Result(figures, target, raw={"seconds": dict(times), "work": work and work._asdict()})


def compare(
    settings: Settings,
    calls: Mapping[str, Call],
    target: Target,
    work: Work | None = None,
    against: str = "",
    *,
    scale: float = 1,
    summary: Callable[[Iterable[float]], float] = min,
) -> Result:
    """Time calls that are named as in `judged`. `scale` is our work over the plain call's."""
    bounds = roofline(work, settings.threads) if work else {}
    times = settings.times({**calls, **bounds}, summary, [x for x in calls if ": " in x])
    if "plain" in times:
        times["plain"] *= scale
    return judged(times, target, work, against)


def baseline_forms(
    problem: Problem, settings: Settings, fault: Callable[[Form], str | None]
) -> tuple[dict[str, Form], list[str]]:
    """Return the forms that take a problem and have no `fault`, and a note on each other one."""
    forms, notes = {}, []
    for baseline in settings.baselines:
        for name, build in builders(baseline, problem, settings.threads).items():
            label = f"{BASELINES[baseline].title}: {name}"
            try:
                form = build()
                reason = fault(form)
            except Wrong:  # ours, which the check looks at again
                raise
            except Exception as error:  # each library refuses a problem in its own way
                reason = " ".join(f"{type(error).__name__}: {error}".split())[:200]
            if reason:
                notes.append(f"{label} is left out: {reason}")
            else:
                forms[label] = form
    return forms, notes


class ProblemRow(NamedTuple):
    """A row of one problem, which is built when its turn comes, because it is large."""

    problem: Callable[[], Problem]
    target: Target
    plain: Callable[[], Problem] | None = None  # another call of ours, to compare with
    against: str = ""  # what that is, in words
    per_operation: bool = False  # scale its time to this row's operations
    without: Collection[str] = ()  # forms that the baselines may not use

    def __call__(self, settings: Settings) -> Result:
        problem = self.problem()
        ours, scale = problem.ours(), 1.0
        forms, notes = baseline_forms(problem, settings, Checker(problem, ours).fault)
        work = problem.work()  # after a first call, which finds out whether AMX is allowed
        calls = {"fastattn": ours.call}
        calls |= {label: x.call for label, x in forms.items() if label not in self.without}
        if self.plain:
            other = self.plain()
            plain = other.ours()
            Checker(other, plain)
            calls["plain"] = plain.call
            if self.per_operation:
                scale = work.operations / other.work().operations
        result = compare(settings, calls, self.target, work, self.against, scale=scale)
        result.notes = notes
        return result
