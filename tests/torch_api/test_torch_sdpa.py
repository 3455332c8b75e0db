"""The drop-in gives PyTorch's values, gradients, memory order and refusals."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls, randn  # noqa: E402

from fastattn.torch import scaled_dot_product_attention as ours  # noqa: E402

theirs = torch.nn.functional.scaled_dot_product_attention


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def compare(*arguments, tolerance=1e-5, **options):
    """Return whether our kernel ran, or None for a call that both refuse."""
    try:
        wanted = theirs(*arguments, **options)
    except (RuntimeError, TypeError, IndexError) as error:
        with pytest.raises(type(error)):
            ours(*arguments, **options)
        return None
    with kernel_calls() as calls:
        out = ours(*arguments, **options)
    assert (out.shape, out.dtype, strides(out)) == (wanted.shape, wanted.dtype, strides(wanted))
    if not options.get("dropout_p"):
        assert_close(out, wanted, rtol=tolerance, atol=tolerance)
        if inputs := [x for x in arguments if x is not None and x.requires_grad]:
            d_out = torch.randn_like(out)
            gradients = [torch.autograd.grad(x, inputs, d_out) for x in (out, wanted)]
            assert_close(*gradients, rtol=tolerance, atol=tolerance)
    return bool(calls)


@st.composite
def calls(draw):
    """Mostly good calls, in which any axis may be missing, broadcast, reordered or wrong."""
    random = draw(st.randoms(use_true_random=True))
    odd = random.choice([0, 0.05, 0.25])

    def rarely(usual, *others):
        return random.choice(others) if random.random() < odd else usual

    def tensor(batch, last):
        shape = [rarely(size, 1, 1, 1, 2, 3) for size in batch][rarely(0, 1, 2) :] + last
        order = list(range(len(shape)))
        moved = rarely(len(shape) - 1, len(shape))
        order[:moved] = random.sample(order[:moved], len(order[:moved]))
        x = torch.randn([shape[axis] for axis in order], dtype=torch.float64)
        return x.permute([order.index(axis) for axis in range(len(shape))])

    torch.manual_seed(random.getrandbits(32))
    batch = random.choice([[], [4], [2, 4], [2, 4], [2, 4], [1, 4], [3, 2, 4]])
    grouped = random.random() < 0.4
    kv_batch = [*batch[:-1], 2] if grouped and batch else batch
    L, S = random.choice([1, 3, 5]), random.choice([1, 5, 6])
    tensors = [tensor(batch, [L, 8]), tensor(kv_batch, [S, rarely(8, 7)])]
    tensors.append(tensor(kv_batch, [S, rarely(8, 3)]))
    kind = random.choice([None, None, bool, float])
    if kind:
        shape = [rarely(random.choice([1, size, size]), 2) for size in (*batch, L, S)]
        mask = tensor([], shape[random.choice([0, 0, 1, 2, 3]) :])
        tensors.append(mask > -0.5 if kind is bool else mask)
    for x in tensors:
        x.requires_grad_(x.is_floating_point() and random.random() < 0.3)
    options = {"is_causal": random.random() < 0.3, "enable_gqa": grouped}
    return tensors, {**options, "scale": random.choice([None, 0.3]), "dropout_p": rarely(0.0, 0.5)}


def check_call(call):
    tensors, options = call
    served = compare(*tensors, tolerance=1e-10, **options)
    q, k, v, *mask = tensors
    unequal_groups = options["enable_gqa"] and k.shape[-3:-2] != v.shape[-3:-2]
    assert served is not False or unequal_groups or (q.ndim == 4 and mask and mask[0].ndim < 2)


@given(calls())
def test_agrees_with_pytorch(call):
    check_call(call)


@pytest.mark.slow
@settings(max_examples=6 * settings.default.max_examples)
@given(calls())
def test_agrees_with_pytorch_on_more_calls(call):
    check_call(call)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("mask_type", [torch.bool, torch.float32, torch.float16, torch.int64])
def test_types(dtype, mask_type):
    q, k, v = (randn(2, 4, 40, 16, dtype=dtype, grad=True) for _ in range(3))
    mask = (torch.rand(40, 40) > 0.5).to(mask_type)
    served = compare(q, k, v, mask, tolerance=max(1e-5, 4 * torch.finfo(dtype).eps))
    assert served is (True if mask_type in (torch.bool, torch.float32, dtype) else None)


def test_autocast():
    q, k, v, mask = randn(4, 1, 2, 8, 8)
    with torch.autocast("cpu"):
        assert compare(q, k.half(), v, mask, tolerance=4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_row_without_keys(hidden):
    mask = torch.ones(5, 5, dtype=type(hidden))
    mask[2] = hidden
    assert compare(*(randn(1, 2, 5, 8, dtype=torch.float64, grad=True) for _ in range(3)), mask)


@pytest.mark.parametrize(
    "change",
    [
        {"key": torch.zeros(1, 2, 5, 8, dtype=torch.float64)},
        {"query": torch.zeros(8)},
        {"query": [[0.0] * 8]},
        {"dropout_p": -0.1},
        {"dropout_p": 1.5},
        {"is_causal": 1},
        {"enable_gqa": None},
        {"scale": "1"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_refusals(change):
    arguments = dict(zip(("query", "key", "value"), randn(3, 1, 2, 5, 8), strict=True))
    assert compare(**{**arguments, **change}) is None


@pytest.mark.filterwarnings("ignore")
def test_calls_that_are_handed_over():
    class Marked(torch.Tensor):
        pass

    q, k, v = randn(3, 1, 2, 5, 8)
    assert compare(q, k, v, dropout_p=1.0) is False
    assert compare(q, k, v, scale=torch.tensor(2.0)) is False
    assert compare(q[..., :0], k[..., :0], v) is False
    assert type(ours(q.as_subclass(Marked), k, v)) is Marked
    assert ours(q.to("meta"), k.to("meta"), v.to("meta")).is_meta
    nested = torch.nested.nested_tensor([q[0], q[0, :, :3]])
    assert_close(ours(nested, nested, nested).unbind(), theirs(nested, nested, nested).unbind())
    assert_close(*(torch.func.grad(lambda q, f=f: f(q, k, v).sum())(q) for f in (ours, theirs)))


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("variant", ["causal_upper_left", "causal_lower_right"])
def test_causal_bias(variant, patched, monkeypatch):
    from torch.nn.attention import bias

    q, (k, v), mask = randn(1, 2, 3, 8), randn(2, 1, 2, 7, 8), getattr(bias, variant)(3, 7)
    wanted = theirs(q, k, v, mask)
    if patched:
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    assert_close(ours(q, k, v, mask), wanted)


@pytest.mark.filterwarnings("ignore")
def test_jagged_tensors_while_it_is_in_the_place_of_pytorchs(monkeypatch):
    parts = [randn(length, 2, 8) for length in (3, 5)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    wanted = theirs(x, x, x)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    assert_close(ours(x, x, x).values(), wanted.values())
    assert torch.nn.functional.scaled_dot_product_attention is ours


def test_a_subclass_is_called_by_pytorchs_function(monkeypatch):
    class Knows(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function is theirs

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    q = randn(1, 2, 5, 8)
    assert ours(q, q, q, q.as_subclass(Knows)) is True


@pytest.mark.filterwarnings("ignore")
def test_tensors_that_the_extension_cannot_read():
    q, k, v = randn(3, 1, 2, 5, 8)
    assert not compare(q, k.to_sparse(), v)
    assert not compare(q, k, v, torch.ones(5, 5).to_sparse())
    assert compare(q, torch.complex(k, k).conj().imag, v)
    assert compare(q, torch._efficientzerotensor(k.shape), v)
    assert compare(*randn(3, *[1] * 34, 2, 2)) is False
    assert compare(*(randn(3, 1, 1, 1, 1).expand(-1, -1, -1, -1, 2**20 + 1) / 1e3)) is not None


def test_in_the_place_of_pytorchs(monkeypatch):
    layer, x = torch.nn.MultiheadAttention(16, 2), randn(5, 3, 16)
    wanted = layer(x, x, x, need_weights=False)[0]
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)
    with kernel_calls() as calls:
        assert_close(layer(x, x, x, need_weights=False)[0], wanted)
    assert len(calls) == 1


def test_math_backend_keeps_its_second_derivative():
    with sdpa_kernel(SDPBackend.MATH):
        q = randn(1, 1, 2, 2, dtype=torch.float64, grad=True)
        assert torch.autograd.gradgradcheck(lambda q: ours(q, q, q), q)


def test_dropout_rate_and_scaling():
    q = torch.zeros(1, 1, 200, 8)
    weights = ours(q, q, torch.eye(200)[None, None], dropout_p=0.25)
    assert_close(weights.unique(), torch.tensor([0, 1 / 150]))
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
