"""OpenVINO's attention operator, with its precision pinned: by default it may pick bfloat16."""

import functools

import numpy as np
import openvino
from openvino import opset13

from ..problems import Form, Problem, placed
from . import Builders

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}


def forms(problem: Problem, threads: int) -> Builders:
    storage = _TYPES.get(problem.k.dtype.name)
    if storage is None or problem.options.keys() - {"causal"}:
        return {}
    native = openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    precisions = ["f32"]
    if {"f16": "FP16", "bf16": "BF16"}.get(storage) in native:
        precisions.append(storage)
    return {p: functools.partial(_request, problem, storage, p, threads) for p in precisions}


def _request(problem: Problem, storage: str, precision: str, threads: int) -> Form:
    arrays = [placed(x.astype(problem.k.dtype)) for x in (problem.q, problem.k, problem.v)]
    B, Hkv = problem.k.shape[:2]
    if problem.q.shape[1] != Hkv:
        # It has no grouped heads, but it broadcasts: each group becomes a batch entry.
        arrays = [x.reshape(B * Hkv, -1, *x.shape[2:]) for x in arrays]
    result = placed(arrays[0])
    kind = getattr(openvino.Type, storage)
    inputs = [opset13.parameter(list(x.shape), kind) for x in arrays]
    node = opset13.scaled_dot_product_attention(*inputs, causal=problem.causal)
    settings = {
        "INFERENCE_PRECISION_HINT": precision,
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
    }
    model = openvino.Core().compile_model(openvino.Model([node], inputs), "CPU", settings)
    request = model.create_infer_request()
    *sources, output = (
        openvino.Tensor(x.view(np.uint8), openvino.Shape(x.shape), kind) for x in (*arrays, result)
    )
    request.set_input_tensors(dict(enumerate(sources)))
    request.set_output_tensor(output)
    # OpenVINO does not own these buffers, so the call itself keeps them alive.
    return Form(
        lambda _held=(arrays, result): request.infer(share_outputs=True),
        lambda _: result.reshape(problem.q.shape),
    )
