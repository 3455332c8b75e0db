"""fastattn.torch.attention and attention_varlen: values, gradients and errors."""

import contextlib
import doctest
import itertools
import multiprocessing
import subprocess
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls, randn, through_the_dispatcher, torch_threads  # noqa: E402

import fastattn  # noqa: E402
import fastattn.torch  # noqa: E402
from fastattn import _core, reference  # noqa: E402
from fastattn.torch import _dispatch, attention, attention_varlen  # noqa: E402

B, H, HKV, L, S = 2, 4, 2, 5, 7
OPTIONS = {
    "plain": lambda: {},
    "causal": lambda: {"causal": True, "scale": -0.7},
    "mask": lambda: {"mask": torch.rand(B, 1, L, S) > 0.4},
    "key_mask": lambda: {"key_mask": torch.tensor([[0, 0, 1, 1, 1, 1, 1], [1] * S])},
    "bias": lambda: {"bias": randn(H, S, L).mT},
    "window": lambda: {"window": (2, None), "q_offset": -1},
    "lengths": lambda: {"kv_lengths": torch.tensor([0, 6]), "q_offset": [0, 1], "causal": True},
    "softcap": lambda: {"softcap": 2},
    "alibi": lambda: {"alibi_slopes": [0.1, 0.2, 0.3, 0.4], "q_offset": torch.tensor([3, 1])},
    "sinks": lambda: {"sinks": randn(H)},
    "dropout": lambda: {"dropout": 0.3, "seed": 2**64 - 3},
    "what the core takes": lambda: {"causal": 1, "window": (2**70, 0), "scale": np.array(0.5)},
    "numpy scalars": lambda: {"causal": np.True_, "q_offset": np.int32(1), "scale": np.float32(2)},
}


@pytest.fixture(params=["inference", "autograd", "operator"])
def grad(request):
    """Take each route to the kernels, and say whether the inputs are to need gradients."""
    with through_the_dispatcher() if request.param == "operator" else contextlib.nullcontext():
        yield request.param != "inference"


def qkv(**how):
    return randn(B, H, L, 6, **how), randn(B, HKV, S, 6, **how), randn(B, HKV, S, 3, **how)


def expected(*tensors, **options):
    def array(x):
        return x.detach().resolve_neg().numpy() if isinstance(x, torch.Tensor) else x

    options = {name: array(x) for name, x in options.items()}
    results = reference.attention(*map(array, tensors), return_lse=True, **options)
    return tuple(torch.tensor(x, dtype=torch.float32) for x in results)


@pytest.mark.parametrize("name", OPTIONS)
def test_options_match_the_reference(name, grad):
    tensors, options = qkv(grad=grad), OPTIONS[name]()
    assert_close(attention(*tensors, return_lse=True, **options), expected(*tensors, **options))


@pytest.mark.parametrize("layout", ["HLD", "LHD"])
@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 6), (7, 6), (7, 3)],
        [(4, 5, 6), (7, 6), (7, 3)],
        [(5, 6), (2, 1, 7, 6), (1, 7, 3)],
        [(1, 4, 5, 6), (3, 2, 7, 6), (1, 2, 7, 3)],
        [(3, 1, 4, 5, 6), (2, 2, 7, 6), (2, 7, 3)],
        [(1, 4, 5, 6), (0, 2, 7, 6), (1, 2, 7, 3)],
        [(2, 4, 0, 6), (2, 2, 7, 6), (2, 2, 7, 3)],
        [(2, 4, 5, 6), (2, 2, 0, 6), (2, 2, 0, 3)],
    ],
)
def test_shapes_broadcast(shapes, layout, grad):
    tensors = [randn(*shape, grad=grad) for shape in shapes]
    if layout == "LHD":
        tensors = [x.transpose(-3, -2) if x.ndim > 2 else x for x in tensors]
    out, lse = attention(*tensors, layout=layout, return_lse=True)
    assert out.is_contiguous()
    assert_close((out, lse), expected(*tensors, layout=layout))
    if grad:
        gradients = torch.autograd.grad(out.sum(), tensors)
        # Each row's weights sum to 1, if it has keys.
        assert gradients[2].sum().item() == pytest.approx(out.numel() * bool(tensors[2].numel()))


