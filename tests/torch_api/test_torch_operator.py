"""The custom operator among PyTorch's modes, compilers and tracers."""

import pytest

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402
from torch_support import kernel_calls, randn, through_the_dispatcher  # noqa: E402

from fastattn.torch import (  # noqa: E402
    _operator,
    _schema,
    attention,
    attention_varlen,
    scaled_dot_product_attention,
)


@pytest.fixture(autouse=True)
def _fresh():
    torch.compiler.reset()


def qkv(length=5, **how):
    return [randn(2, length, heads, 6, **how).transpose(1, 2) for heads in (4, 2, 2)]


def with_gradients(function, inputs):
    out = function(*inputs)
    return out, torch.autograd.grad(out.square().sum(), inputs)


def three_calls(q, k, v):
    length = q.shape[2]
    out, lse = attention(
        q,
        k,
        v,
        causal=True,
        bias=q[..., :1],
        window=(length - 2, None),
        q_offset=length - 5,
        kv_lengths=[3, 4],
        alibi_slopes=[0.1, 0.2, 0.3, 0.4],
        sinks=q[0, :, 0, 0],
        dropout=0.2,
        seed=2**63,
        return_lse=True,
    )
    out = out + scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    packed = [x[0].transpose(0, 1) for x in (q, k, v)]
    packed = attention_varlen(*packed, torch.tensor([0, 2, length]), softcap=5)
    return out * lse[..., None] + packed.transpose(0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("order", ["contiguous", "like_q", "tokens_first"])
def test_opcheck(order):
    options = {"causal": True, "window": (2, 0), "dropout": 0.1, "seed": torch.tensor(1)}
    options |= {"bias": randn(5, 5, grad=True), "sinks": randn(4, grad=True)}
    arguments = (
        *(x.detach().requires_grad_() for x in qkv()),
        *_schema.flatten(options, order, "inference"),
    )
    results = torch.library.opcheck(torch.ops.fastattn.attention.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_packed_backward():
    bounds = torch.tensor([0, 2, 5])
    options = _schema.flatten({"cu_seqlens_q": bounds, "cu_seqlens_k": bounds})[:19]
    inputs = (*(x.clone() for x in randn(3, 5, 2, 6)), *options)
    out, lse, stats = torch.ops.fastattn.attention(*inputs, "contiguous")
    arguments = (*inputs, out, stats, out + 1, lse + 1, [True, False, True, False, False])
    results = torch.library.opcheck(torch.ops.fastattn.attention_backward.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_compiles_to_one_graph_for_every_length():
    compiled = torch.compile(three_calls, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in [(7, "default"), (9, "fail_on_recompile")]:
        inputs = [x.detach().requires_grad_() for x in qkv(length)]
        with torch.compiler.set_stance(stance), kernel_calls("backward") as calls:
            ours = with_gradients(compiled, inputs)
        assert len(calls) == 3
        assert_close(ours, with_gradients(three_calls, inputs), rtol=1e-5, atol=1e-4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_inductor():
    """Inductor asserts the strides of each result. This graph gives it no C++ to compile."""

    def layer(q, k, v):
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    inputs = [x.detach().requires_grad_() for x in qkv()]
    results = [with_gradients(f, inputs) for f in (torch.compile(layer, fullgraph=True), layer)]
    assert_close(*results, rtol=0, atol=0)


def test_compiled_dropout_is_fresh_and_seeded():
    def twice(q, k, v):
        return attention(q, k, v, dropout=0.5), attention(q, k, v, dropout=0.5)

    compiled, inputs = torch.compile(twice, backend="aot_eager", fullgraph=True), qkv()
    torch.manual_seed(1)
    first, second = compiled(*inputs), compiled(*inputs)
    assert not torch.equal(*first)
    assert not torch.equal(first[0], second[0])
    torch.manual_seed(1)
    assert_close(compiled(*inputs), first, rtol=0, atol=0)


def test_meta_tensors_give_shapes():
    out = attention(*(x.to("meta") for x in qkv()))
    assert (out.device.type, out.shape) == ("meta", (2, 4, 5, 6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("compiled", [False, True])
def test_autocast(dtype, compiled):
    def cast_by_autocast(q, k, v):
        with torch.autocast("cpu", dtype):
            return attention(q, k, v)

    def cast_by_hand(*inputs):
        return attention(*(x.to(dtype) for x in inputs))

    assert cast_by_autocast(*qkv(dtype=torch.float64)).dtype == torch.float64
    if compiled:
        cast_by_autocast = torch.compile(cast_by_autocast, backend="aot_eager", fullgraph=True)
    inputs = [x.detach().requires_grad_() for x in qkv()]
    results = [with_gradients(f, inputs) for f in (cast_by_autocast, cast_by_hand)]
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_inference_skips_the_dispatcher(mode, monkeypatch):
    inputs = qkv(grad=True)
    wanted = attention(*inputs)
    monkeypatch.setattr(_operator, "call", None)
    with mode():
        out = attention(inputs[0] * 1, *inputs[1:])
    assert not out.requires_grad
    assert torch.equal(out, wanted)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_dropout(reentrant):
    def layer(q, k, v):
        return attention(q, k, v, dropout=0.5).sin()

    def gradients(run):
        torch.manual_seed(0)
        inputs = [x.detach().requires_grad_() for x in qkv()]
        run(*inputs).sum().backward()
        return [x.grad for x in inputs]

    again = gradients(lambda *x: checkpoint(layer, *x, use_reentrant=reentrant))
    assert_close(again, gradients(layer), rtol=0, atol=0)


def test_the_profiler_shows_one_row_for_each_pass():
    def run():
        torch.manual_seed(0)
        return with_gradients(lambda *x: attention(*x, dropout=0.5), qkv(grad=True))

    with torch.profiler.profile() as profile:
        observed = run()
    rows = {x.key: x.count for x in profile.key_averages() if "fastattn" in x.key.lower()}
    assert rows == {"fastattn::attention": 1, "fastattn::attention_backward": 1}
    assert_close(run(), observed, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("call", "pairs"),
    [
        (attention, 3 * 32 * 32),
        (scaled_dot_product_attention, 3 * 32 * 32),
        (lambda q, k, v: attention(q, k[:, :2], v[:, :2], layout="LHD"), 32 * 3 * 2),
        (lambda q, k, v: attention_varlen(q[0], k[0], v[0], [0, 1, 3]), 32 * (1 + 4)),
    ],
)
def test_flops_are_counted(call, pairs):
    with FlopCounterMode(display=False) as counter:
        out = call(*randn(3, 1, 3, 32, 16, grad=True))
        assert counter.get_total_flops() == 4 * 16 * pairs
        out.sum().backward()
    assert counter.get_total_flops() == 14 * 16 * pairs


def test_a_checkpoint_may_change_route():
    inputs = qkv(grad=True)
    with through_the_dispatcher():
        out = checkpoint(
            lambda *x: attention(*x, dropout=0.5, seed=1), *inputs, use_reentrant=False
        )
    wanted = with_gradients(lambda *x: attention(*x, dropout=0.5, seed=1), inputs)[1]
    assert_close(torch.autograd.grad(out.square().sum(), inputs), wanted, rtol=0, atol=0)


def second_derivative(call, q):
    (d_q,) = torch.autograd.grad(call(q.requires_grad_()), q, create_graph=True)
    (d_q.square().sum() + q.sum()).backward()


def with_a_tangent(call, q):
    with forward_ad.dual_level():
        call(forward_ad.make_dual(q, torch.ones_like(q)))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("differentiate", "words"),
    [
        (second_derivative, "no second derivative"),
        (with_a_tangent, "q has a tangent"),
        (lambda call, q: torch.func.jvp(call, (q,), (q,)), "q has a tangent"),
        (lambda call, q: torch.func.grad(call)(q), "q requires a gradient inside"),
    ],
)
def test_derivatives_that_we_lack_are_refused(differentiate, words):
    q, k, v = qkv()
    with pytest.raises(NotImplementedError, match=words):
        differentiate(lambda q: attention(q, k, v).sum(), q)
