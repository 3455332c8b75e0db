"""ONNX Runtime's three attention operators, each on bound buffers in the layout it wants."""

import os
from typing import Any

import numpy as np

from ..problems import Array, Form, Problem, placed
from . import Builders

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read as the library loads

import onnxruntime
from onnx import helper

onnxruntime.disable_telemetry_events()


def _bound(
    operator: str,
    inputs: list[Array | None],
    outputs: list[Array],
    threads: int,
    **attributes: Any,
) -> Form:
    """Return a one-node model that reads `inputs` and writes `outputs` in place."""
    sources = {f"in{n}": x for n, x in enumerate(inputs) if x is not None}
    results = {f"out{n}": x for n, x in enumerate(outputs)}
    node = helper.make_node(
        operator,
        ["" if x is None else f"in{n}" for n, x in enumerate(inputs)],
        list(results),
        domain="" if operator == "Attention" else "com.microsoft",
        **attributes,
    )

    def declared(arrays: dict[str, Array]) -> list[Any]:
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]

    model = helper.make_model(
        helper.make_graph([node], operator, declared(sources), declared(results)),
        opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)],
        ir_version=11,
    )
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    settings.log_severity_level = 4
    settings.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, providers=["CPUExecutionProvider"]
    )
    binding = session.io_binding()
    for bind, arrays in ((binding.bind_input, sources), (binding.bind_output, results)):
        for name, x in arrays.items():
            bind(name, "cpu", 0, x.dtype.type, x.shape, x.ctypes.data)

    # The binding holds bare addresses, so the call itself must keep their arrays alive.
    def call(arrays: object = (inputs, outputs)) -> None:
        session.run_with_iobinding(binding)

    return Form(call, lambda _: outputs[0])


def _tokens_first(x: Array) -> Array:
    return placed(x.swapaxes(1, 2)).reshape(len(x), x.shape[2], -1)


def forms(problem: Problem, threads: int) -> Builders:
    if problem.k.dtype.name not in ("float32", "float16"):
        return {}
    q, k, v = problem.q.astype(problem.k.dtype, copy=False), problem.k, problem.v
    (B, H, L, D), (_, Hkv, S, _), options = q.shape, k.shape, problem.options
    scores = {name: float(options[name]) for name in ("softcap", "scale") if name in options}

    def term() -> Array | None:
        x = problem.additive()
        return None if x is None else placed(np.broadcast_to(x, (*x.shape[:2], L, S)))

    def heads_first(form: Form) -> Form:
        return Form(form.call, lambda _: form.read(_).reshape(B, L, H, D).swapaxes(1, 2))

    def standard() -> Form:
        inputs = [placed(q), placed(k), placed(v), term()]
        causal = int(problem.causal)
        return _bound("Attention", inputs, [placed(q)], threads, is_causal=causal, **scores)

    def multi_head() -> Form:
        inputs = [_tokens_first(q), placed(k), placed(v), None, None, term()]
        given = {"num_heads": H, "unidirectional": int(problem.causal), **scores}
        return heads_first(
            _bound("MultiHeadAttention", inputs, [_tokens_first(q)], threads, **given)
        )

    def grouped() -> Form:
        # The cache already holds every key; the call writes the last L of them again.
        cache = [placed(k), placed(v)]
        inputs = [_tokens_first(x[:, :, -L:]) for x in (q, k, v)]
        inputs += [*cache, np.full(B, S - 1, np.int32), np.array(S, np.int32)]
        given = {"num_heads": H, "kv_num_heads": Hkv, **scores}
        if "window" in options:
            given["local_window_size"] = options["window"][0] + 1
        else:
            inputs += [None, None, None, term()]
            if L > 1 and not problem.causal:
                given["causal"] = 0
        outputs = [_tokens_first(q), *cache]
        return heads_first(_bound("GroupQueryAttention", inputs, outputs, threads, **given))

    found: Builders = {"Attention": standard}
    if Hkv == H and "softcap" not in options and k.dtype == np.float32:
        found["MultiHeadAttention"] = multi_head
    if L in (1, S) or (L < S and B == 1):
        found["GroupQueryAttention"] = grouped
    return found


def integer_cache(problem: Problem, bits: int, threads: int) -> Form:
    """Return a decoding step of GroupQueryAttention on a cache of 8 or 4 bits.

    Its scales are one for each feature, and are calibrated here on the whole cache.
    """
    (B, H, L, D), (_, Hkv, S, _), top = problem.q.shape, problem.k.shape, 2 ** (bits - 1) - 1
    cache, scales = [], []
    for x in (problem.k, problem.v):
        scale = np.abs(x).max(axis=(0, 2), keepdims=True) / top
        codes = np.rint(x / scale).astype(np.int8)
        if bits == 4:
            nibbles = (codes + 8).astype(np.uint8)
            codes = nibbles[..., ::2] | nibbles[..., 1::2] << 4
        cache.append(placed(codes))
        scales.append(placed(scale))
    inputs: list[Array | None] = [
        *(_tokens_first(x[:, :, -L:]) for x in (problem.q, problem.k, problem.v)),
        *cache,
        np.full(B, S - 1, np.int32),
        np.array(S, np.int32),
        *[None] * 5,
        *scales,
    ]
    form = _bound(
        "GroupQueryAttention",
        inputs,
        [_tokens_first(problem.q), *cache],
        threads,
        num_heads=H,
        kv_num_heads=Hkv,
        kv_cache_bit_width=bits,
        k_quant_type="PER_CHANNEL",
        v_quant_type="PER_CHANNEL",
    )
    return Form(form.call, lambda _: form.read(_).reshape(B, L, H, D).swapaxes(1, 2))
