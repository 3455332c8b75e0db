"""The libraries that we race.

Each has a module here whose ``forms(problem, threads)`` returns a builder, by name, for every way
in which it can compute the problem. A builder does the set-up, which is not timed.
"""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

from ..problems import Form, Problem

Builders = dict[str, Callable[[], Form]]


class Peer(NamedTuple):
    title: str
    packages: tuple[str, ...]


PEERS = {
    "torch": Peer("PyTorch", ("torch",)),
    "flex": Peer("FlexAttention", ("torch",)),
    "ort": Peer("ONNX Runtime", ("onnxruntime", "onnx")),
    "openvino": Peer("OpenVINO", ("openvino",)),
    "numpy": Peer("NumPy", ("numpy",)),
}


def missing(peer: str) -> list[str]:
    return [name for name in PEERS[peer].packages if importlib.util.find_spec(name) is None]


def builders(peer: str, problem: Problem, threads: int) -> Builders:
    return importlib.import_module(f"{__name__}.{peer}").forms(problem, threads)