@pytest.mark.parametrize(
    ("q_type", "kv_type", "result"),
    [
        (torch.float16, torch.float16, torch.float16),
        (torch.bfloat16, torch.bfloat16, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.float32),
        (torch.float16, torch.bfloat16, torch.float32),
        (torch.float32, torch.float64, torch.float64),
        (torch.float32, torch.int32, torch.float64),
    ],
)
def test_types_promote(q_type, kv_type, result, grad):
    q, (_, k, v) = randn(B, H, L, 6, dtype=q_type, grad=grad), qkv(dtype=kv_type)
    out, lse = attention(q, k, v, return_lse=True)
    assert (out.dtype, lse.dtype) == (result, torch.promote_types(result, torch.float32))
    wide = q.detach().double().requires_grad_()
    exact = attention(wide, k.double(), v.double())
    assert_close(out.double(), exact, rtol=0, atol=8 * torch.finfo(result).eps)
    if grad:
        out.sum().backward()
        exact.sum().backward()
        assert_close(q.grad.double(), wide.grad, rtol=0, atol=8 * torch.finfo(q_type).eps)


def test_negated_views_keep_their_sign(grad):
    q, k, v = (torch.complex(x, x).conj().imag for x in qkv(grad=grad))
    bias = torch.randn(L, S, dtype=torch.complex64).conj().imag
    assert all(x.is_neg() for x in (q, k, v, bias))
    out = attention(q, k, v, bias=bias)
    assert_close(out, expected(q, k, v, bias=bias)[0])
    if grad:
        d_out = torch.randn(out.shape, dtype=torch.complex64).conj().imag
        given = torch.autograd.grad(out, v, d_out, retain_graph=True)
        assert_close(given, torch.autograd.grad(out, v, d_out.resolve_neg()), rtol=0, atol=0)


def test_inputs_are_not_copied(grad):
    q, k, v = randn(1, 200, 3, 4, 64, grad=grad).permute(2, 0, 3, 1, 4)
    mask = torch.ones(200, dtype=torch.bool).expand(1, 4, 200, 200)
    with torch.profiler.profile(profile_memory=True) as profile:
        out = attention(q, k, v, mask=mask)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert out.nbytes <= allocated < 1.1 * out.nbytes


@pytest.mark.parametrize("name", OPTIONS)
def test_gradcheck(name):
    options = OPTIONS[name]()
    extra = [randn(*shape, dtype=torch.float64, grad=True) for shape in [(H, 1, S), (H,)]]

    def call(q, k, v, bias, sinks):
        return attention(q, k, v, **{**options, "bias": bias, "sinks": sinks}, return_lse=True)

    inputs = (*qkv(dtype=torch.float64, grad=True), *extra)
    assert torch.autograd.gradcheck(call, inputs, fast_mode=True)


@pytest.mark.parametrize("wanted", range(5))
def test_one_gradient_alone(wanted):
    def gradient(needed):
        torch.manual_seed(0)
        inputs = [*qkv(), randn(L, S), randn(H)]
        q, k, v, bias, sinks = (x.requires_grad_(i in needed) for i, x in enumerate(inputs))
        attention(q, k, v, bias=bias, sinks=sinks).square().sum().backward()
        return inputs[wanted].grad

    assert_close(gradient([wanted]), gradient(range(5)))


@pytest.mark.filterwarnings("ignore")
def test_gradients_that_have_no_memory():
    q, k, v = qkv(grad=True)
    out, d_outs = attention(q, k, v), randn(2, B, H, L, 3)
    (zeros,) = torch.autograd.grad(out, v, torch._efficientzerotensor(out.shape), retain_graph=True)
    assert not zeros.any()
    each = [torch.autograd.grad(out, v, d_out, retain_graph=True)[0] for d_out in d_outs]
    assert_close(torch.autograd.grad(out, v, d_outs, is_grads_batched=True)[0], torch.stack(each))


def test_gradient_of_lse_alone():
    q, k = randn(H, L, 6, grad=True), randn(H, S, 6, grad=True)
    ours = attention(q, k, randn(H, S, 3), scale=1, return_lse=True)[1]
    theirs = (q @ k.mT).logsumexp(-1)
    assert_close(*(torch.autograd.grad(lse.sum(), (q, k)) for lse in (ours, theirs)))


def test_a_changed_input_is_noticed_by_backward():
    mask = torch.ones(L, S, dtype=torch.bool)
    out = attention(*qkv(grad=True), mask=mask)
    mask[0, 0] = False
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        out.sum().backward()


