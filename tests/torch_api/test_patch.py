"""`patch()`: a program gives what it gave without it, and our kernels do the work."""

import contextlib
import functools
import io
import threading

import pytest
from children import python

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.bias import causal_lower_right  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as sdpa  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402
from torch_support import kernel_calls, randn, run_in_onnx  # noqa: E402

from fastattn.torch import attention, patch  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(nested tensors|NestedTensor|torch.jit|TorchScript-based)",
    "ignore:.*(Converting a tensor|performance drop)",
)
PADDING = torch.arange(7) >= torch.tensor([[7], [3], [5]])
FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)


def check(program, calls, kernels=None, **tolerances):
    """Compare a program with and without the patch: its values, types and order in memory."""
    want = program()
    with patch() as handle, kernel_calls() as served:
        got = program()
    assert_close(got, want, check_stride=True, equal_nan=True, **tolerances)
    assert (handle.calls, len(served)) == (calls, calls if kernels is None else kernels)
    return got


def with_gradients(function, *inputs):
    out = function(*inputs)
    gradients = torch.autograd.grad(out.sin().sum(), inputs)
    return out, *(x.contiguous() for x in gradients)


def encoder_layer(**settings):
    return nn.TransformerEncoderLayer(16, 4, 24, 0.0, batch_first=True, **settings).eval()


class Attend(nn.Module):
    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("shape", [(2, 3, 7, 8), (3, 7, 8)])
def test_every_name_of_the_function(shape, mode):
    q, k, v = (randn(*shape) for _ in "qkv")
    for function in sdpa, torch.ops.aten.scaled_dot_product_attention:
        with mode():
            check(lambda f=function: f(q, k, v, ~FUTURE, scale=0.3), 1)


def test_gradients_and_autocast():
    inputs = randn(2, 4, 7, 8, grad=True), randn(2, 2, 7, 8, grad=True)

    def grouped(q, k):
        return sdpa(q, k, k, is_causal=True, enable_gqa=True)

    check(lambda: with_gradients(grouped, *inputs), 1)
    with torch.autocast("cpu"):
        assert check(lambda: grouped(*inputs), 1, atol=0.02, rtol=0.02).dtype == torch.bfloat16


def test_patches_nest_and_end_in_any_order():
    q = randn(1, 2, 7, 8)

    def precisions():
        with kernel_calls() as served:
            sdpa(q, q, q)
        return [options["precision"] for options in served]

    with patch("high") as outer:
        with patch("low") as inner:
            assert precisions() == ["low"]
        assert precisions() == ["high"]
        last = patch()
    assert precisions() == ["highest"]
    last.undo()
    last.undo()
    assert precisions() == []
    assert (outer.calls, inner.calls, last.calls) == (2, 1, 1)
    with pytest.raises(RuntimeError, match="undone"), last:
        pass


@pytest.mark.parametrize("precision", ["medium", None, 8])
def test_a_bad_precision_patches_nothing(precision):
    with pytest.raises((TypeError, ValueError), match="precision"):
        patch(precision)
    with kernel_calls() as served:
        sdpa(*randn(3, 1, 2, 7, 8))
    assert not served


def test_a_lower_precision_applies_only_without_gradients():
    q = randn(1, 1, 256, 64, grad=True)
    with patch("low"):
        assert torch.equal(sdpa(q, q, q), attention(q, q, q))
        for reentrant in False, True:
            for function in sdpa, functools.partial(attention, precision="low"):
                got = checkpoint(function, q, q, q, use_reentrant=reentrant)
                assert_close(got, attention(q, q, q))
        with torch.no_grad():
            assert torch.equal(sdpa(q, q, q), attention(q, q, q, precision="low"))


def test_other_threads_are_served_and_survive_the_undoing():
    q, done, results = randn(1, 2, 7, 8), threading.Event(), []

    def work():
        while not done.is_set():
            results.append(sdpa(q, q, q))

    worker = threading.Thread(target=work)
    worker.start()
    for _ in range(3):
        with patch() as handle:
            while not handle.calls and worker.is_alive():
                done.wait(0.001)
    with kernel_calls() as served:
        done.set()
        worker.join()
        served.clear()
        want = sdpa(q, q, q)
    assert handle.calls and not served
    assert_close(torch.stack(results), want.expand(len(results), *q.shape))


