"""Whatever program PyTorch completes around its attention, the drop-in completes too."""

import contextlib
import functools
import random

import pytest
from hypothesis import settings

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch_support import kernel_calls, randn, through_the_dispatcher  # noqa: E402

import fastattn.torch  # noqa: E402
from fastattn.torch import scaled_dot_product_attention as ours  # noqa: E402

theirs = torch.nn.functional.scaled_dot_product_attention

PROGRAMS = settings.default.max_examples
MODES = [torch.enable_grad] * 8 + [torch.no_grad, torch.inference_mode]
TOLERANCE = {torch.float64: 1e-9, torch.float32: 2e-3, torch.bfloat16: 0.1}


class Program:
    """Every choice follows from the seed, so that both functions get the same program."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = self.pick(*[torch.float64] * 4, torch.float32, torch.bfloat16)
        self.dropout = self.pick(0, 0, 0, 0, 0.25)
        self.leaves = []

    def pick(self, *choices):
        return self.random.choice(choices)

    def happens(self, chance):
        return self.random.random() < chance

    def noise(self, shape):
        return torch.randn(shape, generator=self.generator).to(self.dtype)

    def tensor(self, shape, kind=float, learned=0.7):
        """Return a tensor of any origin, and the memory behind it."""
        stored = [1 if self.happens(0.05) else size for size in shape]
        with torch.inference_mode(self.happens(0.08)):
            x = self.noise(stored)
            if self.happens(0.1):
                x = x.mT.contiguous().mT
            if kind is bool:
                x = x > -0.5
        if kind is float and not x.is_inference() and self.happens(learned):
            self.leaves.append(x.requires_grad_())
            x = x * 1
        return x.expand(shape), x

    def inputs(self):
        batch = self.pick([], [4], [2, 4], [2, 4], [2, 4], [2, 1, 4])
        grouped = bool(batch) and self.happens(0.3)
        kv_batch = [*batch[:-1], self.pick(2, 1)] if grouped else batch
        L, S = self.pick(1, 3, 5), self.pick(2, 5)
        shapes = [*batch, L, 4], [*kv_batch, S, 4], [*kv_batch, S, self.pick(4, 4, 4, 3)]
        tensors = [self.tensor(shape) for shape in shapes]
        if shapes[0] == shapes[1] == shapes[2] and self.happens(0.5):
            tensors = tensors[:1] * 3
        if kind := self.pick(None, bool, float):
            shape = [self.pick(1, size) for size in batch][self.pick(0, 0, 1, 3) :]
            tensors.append(self.tensor([*shape, self.pick(1, L, L), S], kind, learned=0.3))
        options = {"is_causal": self.happens(0.2), "scale": self.pick(None, 0.3)}
        return *zip(*tensors, strict=True), {**options, "enable_gqa": grouped}

    def spoil(self, x):
        with torch.inference_mode() if x.is_inference() else torch.no_grad():
            x.logical_not_() if x.dtype == torch.bool else x.mul_(-2)

    def run(self, function):
        """Return every number that the program computes."""
        tensors, memory, options = self.inputs()
        call = functools.partial(function, dropout_p=self.dropout, **options)
        is_checkpointed = self.happens(0.1)
        if is_checkpointed:
            call = functools.partial(checkpoint, call, use_reentrant=False)
        is_cast = self.dtype != torch.float64 and self.happens(0.2)
        self.tolerance = TOLERANCE[torch.bfloat16 if is_cast else self.dtype]
        route = through_the_dispatcher if self.happens(0.3) else contextlib.nullcontext
        with self.pick(*MODES)(), torch.autocast("cpu", enabled=is_cast), route():
            out = call(*tensors)
        numbers = [out.detach().clone()]
        if not out.requires_grad:
            return numbers

        if self.happens(0.3):
            out += self.noise(out.shape)
        for x in memory:
            if self.happens(0.15) and not is_checkpointed:
                self.spoil(x)
        loss = (out.sin() if self.happens(0.5) else out * self.noise(out.shape)).sum()
        for is_last in self.pick([1], [1], [0, 1], [0, 1], [0, 0, 1]):
            found = torch.autograd.grad(
                loss, self.leaves, create_graph=not is_last, materialize_grads=True
            )
            numbers += [x.detach().clone() for x in found]
            loss = sum((x * self.noise(x.shape)).sum() for x in found) + out.sum()
            if self.happens(0.2) and not is_checkpointed:
                self.spoil(self.pick(*memory))
        return numbers


def compare(seed, function, context=contextlib.nullcontext):
    """Return whether PyTorch completes a program, and the kernels serve it."""
    program = Program(seed)
    try:
        wanted = program.run(theirs)
    except RuntimeError:
        return False
    try:
        with context(), kernel_calls() as calls:
            numbers = Program(seed).run(function)
        for x, right in zip(numbers, wanted, strict=True):
            assert (x.shape, x.dtype) == (right.shape, right.dtype)
            if not program.dropout:
                scale = max(right.abs().max().item(), 1)
                assert_close(x, right, rtol=0, atol=program.tolerance * scale)
    except Exception as error:
        error.add_note(f"in the program of seed {seed}")
        raise
    return bool(calls)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "part", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in range(1, 8))]
)
@pytest.mark.parametrize("way", ["drop-in", "patch"])
def test_random_programs(way, part):
    call = (ours,) if way == "drop-in" else (theirs, fastattn.torch.patch)
    seeds = range(part * PROGRAMS, (part + 1) * PROGRAMS)
    assert sum(compare(seed, *call) for seed in seeds) > 0.5 * PROGRAMS


@pytest.mark.parametrize(("shape", "added"), [((2, 5, 8), 0), ((1, 2, 5, 8), 0), ((2, 5, 8), 1)])
def test_a_mask_from_inference_mode_and_a_result_that_is_changed(shape, added):
    with torch.inference_mode():
        mask = torch.rand(5, 5) > 0.3
    inputs = [randn(*shape, grad=True) for _ in "qkv"]
    outs = [function(*inputs, mask) for function in (ours, theirs)]
    outs = [out.add_(added) if added else out for out in outs]
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs))


def test_a_mask_is_copied_at_its_unbroadcast_size():
    mask, sizes = torch.ones(50, dtype=torch.bool).expand(2, 4, 50, 50), []

    def pack(x):
        sizes.append((x.dtype, x.untyped_storage().nbytes()))
        return x

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        ours(*randn(3, 2, 4, 50, 8, grad=True), mask)
    assert (torch.bool, 50) in sizes


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("function", [ours, fastattn.torch.attention])
def test_half_precision_gradients_are_as_close_as_pytorchs(function, dtype):
    q, k, v, d_out = (torch.rand(4, 64, 6, 8) * 18 - 9).to(dtype)
    if dtype == torch.bfloat16 and fastattn._core.arithmetic("bfloat16", "highest") != "float32":
        # Only PyTorch's fused kernel, which takes four axes, multiplies in that type too.
        q, k, v, d_out = (x[None] for x in (q, k, v, d_out))

    def dq(function, dtype):
        x = q.to(dtype).detach().requires_grad_()
        return torch.autograd.grad(function(x, k.to(dtype), v.to(dtype)), x, d_out.to(dtype))[0]

    exact = dq(theirs, torch.float64)
    error, their_error = ((dq(f, dtype) - exact).norm() for f in (function, theirs))
    assert error < 1.2 * their_error


@pytest.mark.parametrize("shape", [(4, 3), (2, 4, 3), (2, 2, 4, 3)])
@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_second_derivatives_use_the_same_dropout(shape, dropout):
    mask = torch.rand(4, 4) > 0.3
    mask[1] = False

    def call(q, k, v, bias=mask):
        torch.manual_seed(1)
        return ours(q, k, v, bias, dropout)

    inputs = [randn(*x, dtype=torch.float64, grad=True) for x in (shape, shape, shape, (4, 4))]
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs[:3], fast_mode=True)


def test_a_gradient_penalty_through_an_encoder_layer(monkeypatch):
    layer = torch.nn.TransformerEncoderLayer(8, 2, 16).double()
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", ours)

    def penalty(x):
        torch.manual_seed(1)
        (d_x,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
        return d_x.square().sum()

    with kernel_calls() as calls:
        x = randn(3, 2, 8, dtype=torch.float64, grad=True)
        assert torch.autograd.gradcheck(penalty, x, fast_mode=True)
    assert calls[0]["dropout"] == 0.1


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["hessian", "vectorized", "func", "tangent", "mapped"])
def test_other_ways_to_differentiate(how):
    q, k, v = randn(3, 2, 3, 4, dtype=torch.float64)
    d_outs = randn(5, 2, 3, 4, dtype=torch.float64)

    def run(function):
        def loss(q):
            return function(q, k, v).sin().sum()

        if how in ("hessian", "vectorized"):
            return torch.autograd.functional.hessian(loss, q, vectorize=how == "vectorized")
        if how == "func":
            return torch.func.hessian(loss)(q)
        x = q.clone().requires_grad_()
        out = function(x, k, v)
        if how == "mapped":
            return torch.vmap(lambda d: torch.autograd.grad(out, x, d))(d_outs)
        with forward_ad.dual_level():
            (d_x,) = torch.autograd.grad(out, x, forward_ad.make_dual(*d_outs[:2]))
            return tuple(forward_ad.unpack_dual(d_x))

    assert_close(run(ours), run(theirs))
