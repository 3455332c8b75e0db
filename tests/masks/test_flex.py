"""`flex_attention` and `create_block_mask`, against the definition and against PyTorch's."""

import functools
import inspect

import pytest

torch = pytest.importorskip("torch")

from flex_support import (  # noqa: E402
    RULES,
    B,
    H,
    L,
    S,
    assert_agree,
    causal,
    definition,
    inputs,
    pairs,
)
from torch.nn.attention import flex_attention as theirs  # noqa: E402
from torch.nn.attention.flex_attention import BlockMask  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from fastattn import Mask  # noqa: E402
from fastattn.torch import create_block_mask  # noqa: E402
from fastattn.torch import flex_attention as flex  # noqa: E402
from fastattn.torch._flex import _attention, _blocks, _scores  # noqa: E402


@pytest.fixture(params=["whole", "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(_blocks, "PIECE_PAIRS", 2500)
        monkeypatch.setattr(_scores, "_BLOCK_SCORES", 1)
        monkeypatch.setattr(_attention, "attend_fused", lambda *_: None)


@pytest.mark.parametrize("name", ["flex_attention", "create_block_mask"])
def test_the_signature_is_that_of_pytorch(name):
    ours = inspect.signature({"flex_attention": flex}.get(name, create_block_mask)).parameters
    for a, b in zip(
        ours.values(), inspect.signature(getattr(theirs, name)).parameters.values(), strict=False
    ):
        assert (a.name, a.kind) == (b.name, b.kind)
        assert a.default == b.default or a.name == "device"


@pytest.mark.parametrize(
    ("name", "block"), [*zip(RULES, [16, (32, 8), 128, 7, 35, 16], strict=True)]
)
def test_a_block_mask_is_that_of_pytorch_and_keeps_its_pairs(name, block, pieces):
    ours, other = (
        create(RULES[name], B, H, L, S, "cpu", block)
        for create in (create_block_mask, theirs.create_block_mask)
    )
    assert type(ours) is BlockMask
    for a, b in zip(ours.as_tuple(), other.as_tuple(), strict=True):
        assert (a.dtype == b.dtype and torch.equal(a, b)) if torch.is_tensor(a) else a == b
    leaves = inputs(Hkv=2)
    got = flex(*leaves, block_mask=other, enable_gqa=True)
    assert_agree(got, definition(*leaves, pairs(RULES[name])), leaves)


def test_the_later_options_of_create_block_mask():
    if "dq_kv_order" not in inspect.signature(theirs.create_block_mask).parameters:
        pytest.skip("an older PyTorch")
    options = {"separate_full_blocks": False, "compute_dq_write_order": True, "dq_kv_order": False}
    ours, other = (
        create(causal, None, None, L, S, "cpu", 16, **options).as_tuple()[:-1]
        for create in (create_block_mask, theirs.create_block_mask)
    )
    assert_close(ours, other)


@pytest.mark.parametrize("create", [create_block_mask, theirs.create_block_mask])
@pytest.mark.parametrize("made_for", [(None, None), (B + 2, H + 1)])
def test_the_rule_gets_the_batch_entries_and_heads_of_the_call(create, made_for):
    def rule(b, h, i, j):
        return j <= i - 9 * h + 20 * b

    mask, leaves = create(rule, *made_for, L, S, "cpu", 16), inputs()
    flex(*(x[:1, :1] for x in leaves), block_mask=mask)
    assert_agree(flex(*leaves, block_mask=mask), definition(*leaves, pairs(rule)), leaves)


def test_sizes_may_be_tensors():
    sizes, leaves = torch.tensor([B, H, L, S, 16]), inputs()
    for create in create_block_mask, theirs.create_block_mask:
        mask = create(
            causal, *sizes[:4], "cpu", (sizes[4], 8) if create is create_block_mask else 8
        )
        assert_close(flex(*leaves, block_mask=mask), definition(*leaves, pairs(causal)))


@pytest.mark.parametrize("rule", [None, causal])
def test_listed_blocks_decide_before_the_rule(rule):
    partial = torch.tensor([[[1, 2, 0]]]).int(), torch.tensor([[[[0, 9], [2, 1], [0, 0]]]]).int()
    full = torch.tensor([[[1, 0, 0]]]).int(), torch.tensor([[[[2], [0], [0]]]]).int()
    mask = BlockMask.from_kv_blocks(*partial, *full, 32, rule, (L, S), False)
    kept = torch.zeros(L, S, dtype=torch.bool)
    kept[:32, :32] = kept[32:64, 32:] = True
    kept = kept.tril() if rule else kept
    kept[:32, 64:] = True
    leaves = inputs()
    assert_agree(flex(*leaves, block_mask=mask), definition(*leaves, kept), leaves)


@pytest.mark.parametrize("masked", [None, "documents", "by head", "nothing"])
def test_a_score_mod_and_the_tensors_that_it_reads(masked, pieces):
    leaves = inputs(Hkv=2, batch=1)
    table = torch.linspace(-2, 2, B * H * (L + S)).view(B, H, -1).double().requires_grad_()

    def score_mod(score, b, h, i, j):
        return torch.tanh(score) * table[b][h, 0] + table[b, h, j - i + L]

    def modify(scores):
        distances = torch.arange(S) - torch.arange(L)[:, None] + L
        return scores.tanh() * table[..., :1, None] + table[:, :, distances]

    kept = masked and pairs(RULES[masked])
    got = flex(*leaves, score_mod, masked and Mask.from_dense(kept), enable_gqa=True)
    want = definition(*leaves, kept, modify)
    assert_agree(got, want, leaves if masked == "nothing" else [*leaves, table])


def test_a_score_mod_may_hide_keys_and_be_undefined_at_hidden_ones():
    def score_mod(score, b, h, i, j):
        return torch.where(j > 3, score * (i - j).double().sqrt(), -torch.inf)

    leaves, mask = inputs(), create_block_mask(causal, None, None, L, S)
    factors = (torch.arange(L)[:, None] - torch.arange(S)).clamp(0).double().sqrt()
    want = definition(*leaves, pairs(causal) & (torch.arange(S) > 3), factors.mul)
    assert_agree(flex(*leaves, score_mod, mask), want, leaves)


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for x in filter(torch.is_tensor, tree_leaves(result)):
            self.elements = max(self.elements, x.untyped_storage().nbytes() // x.itemsize)
        return result


@pytest.mark.parametrize("function", [torch.sin, torch.sigmoid])
def test_nothing_of_every_pair_is_made_or_saved(function, monkeypatch):
    monkeypatch.setattr(_blocks, "PIECE_PAIRS", 1 << 16)
    monkeypatch.setattr(_scores, "_BLOCK_SCORES", 1 << 16)
    x, saved = torch.ones(1, 1, 1024, 2, requires_grad=True), {}

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    # A conversion hides from dispatch modes.
    pieces, evaluate = [], _blocks.kept_pairs
    monkeypatch.setattr(_blocks, "kept_pairs", lambda *x: pieces.append(evaluate(*x)) or pieces[-1])
    with Largest() as largest, torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
        mask = create_block_mask(causal, None, None, 1024, 1024)
        flex(x, x, x, lambda score, b, h, i, j: function(score) * (i - j), mask).sum().backward()
    assert max(largest.elements, max(x.numel() for x in pieces)) <= 1 << 17
    assert 0 < sum(saved.values()) <= 1 << 16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("score_mod", [None, lambda score, b, h, i, j: score - (i - j) / 9])
def test_results_are_those_of_pytorch(score_mod, monkeypatch):
    monkeypatch.setattr(theirs, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
    q, k, v = (
        x.detach().transpose(1, 2).contiguous().transpose(1, 2) for x in inputs(2, B, torch.float32)
    )
    mask = create_block_mask(RULES["by head"], None, H, L, S)
    arguments = q, k, v, score_mod, mask, 0.3, True
    for request in {"return_lse": True}, {"return_aux": theirs.AuxRequest(lse=True)}, {}:
        got, want = (f(*arguments, **request) for f in (flex, theirs.flex_attention))
        assert_close(got, want, check_stride=not request)


def test_lse_has_a_gradient_and_the_largest_scores_are_served(pieces):
    q, k, v = inputs()
    request = theirs.AuxRequest(lse=True, max_scores=True)
    _, aux = flex(q, k, v, block_mask=create_block_mask(causal, 1, 1, L, S), return_aux=request)
    scores = (q @ k.mT / 8**0.5).masked_fill(~pairs(causal), -torch.inf)
    assert_close(aux.max_scores, scores.amax(-1))
    assert_agree(aux.lse, scores.logsumexp(-1), [q, k])


@pytest.mark.parametrize("score_mod", [None, lambda score, b, h, i, j: score * 2])
def test_types_and_empty_axes(score_mod):
    leaves = inputs(dtype=torch.bfloat16)
    out, lse = flex(*leaves, score_mod, return_lse=True)
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32)
    assert_close(out, flex(*(x.float() for x in leaves), score_mod).bfloat16())
    assert_close(flex(leaves[0], *(x.float() for x in leaves[1:]), score_mod), out)
    wide = flex(leaves[0].float(), *(x.double() for x in leaves[1:]), score_mod, return_lse=True)
    assert_close(wide, flex(*(x.float() for x in leaves), score_mod, return_lse=True))
    with torch.autocast("cpu"):
        assert_close(flex(*(x.float() for x in leaves), score_mod), out)
    for batch, queries, keys in (0, 3, 3), (1, 0, 3), (1, 3, 0):
        q, k = (torch.ones(batch, 1, n, 2) for n in (queries, keys))
        mask = create_block_mask(causal, None, None, queries, keys)
        assert_close(flex(q, k, k, score_mod, mask), q * 0)


def with_mask(*arguments):
    return {"block_mask": create_block_mask(causal, *arguments)}


@pytest.mark.parametrize(
    ("error", "words", "options"),
    [
        (TypeError, "query", lambda: {"query": [1.0]}),
        (ValueError, "key has shape", lambda: {"key": torch.ones(S, 8)}),
        (ValueError, "last axis", lambda: {"key": torch.ones(B, H, S, 7)}),
        (ValueError, "enable_gqa", lambda: {"query": torch.ones(B, 2 * H, L, 8)}),
        (ValueError, "batch size", lambda: {"query": torch.ones(3, H, L, 8)}),
        (TypeError, "score_mod", lambda: {"score_mod": 1}),
        (TypeError, "score_mod must return", lambda: {"score_mod": lambda *_: 1.0}),
        (ValueError, "one value", lambda: {"score_mod": lambda *_: torch.ones(2)}),
        (TypeError, "block_mask", lambda: {"block_mask": torch.ones(L, S, dtype=torch.bool)}),
        (ValueError, "block_mask", lambda: {"block_mask": Mask.documents([0] * L)}),
        (ValueError, "created for 71 queries", lambda: with_mask(1, 1, L + 1, S)),
        (ValueError, "4 heads", lambda: with_mask(1, 3, L, S)),
        (TypeError, "scale", lambda: {"scale": "1"}),
        (TypeError, "return_aux", lambda: {"return_aux": True}),
        (TypeError, "kernel_options", lambda: {"kernel_options": 3}),
        (ValueError, "Q_LEN", lambda: with_mask(1, 1, -1, S)),
        (ValueError, "BLOCK_SIZE", lambda: with_mask(1, 1, L, S, "cpu", 0)),
        (
            TypeError,
            "bools",
            functools.partial(create_block_mask, lambda b, h, i, j: i, 1, 1, 2, 2),
        ),
    ],
)
def test_bad_arguments(error, words, options):
    arguments = dict(zip(("query", "key", "value"), inputs(), strict=True))
    with pytest.raises(error, match=words):
        flex(**arguments | options())
