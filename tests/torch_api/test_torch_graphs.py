"""Saved graphs and mapped calls: TorchScript, ONNX, export and vmap."""

import io

import pytest

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls, randn, run_in_onnx, stats_calls  # noqa: E402

from fastattn import Mask, RelativeBias  # noqa: E402
from fastattn.torch import _dispatch, _plain, attention, attention_varlen  # noqa: E402
from fastattn.torch import scaled_dot_product_attention as ours  # noqa: E402

theirs = torch.nn.functional.scaled_dot_product_attention

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

B, H, L, S = 2, 4, 5, 7
OPTIONS = {
    "plain": lambda: {},
    "causal": lambda: {"causal": True, "scale": -0.7, "softcap": 2.0},
    "masks": lambda: {"mask": torch.rand(B, 1, L, S) > 0.6, "key_mask": torch.rand(B, S) > 0.2},
    "bias": lambda: {"bias": randn(L, S), "sinks": randn(H)},
    "window": lambda: {"window": (2, 1), "q_offset": torch.tensor([-3, 1])},
    "lengths": lambda: {"kv_lengths": torch.tensor([0, 6]), "q_offset": 1, "causal": True},
    "alibi": lambda: {"alibi_slopes": randn(B, H), "window": (None, 2)},
}
OBJECTS = {
    "objects": lambda: {
        "mask": Mask.from_dense(torch.rand(B, 1, L, S) > 0.6),
        "bias": RelativeBias(randn(H, 5)),
    }
}


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def qkv(*batch, **how):
    return randn(*batch, H, L, 6, **how), *(randn(*batch, 2, S, 6, **how) for _ in range(2))


class DropIn(torch.nn.Module):
    def forward(self, q, k, v):
        return ours(q, k, v, is_causal=True, scale=0.3)


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


@pytest.mark.parametrize("assigned", [False, True])
def test_the_drop_in_scripts(assigned, monkeypatch):
    if assigned:
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    saved, inputs = io.BytesIO(), randn(3, 1, 2, 5, 8)
    torch.jit.save(torch.jit.script(DropIn()), saved)
    saved.seek(0)
    assert_close(torch.jit.load(saved)(*inputs), theirs(*inputs, is_causal=True, scale=0.3))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "exporter",
    ["torchscript", *(pytest.param(x, marks=pytest.mark.slow) for x in ("dynamo", "exported"))],
)
def test_onnx(exporter):
    options = {**OPTIONS["bias"](), **OPTIONS["masks"](), "window": (2, 1), "softcap": 2.0}

    def both(q, k, v):
        return attention(q, k, v, **options) + DropIn()(q, q, q)

    inputs, others = qkv(B), qkv(B)
    model = torch.export.export(Calls(both), inputs) if exporter == "exported" else Calls(both)
    out = run_in_onnx(model, inputs, others, dynamo=exporter != "torchscript")
    assert_close(out, both(*others))


@pytest.mark.parametrize("layout", ["HLD", "LHD"])
@pytest.mark.parametrize("name", OPTIONS | OBJECTS)
def test_the_plain_form_has_every_option(name, layout):
    inputs = [x.transpose(1, 2) if layout == "LHD" else x for x in qkv(B)]
    options = {**(OPTIONS | OBJECTS)[name](), "layout": layout}
    assert_close(_plain.attention(*inputs, options), attention(*inputs, **options, return_lse=True))
    weights, _ = _plain.weights(*qkv(B)[:2], options)
    assert torch.equal(weights > 0, _plain.visible(options, L, S).expand_as(weights))


@pytest.mark.parametrize("more", [{}, {"q_offset": torch.tensor([1, 0, 2])}])
def test_the_plain_form_of_packed_sequences(more):
    inputs = randn(9, H, 6), *randn(2, 8, 2, 6)
    options = {
        "cu_seqlens_q": torch.tensor([0, 4, 4, 9]),
        "cu_seqlens_k": torch.tensor([0, 2, 3, 8]),
    }
    options |= {"causal": True, "sinks": randn(H), "alibi_slopes": randn(3, H), **more}
    wanted = _dispatch.attend(*inputs, options, "contiguous", True)
    assert_close(_plain.attention(*inputs, options), wanted)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tracer", ["compile", "export", "trace", "make_fx", "pre_dispatch"])
def test_a_graph_holds_the_call_and_saves_statistics_only_for_gradients(tracer):
    module, inputs = Calls(lambda *x: attention(*x, causal=True, precision="high")), qkv(B)
    with torch.no_grad():
        graph = {
            "compile": lambda: torch.compile(module, backend="aot_eager", fullgraph=True),
            "export": lambda: torch.export.export(module, inputs).module(),
            "trace": lambda: torch.jit.trace(module, inputs),
            "make_fx": lambda: make_fx(module)(*inputs),
            "pre_dispatch": lambda: make_fx(module, pre_dispatch=True)(*inputs),
        }[tracer]()
    inputs = qkv(B)
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode(), stats_calls() as calls:
            out = graph(*inputs)
        assert calls == [False]
        assert_close(out, module(*inputs), rtol=0, atol=0)
    inputs = qkv(B, grad=True)
    with stats_calls() as calls:
        found = torch.autograd.grad(graph(*inputs).sin().sum(), inputs)
    assert calls == [True]
    assert_close(found, torch.autograd.grad(attention(*inputs, causal=True).sin().sum(), inputs))


