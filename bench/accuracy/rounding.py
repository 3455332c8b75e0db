"""Our error beside PyTorch's in each type, for results and gradients. Nothing is timed.

Both get the same rounded inputs. The exact values are the textbook formula's, in float64 or, for
float64 inputs, in long double.
"""

import functools
from typing import NamedTuple

import numpy as np

from ..lib.checking import exact_passes, rms_error
from ..lib.problems import Array, Problem, dtype_named
from ..lib.rows import Group, Result, Settings, Skipped


class Case(NamedTuple):
    L: int
    S: int
    D: int
    causal: bool = False
    spread: float = 1  # the standard deviation of the scores
    mean: float = 0  # of the values


CASES = {
    "plain": Case(512, 512, 64),
    "causal": Case(512, 512, 128, causal=True),
    "peaked": Case(512, 512, 64, spread=16),
    "long": Case(128, 16384, 64, mean=1),
    "decode": Case(1, 16384, 128, mean=1),
}
TYPES = ("float64", "float32", "float16", "bfloat16")
RESULTS = ("result", "dq", "dk", "dv")


def _draw(case: Case, dtype: str) -> list[Array]:
    """Return q, k, v and d_out. One query gets several heads, for enough numbers to average."""
    normal, heads = np.random.default_rng(0).standard_normal, 8 if case.L == 1 else 1
    q, k, v, d_out = (normal((1, heads, n, case.D)) for n in (case.L, case.S, case.S, case.L))
    return [x.astype(dtype_named(dtype)) for x in (q * case.spread, k, v + case.mean, d_out)]


def _row(dtype: str, case: Case, settings: Settings) -> Result:
    if dtype == "float64" and np.finfo(np.longdouble).eps == np.finfo(np.float64).eps:
        raise Skipped("long double is no wider than float64 here")
    arrays = _draw(case, dtype)
    results = {"": Problem(*arrays[:3], {"causal": case.causal}).both_passes(arrays[3])()}
    if "torch" in settings.baselines:
        from ..lib.baselines import torch

        results[", PyTorch"] = list(map(torch.array, torch.both_passes(arrays, case.causal)()))
    exact = exact_passes(arrays, case.causal)
    return Result(
        {
            f"error: {name}{who}": rms_error(given[i], exact[i])
            for i, name in enumerate(RESULTS)
            for who, given in results.items()
        }
    )


GROUPS = {
    "rounding": Group(
        "Root-mean-square error, over the root mean square of the exact values.",
        {
            f"{dtype}-{name}": functools.partial(_row, dtype, case)
            for dtype in TYPES
            for name, case in CASES.items()
        },
        quick="float32-* bfloat16-*",
        baselines=["torch"],
    )
}