@pytest.mark.parametrize("keys", [None, [0, 2, 3, 9]])
def test_varlen_equals_its_sequences(keys):
    queries = [0, 4, 4, 9]
    q, k, v = randn(9, H, 6, grad=True), randn(9, HKV, 6, grad=True), randn(9, HKV, 3, grad=True)
    options = {"causal": True, "softcap": 3, "sinks": randn(H, grad=True), "return_lse": True}
    packed = attention_varlen(q, k, v, torch.tensor(queries, dtype=torch.int32), keys, **options)
    bounds = zip(itertools.pairwise(queries), itertools.pairwise(keys or queries), strict=True)
    parts = [
        attention(q[a:b], k[c:d], v[c:d], layout="LHD", **options) for (a, b), (c, d) in bounds
    ]
    joined = tuple(torch.cat(x) for x in zip(*parts, strict=True))
    assert_close(packed, joined)
    inputs, weights = (q, k, v, options["sinks"]), [torch.randn_like(x) for x in packed]
    assert_close(*(torch.autograd.grad(x, inputs, weights) for x in (packed, joined)))
    with torch.no_grad():
        assert_close(attention_varlen(q, k, v, queries, keys, **options), packed, rtol=0, atol=0)


def test_dropout_follows_manual_seed():
    tensors = qkv()
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([attention(*tensors, dropout=0.5) for _ in range(2)])
    assert_close(runs[0], runs[1], rtol=0, atol=0)
    assert not torch.equal(runs[0][0], runs[0][1])
    assert not torch.equal(runs[0][0], runs[2][0])


def test_backward_drops_what_forward_dropped():
    v = torch.eye(S, requires_grad=True)
    weights = attention(randn(L, 6), randn(S, 6), v, dropout=0.5)
    d_out = torch.randn_like(weights)
    assert_close(torch.autograd.grad(weights, v, d_out)[0], weights.T @ d_out)


def test_generator_is_left_alone_without_a_need():
    tensors = qkv(grad=True)
    state = torch.get_rng_state()
    attention(*tensors, dropout=0)
    attention(*tensors, dropout=0.5, seed=1)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("count", "given", "used"), [(1, None, 1), (3, None, 3), (3, 2, 2), (2, 2, 2), (2, 64, 64)]
)
def test_threads_follow_pytorch_and_openmp_is_asked_for_no_more(count, given, used):
    with torch_threads(count), kernel_calls() as forward, kernel_calls("backward") as backward:
        attention(*qkv(), threads=given)
        attention(*qkv(grad=True), threads=given).sum().backward()
    asked = [(call["threads"], call["openmp"]) for call in forward + backward]
    assert asked == [(used, used <= count)] * 3


@pytest.mark.parametrize("precision", ["high", "low"])
def test_precision_applies_only_without_gradients(precision, grad):
    q, k, v = randn(3, 2, 512, 64, grad=grad)
    arrays = [x.detach().numpy() for x in (q, k, v)]
    wanted = fastattn.attention(*arrays, precision="highest" if grad else precision)
    assert np.array_equal(attention(q, k, v, precision=precision).detach(), wanted)
    with torch.no_grad(), kernel_calls() as calls:
        attention_varlen(q, k, v, [0, 2], precision=precision)
    assert calls[0]["precision"] == precision


