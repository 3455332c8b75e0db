"""What a `mask_mod` or `score_mod` reads may change: between calls, and before `backward()`."""

import contextvars
import copy
import functools
import pickle

import pytest

torch = pytest.importorskip("torch")

from flex_support import B, H, L, S, assert_agree, causal, definition, inputs, pairs  # noqa: E402
from torch.nn.attention import flex_attention as theirs  # noqa: E402
from torch.nn.attention.flex_attention import BlockMask, and_masks  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastattn.torch import create_block_mask  # noqa: E402
from fastattn.torch import flex_attention as flex  # noqa: E402
from fastattn.torch._flex import _blocks  # noqa: E402


@pytest.fixture
def conversions(monkeypatch):
    made, convert = [], _blocks.convert
    monkeypatch.setattr(_blocks, "convert", lambda *x: made.append(x) or convert(*x))
    return made


# Each of these keeps a width somewhere, and returns how to read it and how to set it.


def in_a_context_variable():
    variable = contextvars.ContextVar("width")
    return variable.get, variable.set


def in_an_attribute_of_a_function():
    def read():
        return read.width

    return read, functools.partial(setattr, read, "width")


def in_a_dict():
    settings = {}
    return lambda: settings["width"], functools.partial(settings.__setitem__, "width")


def in_a_new_buffer():
    module = torch.nn.Module()
    return lambda: module.width, lambda x: module.register_buffer("width", torch.tensor(x))


def in_a_tensor(write, size=1, dtype=torch.int64, step=1):
    tensor = torch.zeros(size, dtype=dtype)[::step]
    return lambda: tensor, lambda x: write(tensor, x)


REBOUND = {
    "a context variable": in_a_context_variable,
    "an attribute of a function": in_an_attribute_of_a_function,
    "a dict": in_a_dict,
    "another tensor": in_a_new_buffer,
}
WRITTEN = {
    "in place": lambda: in_a_tensor(torch.Tensor.fill_),
    "through NumPy": lambda: in_a_tensor(lambda t, x: t.numpy().fill(x)),
    "large, through data": lambda: in_a_tensor(lambda t, x: t.data[-1].fill_(x), 600_000),
    "strided bfloat16": lambda: in_a_tensor(lambda t, x: t.data.fill_(x), 6, torch.bfloat16, 2),
}


def width(read, i):
    x = read()
    return x[i * 0 - 1] if torch.is_tensor(x) and x.ndim else x


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("place", REBOUND | WRITTEN)
def test_a_block_mask_is_converted_again_only_after_a_change(place, inference, conversions):
    def rule(b, h, i, j):
        return (i - j).abs() < width(read, i)

    leaves = inputs()
    with torch.inference_mode(inference):
        read, write = (REBOUND | WRITTEN)[place]()
        write(10)
        mask = create_block_mask(rule, None, None, L, S, "cpu", 16)
        for count, now in enumerate([10, 50, 3], 1):
            write(now)
            want = definition(*leaves, pairs(rule))
            assert_close(flex(*leaves, block_mask=mask), want)
            assert_close(flex(*(x[:1, :2] for x in leaves), block_mask=mask), want[:1, :2])
            assert len(conversions) == count


@pytest.mark.parametrize("create", [create_block_mask, theirs.create_block_mask])
@pytest.mark.parametrize("handle", [lambda x: x, copy.copy, lambda x: x.to("cpu")])
@pytest.mark.parametrize("place", [in_a_dict, WRITTEN["through NumPy"]])
def test_a_change_before_the_first_call(create, handle, place):
    def rule(b, h, i, j):
        return j < width(read, i)

    (read, write), leaves = place(), inputs()
    for before, after in (16, 48), (48, 47):
        write(before)
        mask = handle(create(rule, None, None, L, S, "cpu", 16))
        write(after)
        assert_close(flex(*leaves, block_mask=mask), definition(*leaves, pairs(rule)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (lambda i, j: j <= i, lambda i, j: j >= i),
        (lambda i, j: j <= i, lambda i, j: i <= j),
        (lambda i, j: j + 2**24 > 2**24, lambda i, j: j + 2.0**24 > 2**24),
        (lambda i, j: j.clamp(min=40) > i, lambda i, j: j.clamp(max=40) > i),
    ],
)
def test_a_rule_that_takes_another_branch(before, after):
    branches, leaves = [before], inputs()
    mask = create_block_mask(lambda b, h, i, j: branches[-1](i, j), None, None, L, S, "cpu", 16)
    flex(*leaves, block_mask=mask)
    branches.append(after)
    assert_close(flex(*leaves, block_mask=mask), definition(*leaves, pairs(mask.mask_mod)))


@pytest.mark.parametrize("after", [lambda i, j: j >= i, lambda i, j: i == i, lambda i, j: i == j])
def test_another_branch_before_the_first_call_with_a_mask_from_pytorch(after):
    branches, leaves = [lambda i, j: j <= i], inputs()
    mask = theirs.create_block_mask(lambda b, h, i, j: branches[-1](i, j), 1, 1, L, S, "cpu", 16)
    branches.append(after)
    assert_close(flex(*leaves, block_mask=mask), definition(*leaves, pairs(mask.mask_mod)))


