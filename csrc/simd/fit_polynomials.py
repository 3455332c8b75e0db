"""Print the coefficients of the kernels' polynomials, each set with its worst relative error."""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal, getcontext

getcontext().prec = 60
Function = Callable[[Decimal], Decimal]
LN2 = Decimal(2).ln()


def solve(rows: list[list[Decimal]]) -> list[Decimal]:
    """Solve an augmented system by elimination; float64 is too short for its own fits."""
    for i, pivot in enumerate(rows):
        for row in rows:
            if row is not pivot:
                factor = row[i] / pivot[i]
                row[:] = [x - factor * y for x, y in zip(row, pivot, strict=True)]
    return [row[-1] / row[i] for i, row in enumerate(rows)]


def fit(
    name: str, f: Function, weight: Function, span: tuple[float, float], terms: int
) -> list[Decimal]:
    """Minimise the largest weighted error, by Lawson's reweighted least squares."""
    middle, half = sum(span) / 2, (span[1] - span[0]) / 2
    xs = [Decimal(middle + half * math.cos(math.pi * (i + 0.5) / 200)) for i in range(200)]
    points = [[weight(x) * y for y in (*(x**n for n in range(terms)), f(x))] for x in xs]
    emphasis = [Decimal(1)] * len(points)
    for _ in range(40):
        pairs = list(zip(emphasis, points, strict=True))
        normal = [
            [sum((e * p[i] * p[j] for e, p in pairs), Decimal(0)) for j in range(terms + 1)]
            for i in range(terms)
        ]
        found = solve(normal)
        errors = [abs(sum(c * p[n] for n, c in enumerate(found)) - p[-1]) for p in points]
        emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    digits = 9 if terms < 10 else 17
    print(f"{name}, within {max(errors):.1e}:", ", ".join(f"{float(c):.{digits}g}" for c in found))
    return found


def recentre(terms: list[Decimal]) -> None:
    """Print a polynomial over its highest term, about the centre at which the next one is 0."""
    degree = len(terms) - 1
    centre = -terms[-2] / terms[-1] / degree
    moved = [
        sum(c * math.comb(n, k) * centre ** (n - k) for n, c in enumerate(terms) if n >= k)
        for k in range(degree - 1)
    ]
    listed = ", ".join(f"{float(c / terms[-1]):.9g}" for c in moved)
    print(f"  centre {centre:.9g}, gain {1 / terms[-1]:.9g}: {listed}")


def bend(x: Decimal) -> Decimal:
    """Return 2^f over the straight line 1 + f, at f = 2x."""
    return (2 * x * LN2).exp() / (1 + 2 * x)


def slope(f: Decimal) -> Decimal:
    return ((f * LN2).exp() - 1) / f


def sag(f: Decimal) -> Decimal:
    """Return P, where 2^f = 1 + f - f (1 - f) P(f), which is exact at both ends of 0..1."""
    return (1 + f - (f * LN2).exp()) / (f * (1 - f))


def tail(t: Decimal) -> Decimal:
    """Return Phi(-x) exp(x^2 / 2) / t, where t = 1 / (1 + x / 4)."""
    x = 4 * (1 / float(t) - 1)
    return Decimal(math.erfc(x / math.sqrt(2)) / 2 * math.exp(x * x / 2)) / t


if __name__ == "__main__":
    fit("exp", slope, lambda f: f / (f * LN2).exp(), (-0.5, 0.5), 5)
    for count in (6, 11):
        fit("expm1", slope, lambda f: 1 / slope(f), (-0.5, 0.5), count)
    fit("normal tail", tail, lambda t: 1 / tail(t), (1 / (1 + 14 / 4), 1), 9)
    for count in (3, 5):
        recentre(fit("bend", bend, lambda x: 1 / bend(x), (0, 0.5), count))
    a, b = fit("rough exp", sag, lambda f: f * (1 - f) / (f * LN2).exp(), (0, 1), 2)
    print(f"  as powers of f: 1, {1 - a:.9g}, {a - b:.9g}, {b:.9g}")