def test_bits_on_pytorch_threads_are_those_of_the_pool():
    q, k, v = randn(3, 4, 300, 32)
    alone = fastattn.attention(q.numpy(), k.numpy(), v.numpy(), causal=True, threads=1)
    for count in (2, 3):
        with torch_threads(count):
            assert np.array_equal(attention(q, k, v, causal=True).numpy(), alone)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_wait_for_pytorchs_threads():
    q, k, v = randn(3, 4, 300, 32)

    def child():
        sys.exit(not np.array_equal(attention(q, k, v).numpy(), wanted))

    with torch_threads(2):
        wanted = attention(q, k, v).numpy()
        process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
        process.start()
        process.join(60)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("q", np.zeros((B, H, L, 6), np.float32)),
        ("q", torch.zeros(6)),
        ("q", torch.zeros(())),
        ("k", torch.zeros(B, 3, S, 6)),
        ("k", torch.zeros(3, HKV, S, 6)),
        ("k", torch.zeros(B, HKV, S, 6, device="meta")),
        ("k", torch.zeros(B, HKV, S, 6).to_sparse()),
        ("q", torch.zeros(B, H, L, 6).to_sparse()),
        ("v", torch.zeros(B, HKV, S + 1, 3)),
        ("v", torch.zeros(B, HKV, S, 3, dtype=torch.complex64)),
        ("v", torch.zeros(B, HKV, S, 3, dtype=torch.float8_e5m2)),
        ("causal", "yes"),
        ("scale", float("nan")),
        ("scale", torch.ones((), requires_grad=True)),
        ("mask", torch.ones(L, S, dtype=torch.int64)),
        ("mask", torch.ones(S, L, dtype=torch.bool)),
        ("mask", "causal"),
        ("bias", torch.zeros(L, S, dtype=torch.complex64)),
        ("sinks", torch.zeros(H, dtype=torch.float8_e5m2)),
        ("bias", [[1.0], [1.0, 2.0]]),
        ("window", 3),
        ("window", (1.5, 0)),
        ("q_offset", 0.5),
        ("q_offset", 2**70),
        ("kv_lengths", [1, S + 1]),
        ("softcap", 0),
        ("alibi_slopes", torch.ones(H, requires_grad=True)),
        ("dropout", 1),
        ("dropout", None),
        ("seed", -1),
        ("layout", "BHLD"),
        ("precision", "medium"),
        ("precision", None),
        ("return_lse", "yes"),
        ("threads", 0),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(name, value, grad):
    arguments = {**dict(zip("qkv", qkv(grad=grad), strict=True)), name: value}
    with pytest.raises((TypeError, ValueError), match=rf"\b{name}\b"):
        attention(**arguments)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        *itertools.product(["q", "k", "bias"], [torch.strided, torch.jagged]),
        ("mask", None),
        ("bias", None),
    ],
)
def test_nested_tensors_and_causal_biases_are_named(name, layout, grad):
    from torch.nn.attention.bias import causal_upper_left

    x, words = causal_upper_left(L, S), "a CausalBias"
    if layout:
        x, words = (
            torch.nested.nested_tensor([randn(L, H, 6), randn(3, H, 6)], layout=layout),
            "nested",
        )
    with pytest.raises(TypeError, match=f"{name} is {words}"):
        attention(**dict(zip("qkv", qkv(grad=grad), strict=True)) | {name: x})


@pytest.mark.parametrize("bounds", [None, [1, 9], [0, 5, 4, 9], [0, 10], [0.0, 9.0]])
def test_bad_sequence_bounds_are_named(bounds):
    with pytest.raises((TypeError, ValueError), match="cu_seqlens_q"):
        attention_varlen(*randn(3, 9, H, 6), bounds)


@pytest.mark.parametrize("extra", ["torch", "transformers"])
def test_missing_dependency_names_the_extra(extra):
    code = f"import sys; sys.modules['torch'] = None; import fastattn.{extra}"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert f"fastattn[{extra}]" in result.stderr


@pytest.mark.parametrize("name", fastattn.torch.__all__)
def test_docstring_example(name):
    (example,) = doctest.DocTestFinder().find(getattr(fastattn.torch, name), globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize(
    "name", ["plain", "causal", "mask", "key_mask", "bias", "sinks", "dropout"]
)
@pytest.mark.parametrize("kv", [{}, {"dtype": torch.bfloat16}], ids=["one type", "two"])
def test_results_by_token_have_the_same_bits(name, kv):
    """Transformers takes them so, and inference writes them in place."""
    (q, *_), (_, k, v), options = qkv(), qkv(**kv), OPTIONS[name]()
    with torch.no_grad():
        got = _dispatch.attend_by_token(q, k, v, options)
    assert got.is_contiguous()
    assert torch.equal(got, attention(q, k, v, **options).transpose(1, 2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tokens_are_appended_only_to_their_own_buffer(dtype):
    buffer, new = randn(2, 3, 6, 4, dtype=dtype), randn(2, 2, 3, 4, dtype=dtype).transpose(1, 2)
    before, held = buffer.clone(), buffer[:, :, :4]
    for used, old, more in [
        (3, held, new),
        (4, held.clone(), new),
        (4, buffer[:, :, 1:5], new),
        (5, buffer[:, :, :5], new),  # no room
        (4, held, new[:1]),
        (4, held, new.double()),
        (4, held, new.mT.contiguous().mT),
    ]:
        assert _core.append_tokens((torch.Tensor,), buffer, used, old, more) is None
    assert torch.equal(buffer, before)
    assert _core.append_tokens((torch.Tensor,), buffer, 4, held, new) == buffer.shape
    assert torch.equal(buffer, torch.cat([before[:, :, :4], new], 2))
