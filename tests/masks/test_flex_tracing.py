"""What a `score_mod` may do, and what of PyTorch's may be at work around the call."""

import functools

import pytest

torch = pytest.importorskip("torch")

from flex_support import (  # noqa: E402
    IDS,
    RULES,
    B,
    H,
    L,
    S,
    assert_agree,
    at_kept_pairs,
    causal,
    definition,
    inputs,
    pairs,
    route,  # noqa: F401
)
from torch.testing import assert_close  # noqa: E402
from torch.utils import checkpoint  # noqa: E402

from fastattn import Mask  # noqa: E402
from fastattn.torch import create_block_mask  # noqa: E402
from fastattn.torch import flex_attention as flex  # noqa: E402
from fastattn.torch._flex import _trace  # noqa: E402

W = torch.linspace(0.5, 1.5, H).double().requires_grad_()
TABLE = torch.linspace(-1, 1, L * 3).view(L, 3).double().requires_grad_()
BY_DISTANCE = torch.cat([torch.linspace(0, 1, L), torch.full((S,), torch.nan)])
LINEAR = torch.nn.Linear(2, 1).double()
LEARNED = [W, TABLE, *LINEAR.parameters()]


class StraightThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x, weight: (x * weight).round())
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, gradient: (3 * gradient, 2 * gradient))


def partly_without_grad(s, b, h, i, j):
    with torch.no_grad():
        factor = s.tanh() * W[h] * W.sum()
    return s * factor + W[h] * s


def in_place(s, b, h, i, j):
    s += W[h] * j / S
    both = torch.stack([s, s.sin()])
    both[0] = s.cos()
    return both.sum()


def rewrites_a_constant(s, b, h, i, j):
    factor = torch.ones(1, dtype=s.dtype)
    first = (s + factor).sin()
    factor[0] = 3
    return first + s * factor


def with_autocast(s, b, h, i, j):
    with torch.autocast("cpu"):
        return s * (torch.ones(1, 3) / 3 @ (j + torch.arange(3.0)).view(3, 1) / S)


def softplus(x):
    return x.exp().log1p()


FUNCTIONS = {
    "the score itself": lambda s, *_: s,
    "a tensor that it read": lambda *_: W[0],
    "an index": lambda s, b, h, i, j: j // 9,
    "a custom function": lambda s, b, h, i, j: StraightThrough.apply(s, W[h]),
    "no_grad": partly_without_grad,
    "detach": lambda s, b, h, i, j: s * s.detach() * W.detach()[h] + W[h].detach() * W.exp()[h] * s,
    "a module": lambda s, b, h, i, j: LINEAR(torch.stack([s, (i - j).to(s.dtype) / S])),
    "several results": lambda s, b, h, i, j: (W * s * i).sin().sort().values[1:].sum(),
    "keywords": lambda s, b, h, i, j: torch.add(input=2 - s, other=W[h] * s, alpha=s.dim() + 3),
    "an operator": lambda s, b, h, i, j: torch.ops.aten.erf(s) * W.max().item(),
    "the score's type": lambda s, b, h, i, j: s * W.float().to(s).exp()[h] * W.type_as(s).sum(),
    "broadcasting": lambda s, b, h, i, j: torch.mul(*torch.broadcast_tensors(s, W)).sin().sum(),
    "in place": in_place,
    "a rewritten constant": rewrites_a_constant,
    "autocast": with_autocast,
    "a nested vmap": lambda s, b, h, i, j: torch.vmap(lambda w: (w * s).sin())(W).sum(),
    "TorchScript": lambda s, b, h, i, j: torch.jit.script(softplus)(s * W[h]),
    # These are undefined at hidden pairs.
    "log1p": lambda s, b, h, i, j: s - W[h] * torch.log1p((i - j).double()),
    "a root": lambda s, b, h, i, j: s * (W[h] * (i - j)).sqrt(),
    "a hidden row": lambda s, b, h, i, j: s * W[h] * i.double().log(),
    "a hidden head": lambda s, b, h, i, j: s * W[h] / (h + b),
    "NaN into a module": lambda s, b, h, i, j: LINEAR(torch.stack([s, (i - j).double().log()])),
    "the score's logarithm": lambda s, b, h, i, j: W[h] * s.abs().log(),
    "NaN in a table": lambda s, b, h, i, j: s + W[h] * BY_DISTANCE[i - j],
    "an index out of range": lambda s, b, h, i, j: s * TABLE[(i <= j) * 999 + j, 1],
    "a division by zero": lambda s, b, h, i, j: s + 7 // (i - j),
}


