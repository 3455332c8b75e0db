"""The libraries that we race.

Each has a module here whose ``forms(problem, threads)`` returns a builder, by name, for every way
in which it can compute the problem. A builder does the set-up, which is not timed.
"""

import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from ..problems import Form, Problem

Builders = dict[str, Callable[[], Form]]


class Baseline(NamedTuple):
    title: str
    packages: tuple[str, ...]


BASELINES = {
    "torch": Baseline("PyTorch", ("torch",)),
    "flex": Baseline("FlexAttention", ("torch",)),
    "ort": Baseline("ONNX Runtime", ("onnxruntime", "onnx")),
    "openvino": Baseline("OpenVINO", ("openvino",)),
    "numpy": Baseline("NumPy", ("numpy",)),
}


def missing(name: str) -> list[str]:
    return [x for x in BASELINES[name].packages if importlib.util.find_spec(x) is None]


def builders(name: str, problem: Problem, threads: int) -> Builders:
    return importlib.import_module(f"{__name__}.{name}").forms(problem, threads)
