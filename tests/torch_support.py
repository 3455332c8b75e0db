"""What the tests of fastattn.torch and fastattn.transformers share."""

import contextlib
import io
from unittest import mock

import pytest
import torch

from fastattn import _core

_LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_TOKENS = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
# Large weights, or attention would be nearly uniform and a wrong score would not show.
_TEXT = {**_LAYERS, **_TOKENS, "initializer_range": 0.3}
_ENCODER = {**_TEXT, "intermediate_size": 32}
_DECODER = {**_ENCODER, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 4}
_WHISPER = {"num_mel_bins": 8, "max_source_positions": 20, "init_std": 0.3, **_LAYERS, **_TOKENS}
_WHISPER |= {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_start_token_id": 1}
SMALL = {
    "mistral": ("MistralForCausalLM", _DECODER),
    "gemma2": (
        "Gemma2ForCausalLM",
        {**_DECODER, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
    ),
    "gpt-oss": (
        "GptOssForCausalLM",
        {**_DECODER, "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "gpt2": ("GPT2LMHeadModel", {**_TEXT, "scale_attn_by_inverse_layer_idx": True}),
    "bert": ("BertModel", _ENCODER),
    "modernbert": (
        "ModernBertModel",
        {**_ENCODER, "local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "t5": (
        "T5ForConditionalGeneration",
        {**_LAYERS, **_TOKENS, "num_decoder_layers": 2, "d_ff": 32, "decoder_start_token_id": 0},
    ),
    "whisper": ("WhisperForConditionalGeneration", {**_WHISPER, "begin_suppress_tokens": None}),
    "dinov2": ("Dinov2Model", {**_LAYERS, "initializer_range": 0.3, "image_size": 112}),
}


def small_model(name, attention="fastattn", **changes):
    """Return a model of `SMALL` in evaluation mode, with the same weights each time."""
    import transformers

    kind, settings = SMALL[name]
    kind = getattr(transformers, kind)
    torch.manual_seed(0)
    return kind(kind.config_class(**settings | changes, attn_implementation=attention)).eval()


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


@contextlib.contextmanager
def kernel_calls(name="forward"):
    """Yield a list that gains the options of each call to the extension."""
    calls, original = [], getattr(_core, name)

    def spy(q, k, v, options, *rest):
        calls.append(options)
        return original(q, k, v, options, *rest)

    with mock.patch.object(_core, name, spy):
        yield calls


@contextlib.contextmanager
def stats_calls():
    """Yield a list that says of each forward call whether it saved the row statistics."""
    calls, original = [], _core.forward

    def spy(*arguments):
        calls.append(arguments[6] is not None)
        return original(*arguments)

    with mock.patch.object(_core, "forward", spy):
        yield calls


def run_in_onnx(model, examples, inputs, dynamo):
    """Export a model on `examples`, and return ONNX Runtime's first result for `inputs`."""
    runtime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript" if dynamo else "onnx")
    if dynamo:
        program = torch.onnx.export(model, examples, dynamo=True, verbose=False, optimize=False)
        saved = program.model_proto.SerializeToString()
    else:
        torch.onnx.export(model, examples, file := io.BytesIO(), dynamo=False, opset_version=17)
        saved = file.getvalue()
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = runtime.InferenceSession(saved, settings, providers=["CPUExecutionProvider"])
    feed = {x.name: given.numpy() for x, given in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


def through_the_dispatcher():
    """Return a mode that changes nothing, but has to see every call."""
    return torch.overrides.BaseTorchFunctionMode()


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