def earlier(b, h, i, j):
    return (j < i) & (j > i - 9) & (h + b > 0)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_score_mod_means_what_it_does_in_pytorch(name, route):  # noqa: F811
    leaves, kept, score_mod = inputs(), pairs(earlier), FUNCTIONS[name]
    _trace._SCALAR_RESULTS.clear()
    got = flex(*leaves, score_mod, create_block_mask(earlier, B, H, L, S))
    modify = functools.partial(at_kept_pairs, score_mod, kept)
    want = definition(*leaves, kept, modify)
    assert_agree(got, want, leaves + LEARNED)
    again = flex(*leaves, score_mod, Mask.from_dense(kept))  # with the results' types remembered
    assert_agree(again, definition(*leaves, kept, modify), leaves + LEARNED)
    with torch.no_grad():
        assert_close([again, flex(*leaves, score_mod, Mask.from_dense(kept))], [want, want])


@pytest.mark.parametrize(
    ("error", "words", "score_mod"),
    [
        (RuntimeError, "control flow", lambda s, b, h, i, j: s if i > j else -s),
        (RuntimeError, "item", lambda s, b, h, i, j: s * [1, 2, 3, 4][h.item()]),
        (RuntimeError, "random", lambda s, b, h, i, j: s + torch.rand(())),
        (IndexError, "out of bounds", lambda s, b, h, i, j: s + W[j]),
    ],
)
def test_what_a_score_mod_may_not_do(error, words, score_mod):
    leaves, mask = inputs(), create_block_mask(causal, None, None, L, S)
    with pytest.raises(error, match=words):
        flex(*leaves, score_mod, mask)
    assert_agree(flex(*leaves, lambda s, *_: s), definition(*leaves), leaves)


def saving(policy):
    contexts = checkpoint.create_selective_checkpoint_contexts
    return {"context_fn": lambda: contexts(lambda *_, **__: checkpoint.CheckpointPolicy[policy])}


@pytest.mark.parametrize("score_mod", [None, FUNCTIONS["log1p"]])
@pytest.mark.parametrize("how", ["reentrant", "plain", "MUST_SAVE", "PREFER_RECOMPUTE"])
def test_a_block_mask_that_is_first_used_in_a_checkpoint(how, score_mod):
    def rule(b, h, i, j):
        return (IDS[b, i] == IDS[b, j]) & (j <= i)

    _trace._SCALAR_RESULTS.clear()  # so that the first trace does more than its repeat
    leaves, mask = inputs(), create_block_mask(rule, B, None, L, S)
    options = {"use_reentrant": how == "reentrant"} | (saving(how) if how.isupper() else {})
    got = checkpoint.checkpoint(flex, *leaves, score_mod, mask, **options)
    got.square().sum().backward()
    want = flex(*leaves, score_mod, mask).square().sum()
    assert_close([x.grad for x in leaves], torch.autograd.grad(want, leaves))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, i, j: s * W[h]])
def test_under_the_transforms_of_torch_func(score_mod, masked):
    def attend(q):
        mask = create_block_mask(RULES["documents"], B, None, L, S) if masked else None
        return flex(q, k, v, score_mod, mask)

    q, k, v = (x.detach() for x in inputs())
    with pytest.raises(NotImplementedError, match=r"^q requires a gradient inside a torch\.func"):
        torch.func.grad(lambda q: attend(q).sum())(q)
    both = torch.stack([q, -q]).requires_grad_()
    assert_agree(torch.vmap(attend)(both), torch.stack([attend(x) for x in both]), [both])