def assert_mapped(function, inputs, axes, calls=1, **how):
    count = next(x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None)
    with kernel_calls() as made:
        mapped = torch.vmap(function, axes, **how)(*inputs)
    assert len(made) == calls
    entries = [
        function(*(x if a is None else x.select(a, i) for x, a in zip(inputs, axes, strict=True)))
        for i in range(count)
    ]
    wanted = torch.stack(entries)
    assert_close(mapped, wanted)
    if learned := [x for x in inputs if x.requires_grad]:
        assert_close(*(torch.autograd.grad(x.sin().sum(), learned) for x in (mapped, wanted)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("layout", ["HLD", "LHD"])
@pytest.mark.parametrize("axes", [(0, 0, 0), (None, 1, 0), (2, None, None)])
@pytest.mark.parametrize("ranks", [(2, 2), (3, 3), (4, 4), (4, 2), (2, 4), (4, 3)])
def test_vmap_is_one_call(ranks, axes, layout):
    inputs = []
    for rank, axis in zip((*ranks, ranks[1]), axes, strict=True):
        heads = 2 if min(ranks) > 2 else 1
        shape = [L, 6] if rank == 2 else [B, heads, L, 6] if layout == "HLD" else [B, L, heads, 6]
        shape = shape[-rank:]
        if axis is not None:
            shape.insert(axis, 3)
        inputs.append(randn(*shape, grad=True))
    assert_mapped(lambda *x: attention(*x, causal=True, layout=layout), inputs, axes)


@pytest.mark.parametrize("name", list(OPTIONS)[2:])
def test_vmap_over_options(name):
    inputs, each = qkv(B), [OPTIONS[name]() for _ in range(3)]
    names = [name for name, x in each[0].items() if isinstance(x, torch.Tensor)]
    stacked = [torch.stack([options[name] for options in each]) for name in names]

    def call(*tensors):
        return attention(*inputs, **each[0] | dict(zip(names, tensors, strict=True)))

    assert_mapped(call, stacked, (0,) * len(names))


def test_vmap_of_the_drop_in_and_of_packed_sequences():
    assert_mapped(attention, qkv(B, grad=True), (0, 0, 0))
    assert_mapped(lambda *x: ours(*x, enable_gqa=True), qkv(3, B, grad=True), (0, 0, 0))

    def packed(q, k, v, sinks):
        return attention_varlen(q, k, v, [0, 2, 9], sinks=sinks, alibi_slopes=0.5)

    inputs = randn(3, 9, H, 6, grad=True), randn(9, 2, 6), randn(9, 3, 2, 6), randn(3, H, grad=True)
    assert_mapped(packed, inputs, (0, None, 1, 0))


def test_vmap_hides_no_bad_shape():
    bias = randn(3, H, L, S)
    with pytest.raises(ValueError, match="bias has shape"):
        torch.vmap(lambda *x: attention(*x, bias=bias))(*qkv(3))


def test_vmap_follows_its_rule_for_randomness():
    inputs = [x.expand(3, *x.shape) for x in qkv()]
    assert_mapped(lambda *x: attention(*x, dropout=0.5, seed=1), inputs, (0, 0, 0), calls=3)
    for randomness in ("same", "different"):
        out = torch.vmap(lambda *x: attention(*x, dropout=0.5), randomness=randomness)(*inputs)
        assert torch.equal(out[0], out[1]) == (randomness == "same")


@pytest.mark.parametrize("batch", [(), (B,)])
def test_vmap_of_the_backward_pass_is_one_call(batch):
    inputs = [*qkv(*batch, grad=True), randn(L, S, grad=True)]
    if not batch:
        inputs[:3] = [x[0] for x in inputs[:3]]
    out = attention(*inputs[:3], bias=inputs[3])
    d_outs = randn(3, *out.shape)

    def pull_back(d_out):
        return torch.autograd.grad(out, inputs, d_out, retain_graph=True)

    with kernel_calls("backward") as calls:
        mapped = torch.vmap(pull_back)(d_outs)
    assert len(calls) == 1
    assert_close(mapped, tuple(map(torch.stack, zip(*map(pull_back, d_outs), strict=True))))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_the_drop_in_is_traced_without_warnings():
    traced = torch.jit.trace(DropIn(), tuple(randn(3, 1, 2, 5, 8)))
    longer = randn(3, 2, 2, 9, 8)
    assert_close(traced(*longer), DropIn()(*longer))


def test_the_drop_in_is_exported_with_dynamic_shapes():
    def masked(q, k, v):
        return ours(q, k, v, k[:, :1, None, :, 0] > -1)

    B, L, S = (torch.export.Dim(name) for name in "BLS")
    shapes = {0: B, 2: L}, {0: B, 2: S}, {0: B, 2: S}
    examples = randn(2, 4, 3, 8), randn(2, 4, 5, 8), randn(2, 4, 5, 8)
    program = torch.export.export(Calls(masked), examples, dynamic_shapes=shapes).module()
    inputs = randn(3, 4, 1, 8), *randn(2, 3, 4, 9, 8)
    with kernel_calls() as calls:
        got = program(*inputs)
    assert calls
    assert_close(got, masked(*inputs))


def test_export_leaves_sizes_that_depend_on_data_to_pytorch():
    def picked(q, k, v):
        q = q[:, q[0, :, 0] > 0]
        torch._check(q.shape[1] > 0)
        return ours(q, k, v)

    inputs = tuple(randn(3, 2, 9, 8))
    assert_close(torch.export.export(Calls(picked), inputs).module()(*inputs), picked(*inputs))
