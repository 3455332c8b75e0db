"""llama.cpp's attention, ggml_flash_attn_ext, called through its shared libraries."""

import ctypes
import weakref
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from ..problems import Array, Form, Problem

TYPES = {"float32": 0, "float16": 1, "int4": 2, "int8": 8}  # the last two are q4_0 and q8_0


class _Memory(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("rest", c_void_p * 8))


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, and then the arguments
    "init": (c_void_p, _Memory),
    "free": (None, c_void_p),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "get_data": (c_void_p, c_void_p),
    "quantize_chunk": (c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p),
    "flash_attn_ext": (*[c_void_p] * 6, *[c_float] * 3),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_plan": (_Plan, c_void_p, c_int, c_void_p),
    "graph_compute": (c_int, c_void_p, ctypes.POINTER(_Plan)),
}


def _library(folder: Path) -> Any:
    library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    library.ggml_cpu_init()
    if not (library.ggml_cpu_has_avx2() or library.ggml_cpu_has_neon()):
        raise ValueError(f"the ggml in {folder} was built without AVX2 or NEON: a race is unfair")
    return library


def cache(folder: Path, problem: Problem, dtype: str, threads: int) -> Form:
    """Return one call without a mask, on keys and values of that type."""
    ggml = _library(folder)
    size = problem.k.nbytes + problem.v.nbytes + 2 * problem.q.nbytes + (8 << 20)
    context = ggml.ggml_init(_Memory(size, None, False))

    def tensor(x: Array, kind: int) -> Any:
        x = np.ascontiguousarray(x, np.float32)
        made = ggml.ggml_new_tensor_4d(context, kind, *x.shape[::-1])
        rows, columns = x.size // x.shape[-1], x.shape[-1]
        ggml.ggml_quantize_chunk(
            kind, x.ctypes.data, ggml.ggml_get_data(made), 0, rows, columns, None
        )
        return made

    B, H, L, D = problem.q.shape
    k, v = (tensor(x, TYPES[dtype]) for x in (problem.k, problem.v))
    q = tensor(problem.q, TYPES["float32"])
    out = ggml.ggml_flash_attn_ext(context, q, k, v, None, D**-0.5, 0, 0)
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, out)
    plan = ggml.ggml_graph_plan(graph, threads, None)
    work = np.empty(plan.work_size + 1, np.uint8)

    def call() -> None:
        plan.work_data = work.ctypes.data
        ggml.ggml_graph_compute(graph, plan)

    def read(_: object) -> Array:
        numbers = (c_float * problem.q.size).from_address(ggml.ggml_get_data(out))
        return np.array(numbers).reshape(B, L, H, D).swapaxes(1, 2)

    weakref.finalize(call, ggml.ggml_free, context)
    return Form(call, read)