def test_vmap_over_what_a_function_reads():
    def attend(factor):
        return flex(*leaves, lambda s, *_: s * factor)

    leaves, factors = inputs(), torch.tensor([1, 2])
    assert_close(torch.vmap(attend)(factors), torch.stack([attend(x) for x in factors]))
    with pytest.raises(NotImplementedError, match="mask_mod"):
        torch.vmap(lambda n: create_block_mask(lambda b, h, i, j: j < n, 1, 1, L, S))(factors)


@pytest.mark.parametrize(
    ("backend", "fullgraph"),
    [
        ("eager", False),
        pytest.param("aot_eager", True, marks=pytest.mark.slow),
        pytest.param("inductor", True, marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("kind", ["BlockMask", "Mask", "score_mod", "no mask"])
def test_under_the_compiler(kind, backend, fullgraph):
    torch.compiler.reset()
    score_mod = {"score_mod": FUNCTIONS["log1p"], "no mask": lambda s, *_: 2 * s}.get(kind)
    compiled = torch.compile(flex, backend=backend, fullgraph=fullgraph or kind == "Mask")
    leaves = inputs()
    for ids in IDS, IDS.flip(0):
        rule = lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (j <= i)  # noqa: B023, E731
        mask = None if kind == "no mask" else create_block_mask(rule, B, 1, L, S, "cpu", 16)
        mask = Mask.documents(ids[:, :L], ids) if kind == "Mask" else mask
        got, want = (f(*leaves, score_mod, mask) for f in (compiled, flex))
        assert_agree(got, want, [*leaves, W])


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_a_whole_graph_without_a_mask(backend):
    torch.compiler.reset()
    leaves = [x.detach() for x in inputs()]
    for function in flex, lambda *x: checkpoint.checkpoint(flex, *x, use_reentrant=False):
        attend = lambda *x: function(*x, lambda s, *_: 2 * s)  # noqa: B023, E731
        got = torch.compile(attend, backend=backend, fullgraph=True)(*leaves)
        assert_close(got, definition(*leaves, None, lambda scores: 2 * scores))


@pytest.mark.slow
def test_a_whole_graph_with_a_block_that_keeps_nothing():
    torch.compiler.reset()
    compiled = torch.compile(flex, backend="aot_eager", fullgraph=True)
    mask = Mask.from_dense(pairs(RULES["nothing"]))
    out = compiled(*inputs(), FUNCTIONS["a hidden row"], mask)
    assert_close(torch.autograd.grad(out.sum(), W)[0], W.detach() * 0)


@pytest.mark.slow
def test_a_whole_graph_follows_a_changed_rule_and_edited_lists():
    torch.compiler.reset()
    limit, leaves = torch.tensor(16), inputs()
    mask = create_block_mask(lambda b, h, i, j: j < limit, None, None, L, S, "cpu", 16)
    compiled = torch.compile(flex, backend="eager", fullgraph=True)
    for keys, changed in (40, limit), (32, mask.full_kv_num_blocks):
        changed.fill_(40 if changed is limit else 2)
        assert_close(compiled(*leaves, None, mask), definition(*leaves, torch.arange(S) < keys))


@pytest.mark.slow
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_block_mask_built_under_the_compiler(fullgraph):
    def attend(q, k, v):
        return flex(q, k, v, block_mask=create_block_mask(causal, None, None, L, S, BLOCK_SIZE=16))

    torch.compiler.reset()
    leaves = inputs()
    got = torch.compile(attend, backend="aot_eager", fullgraph=fullgraph)(*leaves)
    assert_agree(got, definition(*leaves, pairs(causal)), leaves)


@pytest.mark.slow
def test_a_score_mod_that_calls_a_compiled_function():
    compiled, leaves = torch.compile(softplus, backend="eager"), inputs()
    got = flex(*leaves, lambda s, *_: compiled(s))
    assert_agree(got, definition(*leaves, None, softplus), leaves)
