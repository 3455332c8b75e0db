"""When a `BlockMask` is converted again."""

import collections
import copy
import dataclasses
import pickle
import types

import pytest

torch = pytest.importorskip("torch")

from flex_support import L, S, assert_agree, causal, definition, inputs, pairs  # noqa: E402
from torch.nn.attention import flex_attention as theirs  # noqa: E402
from torch.nn.attention.flex_attention import BlockMask, and_masks  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastattn.torch import create_block_mask  # noqa: E402
from fastattn.torch import flex_attention as flex  # noqa: E402


class Window(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(0))
        self.settings = types.SimpleNamespace(width=10)
        self.calls = []

    def forward(self, b, h, i, j):
        self.calls.append(1)
        return (i + self.shift - j).abs() < self.settings.width


CHANGES = {
    "in place": lambda window, _: window.shift.add_(30),
    "through data": lambda window, _: window.shift.data.add_(30),
    "through NumPy": lambda window, _: window.shift.numpy().fill(30),
    "another tensor": lambda window, _: setattr(window, "shift", torch.tensor(30)),
    "a number": lambda window, _: setattr(window.settings, "width", 50),
    "another rule": lambda window, mask: setattr(
        mask, "mask_mod", and_masks(mask.mask_mod, causal)
    ),
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_block_mask_is_converted_again_only_after_a_change(change, inference):
    leaves = inputs()
    with torch.inference_mode(inference):
        window = Window()
        mask = create_block_mask(lambda b, h, i, j: window(b, h, i, j), None, None, L, S, "cpu", 16)
        first = flex(*leaves, block_mask=mask)
        window.calls.clear()
        assert_close(flex(*leaves, block_mask=mask), first)
        assert_close(flex(*(x[:1, :2] for x in leaves), block_mask=mask), first[:1, :2])
        assert not window.calls
        CHANGES[change](window, mask)
        assert_close(flex(*leaves, block_mask=mask), definition(*leaves, pairs(mask.mask_mod)))


@dataclasses.dataclass(slots=True)
class Slotted:
    width: object = None


@pytest.mark.parametrize(
    ("holder", "reach"),
    [
        (Slotted(), lambda x: x),
        (collections.deque([Slotted()]), lambda x: x[-1]),
        (collections.UserDict(a=types.SimpleNamespace()), lambda x: x["a"]),
        (torch.nn.ModuleList([torch.nn.Module()]), lambda x: x[0]),
    ],
)
def test_a_change_shows_wherever_the_value_is_kept(holder, reach):
    def rule(b, h, i, j):
        return (i - j).abs() < reach(holder).width

    leaves = inputs()
    reach(holder).width = 10
    mask = create_block_mask(rule, None, None, L, S)
    got = flex(*leaves, lambda score, *_: score / reach(holder).width, mask)
    want = definition(*leaves, pairs(rule), lambda score: score / 10)
    reach(holder).width = 30
    assert_agree(got, want, leaves)
    assert_close(flex(*leaves, block_mask=mask), definition(*leaves, pairs(rule)))


def test_what_a_rule_does_not_read_may_change():
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.shift, self.steps, self.last, self.calls = (
                torch.tensor(3),
                torch.tensor(0),
                None,
                [],
            )
            self.mask = create_block_mask(self.rule, None, None, L, S)

        def rule(self, b, h, i, j):
            self.calls.append(j)
            return j <= i + self.shift

        def forward(self, q, k, v):
            self.last = flex(q, k, v, lambda score, b, h, i, j: score * self.shift, self.mask)
            self.steps += 1
            return self.last

    layer, leaves = Layer(), inputs()
    layer(*leaves)
    layer.calls.clear()
    want = definition(*leaves, torch.ones(L, S).tril(3).bool(), lambda scores: scores * 3)
    assert_agree(layer(*leaves), want, leaves)
    assert not layer.calls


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
    mask, leaves = create_block_mask(causal, None, None, L, S), inputs()
    want = flex(*leaves, block_mask=mask)
    assert b"fastattn.torch" not in pickle.dumps(mask)
    for other in copy.copy(mask), copy.deepcopy(mask), pickle.loads(pickle.dumps(mask)):
        assert_close(flex(*leaves, block_mask=other), want)
        other.mask_mod = theirs.noop_mask
        assert_close(flex(*leaves, block_mask=other), definition(*leaves))