def test_a_selection_of_causal_blocks_stays_one():
    partial = torch.eye(5, 6, dtype=torch.bool)
    full = (torch.arange(6) == 0) & ~partial
    lists = [
        torch.tensor(x)[None, None].int()
        for kind in (partial, full)
        for x in _blocks.Lists.of_dense(kind.numpy())
    ]
    mask, leaves = BlockMask.from_kv_blocks(*lists, 16, causal, (L, S)), inputs()
    kept = (partial | full)[torch.arange(L)[:, None] // 16, torch.arange(S) // 16] & pairs(causal)
    assert_close(flex(*leaves, block_mask=mask), definition(*leaves, kept))


def test_another_rule_decides_in_the_partial_blocks():
    mask, leaves = create_block_mask(lambda b, h, i, j: j > i - 9, None, None, L, S), inputs()
    flex(*leaves, block_mask=mask)
    mask.mask_mod = and_masks(mask.mask_mod, causal)
    assert_close(flex(*leaves, block_mask=mask), definition(*leaves, pairs(mask.mask_mod)))


@pytest.mark.parametrize("place", REBOUND)
def test_the_backward_pass_sees_what_the_score_mod_read(place):
    (read, write), leaves = REBOUND[place](), inputs()
    got = want = 0
    for factor in 0.5, 3.0:
        write(factor)
        got = got + flex(*leaves, lambda score, *_: score * read())
        want = want + definition(*leaves, None, functools.partial(torch.mul, other=factor))
    write(7.0)
    seen = []
    leaves[0].register_hook(lambda _: seen.append(float(read())))
    torch.autograd.grad(got.sum(), leaves, retain_graph=True)  # a pass may be repeated
    assert_agree(got, want, leaves)
    assert seen == [7, 7, 7]


@pytest.mark.parametrize("result", [0, 1])
@pytest.mark.parametrize("place", WRITTEN)
def test_a_tensor_that_is_written_before_the_backward_pass(place, result):
    read, write = WRITTEN[place]()
    results = flex(*inputs(), lambda s, b, h, i, j: s * width(read, i), return_lse=True)
    write(2)
    with pytest.raises(RuntimeError, match="inplace"):
        results[result].sum().backward()


def test_what_the_tracer_cannot_see_is_never_taken_for_unchanged():
    class Scale(torch.autograd.Function):
        generate_vmap_rule, factor = True, 1
        forward = staticmethod(lambda x: x * Scale.factor)
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, gradient: gradient * Scale.factor)

    leaves = inputs()
    mask = create_block_mask(lambda b, h, i, j: j <= Scale.apply(i), None, None, L, S, "cpu", 16)
    out = flex(*leaves, lambda score, *_: Scale.apply(score), mask)
    Scale.factor = 2
    want = definition(*leaves, pairs(lambda b, h, i, j: j <= 2 * i))
    assert_close(flex(*leaves, block_mask=mask), want)
    with pytest.raises(RuntimeError, match="before the backward pass"):
        out.sum().backward()


def test_what_a_rule_does_not_read_may_change(conversions):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.steps, self.calls = torch.tensor(3), torch.tensor(0), []
            self.mask = create_block_mask(self.rule, None, None, L, S)

        def rule(self, b, h, i, j):
            self.calls.append(j)
            self.steps += 1
            return j <= i + self.shift

        def forward(self, q, k, v):
            self.last = flex(q, k, v, lambda score, b, h, i, j: score * self.shift, self.mask)
            self.steps += 1
            return self.last

    layer, leaves = Layer(), inputs()
    with torch.no_grad(), torch.autocast("cpu"):
        layer(*leaves)
    want = definition(*leaves, torch.ones(L, S).tril(3).bool(), lambda scores: scores * 3)
    assert_agree(layer(*leaves), want, leaves)
    assert (len(conversions), len(layer.calls)) == (1, 3)


def test_lists_that_say_more_than_the_rule_outlive_its_changes():
    limit = torch.tensor(S)
    lists = torch.ones(1, 1, 1).int(), torch.zeros(1, 1, 1, 1).int()
    rule = lambda b, h, i, j: j < limit  # noqa: E731
    mask = BlockMask.from_kv_blocks(*lists, None, None, (L, 32), rule, (L, S), False)
    leaves = inputs()
    for first, end, change in (0, 32, limit.sub_), (32, 64, lists[1].add_):
        flex(*leaves, block_mask=mask)
        change(1)
        kept = (torch.arange(S) >= first) & (torch.arange(S) < end)
        assert_close(flex(*leaves, block_mask=mask), definition(*leaves, kept))


def test_a_used_block_mask_is_copied_and_stored_without_its_conversion():
    mask, leaves = create_block_mask(causal, B, H, L, S), inputs()
    want = flex(*leaves, block_mask=mask)
    assert b"fastattn.torch" not in pickle.dumps(mask)
    for other in copy.copy(mask), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)):
        assert_close(flex(*leaves, block_mask=other), want)
        other.mask_mod = theirs.noop_mask
        assert_close(flex(*leaves, block_mask=other), definition(*leaves))