def test_what_pytorch_refuses_is_still_refused():
    q, layer = randn(1, 2, 7, 8), encoder_layer()
    programs = [
        lambda: sdpa(q, q[..., :4], q),
        lambda: sdpa(q, q.double(), q),
        lambda: layer(randn(3, 7, 12)),
        lambda: layer(randn(3, 7, 16), src_key_padding_mask=PADDING[:2]),
    ]
    for program in programs:
        with torch.no_grad(), pytest.raises(RuntimeError) as theirs:
            program()
        with torch.no_grad(), patch(), pytest.raises(RuntimeError) as ours:
            program()
        assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": PADDING},
        {"src_mask": FUTURE, "is_causal": True},
        {"src_mask": FUTURE.expand(12, 7, 7), "src_key_padding_mask": PADDING},
        {"src_mask": FUTURE * 0.5},
    ],
    ids=["none", "padding", "causal", "both", "float"],
)
def test_an_encoder_layer(masks, norm_first):
    layer, x = encoder_layer(norm_first=norm_first, activation="gelu"), randn(3, 7, 16, grad=True)
    with torch.no_grad():
        check(lambda: layer(x, **masks), 1)
    check(lambda: with_gradients(lambda x: layer(x, **masks), x), 1)


def test_a_sequence_that_is_all_padding_stays_nan():
    layer, x = encoder_layer(), randn(3, 7, 16)
    with torch.no_grad():
        check(lambda: layer(x, src_key_padding_mask=PADDING | torch.eye(3, 1).bool()), 0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize(
    "padding",
    [PADDING, PADDING.flip(1), PADDING | torch.eye(3, 1).bool()],
    ids=["right", "left", "empty"],
)
def test_the_padded_rows_of_an_encoder(padding, mode):
    encoder = nn.TransformerEncoder(encoder_layer(), 2, nn.LayerNorm(16)).eval()
    x = randn(3, 7, 16)
    with mode():
        check(lambda: encoder(x, src_key_padding_mask=padding), 2)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention(batch_first, dtype):
    layer = nn.MultiheadAttention(16, 4, batch_first=batch_first, dtype=dtype).eval()
    x, context = randn(2, 7, 7, 16, dtype=dtype)
    close = {"atol": 0.02, "rtol": 0.02} if dtype == torch.bfloat16 else {}
    with torch.no_grad():
        for keys in x, context:
            check(lambda k=keys: layer(x, k, k, attn_mask=FUTURE, need_weights=False), 1, **close)
            check(lambda k=keys: layer(x, k, k), 0)


@pytest.mark.parametrize("training", [False, True])
def test_a_transformer(training):
    model = nn.Transformer(16, 4, 2, 2, 24, 0.0, batch_first=True).train(training)
    masks = {"src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    source, target = randn(3, 7, 16, grad=True), randn(3, 7, 16, grad=True)

    def run(source, target):
        return model(source, target, tgt_mask=FUTURE, **masks)

    with torch.set_grad_enabled(training):
        check(lambda: with_gradients(run, source, target) if training else run(source, target), 6)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(layout):
    x = torch.nested.nested_tensor([randn(3, 2, 8), randn(5, 2, 8)], layout=layout).transpose(1, 2)
    x = x.contiguous() if layout == torch.strided else x
    want = sdpa(x, x, x).unbind()
    with patch():
        assert_close(sdpa(x, x, x).unbind(), want)


def test_other_devices_subclasses_and_backends():
    q, k = randn(1, 2, 5, 8), randn(1, 2, 7, 8)
    check(lambda: sdpa(q, k, k, causal_lower_right(5, 7)), 1)
    with sdpa_kernel(SDPBackend.MATH):
        check(lambda: sdpa(q, k, k), 0, atol=0, rtol=0)
    layer, x = encoder_layer(device="meta"), torch.empty(3, 7, 16, device="meta")
    for mode in torch.enable_grad, torch.inference_mode:
        with mode():
            check(lambda: layer(x), 0)


def test_modes_and_transforms():
    q = randn(2, 1, 2, 5, 8)

    def flops():
        with FlopCounterMode(display=False) as counter:
            sdpa(q[0], q[0], q[0]), sdpa(q[0, 0], q[0, 0], q[0, 0])
        return counter.get_total_flops()

    check(flops, 1)
    check(lambda: torch.func.grad(lambda x: sdpa(x, x, x).sin().sum())(q[0]).contiguous(), 1)
    check(lambda: torch.func.jvp(lambda x: sdpa(x, x, x), (q[0, 0],), (q[1, 0],)), 0)
    want = torch.stack([sdpa(x, x, x) for x in q])
    with patch():
        assert_close(torch.vmap(sdpa)(q, q, q), want)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("patched", ["forward", "backward"])
def test_a_checkpoint_that_is_patched_in_one_pass(patched, dropout, reentrant):
    q, keep = randn(1, 2, 7, 8), ~FUTURE & (torch.arange(7) != 2)[:, None]
    v = torch.eye(7, 8).repeat(1, 2, 1, 1).requires_grad_()
    with patch() if patched == "forward" else contextlib.nullcontext():
        out = checkpoint(sdpa, q, q, v, keep, dropout, use_reentrant=reentrant)
    with patch() if patched == "backward" else contextlib.nullcontext():
        out.sum().backward()
    # With these values, the result is the weights.
    assert_close(v.grad[..., 0], out.detach().sum(-2)[..., :7])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_fused_operators(dtype):
    """Compiled graphs call them, and assert the order of their results in memory."""
    forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    close = {"atol": 0.05, "rtol": 0.05} if dtype == torch.bfloat16 else {}
    bias = randn(5, 7, dtype=dtype).masked_fill(torch.eye(5, 1).bool(), -torch.inf)
    k, v = randn(2, 2, 3, 7, 8, dtype=dtype)
    for q in randn(2, 3, 5, 8, dtype=dtype), randn(2, 5, 3, 8, dtype=dtype).transpose(1, 2):
        options = {"dropout_p": 0.0, "is_causal": True, "attn_mask": bias, "scale": 0.2}

        def both(q=q, options=options):
            results = forward(q, k, v, **options)
            return *results, *backward(q.cos(), q, k, v, *results, **options)

        with kernel_calls("backward") as served:
            check(both, 0, 1, **close)
        assert len(served) == 1


@pytest.mark.parametrize(
    "saving", [pytest.param("script", marks=pytest.mark.slow), "trace", "export"]
)
def test_saved_programs_hold_only_pytorchs_operators(saving):
    for model, inputs in (
        (Attend(), tuple(randn(3, 1, 2, 7, 8))),
        (encoder_layer(), (randn(3, 7, 16),)),
    ):
        want, file = model(*inputs), io.BytesIO()
        with patch():
            if saving == "export":
                program = torch.export.export(model, inputs)
                text, saved = str(program.graph), program.module()
            else:
                saved = (
                    torch.jit.script(model)
                    if saving == "script"
                    else torch.jit.trace(model, inputs, check_trace=False)
                )
                torch.jit.save(saved, file)
                text = str(saved.inlined_graph)
            with torch.no_grad():
                assert_close(saved(*inputs), want)
        assert "scaled_dot_product_attention" in text and "fastattn::" not in text
        assert "ops.fastattn" not in text
        assert_close(saved(*inputs), want)


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx(dynamo):
    model, (example, x) = nn.Sequential(encoder_layer()).eval(), randn(2, 3, 7, 16)
    with patch():
        got = run_in_onnx(model, (example,), (x,), dynamo)
    assert_close(got, model(x), atol=1e-5, rtol=1e-5)


def print_decomposed_graphs():
    def operators():
        graphs = []
        for shape in (3, 1, 2, 7, 8), (3, 2, 7, 8):
            inputs = tuple(randn(*shape))
            program = torch.export.export(Attend(), inputs)
            graphs += program.run_decompositions({}), program.run_decompositions()
            for mode in torch.enable_grad, torch.inference_mode:
                with mode():
                    graphs.append(make_fx(Attend())(*inputs))
        return [[str(node.target) for node in form.graph.nodes] for form in graphs]

    print(operators())
    with patch():
        print(operators())


@pytest.mark.slow
def test_an_exported_program_is_decomposed_as_without_it():
    """In a new process, since an earlier patch may have left its entries in the dispatcher."""
    code = f"import runpy; runpy.run_path({__file__!r})['print_decomposed_graphs']()"
    done = python("-c", code)
    assert done.returncode == 0, done.stderr
    without, patched = done.stdout.splitlines()
    assert patched == without


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_tracer_decomposes_the_function(mode):
    with patch(), mode():
        graph = make_fx(Attend())(*randn(3, 1, 2, 7, 8)).graph
    assert torch.ops.aten.scaled_dot_product_attention.default not in [
        x.target for x in graph.nodes
    ]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_compiled_graph_follows_the_patch(backend, mode):
    torch.compiler.reset()
    trains = mode is torch.enable_grad
    inputs = [randn(1, 2, 7, 8, grad=trains) for _ in "qkv"]
    compiled = torch.compile(Attend(), backend=backend, fullgraph=True)

    def run(function):
        with mode(), kernel_calls() as served, kernel_calls("backward") as pulled:
            results = with_gradients(function, *inputs) if trains else function(*inputs)
        return results, [options["precision"] for options in served], len(pulled)

    want, *_ = run(Attend())
    with patch("high"):
        got, precisions, pulled = run(compiled)
    assert_close(got, want)
    assert (precisions, pulled) == ((["highest"], 1) if trains else (["high"], 0))
    got, precisions, pulled = run(compiled)
    assert_close(got, want)
    assert not (precisions or pulled)


def test_the_compiler_never_traces_the_stand_ins():
    torch.compiler.reset()
    graphs, q = [], randn(1, 2, 7, 8)
    eager = torch.compiler.disable(lambda: sdpa(q, q, q), recursive=False)
    compiled = torch.compile(
        lambda: eager(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    check(compiled, 1)
    assert not graphs
