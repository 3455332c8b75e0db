"""ring_attention on 1 to 4 processes, against one call on the whole sequence.

A function whose name starts with `on_rank` runs in every rank of a group.
"""

import contextlib
import itertools
import os
import random
import re
import weakref
from pathlib import Path
from unittest import mock

import pytest
from children import linux_only

torch = pytest.importorskip("torch")
import torch.distributed as dist  # noqa: E402
from ranks import GROUPS, Ranks  # noqa: E402

from fastattn import _core  # noqa: E402
from fastattn.torch import attention, ring_attention  # noqa: E402
from fastattn.torch._ring import _passes  # noqa: E402
from fastattn.torch._ring._schedule import Schedule  # noqa: E402

pytestmark = linux_only
ROOT = Path(__file__).parents[2]
OPTIONS = {
    "causal": True,
    "scale": -0.4,
    "window": (21, 9),
    "softcap": 1.5,
    "alibi_slopes": [0.01, 0.1, 0.3, 0.0],
    "sinks": torch.tensor([-1.0, 0.0, 2.0, 4.0], dtype=torch.float64),
    "layout": "LHD",
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    with Ranks(4, tmp_path_factory.mktemp("ranks")) as started:
        yield started


def tokens_of(rank, lengths, balanced):
    whole = torch.arange(sum(lengths))
    if not balanced:
        return whole.split(lengths)[rank]
    runs = whole.view(2 * len(lengths), -1)
    return torch.cat([runs[rank], runs[-1 - rank]])


def sequence(tokens, dtype, shapes=((2, 4), (2, 2), (2, 2))):
    """Return q, k, v and d_out, heads first. `shapes` holds the axes before the tokens."""
    generator = torch.Generator().manual_seed(tokens)
    sizes = [(*x, tokens, features) for x, features in zip(shapes, (8, 8, 5), strict=True)]
    sizes.append(
        (*torch.broadcast_shapes(shapes[0], shapes[1][:-1] + (1,) * bool(shapes[1])), tokens, 5)
    )
    return [torch.randn(size, generator=generator).to(dtype) for size in sizes]


def differentiate(function, arrays, learned, options):
    """Return the result and the gradients of `learned`, all heads first."""
    swap = options.get("layout") == "LHD"
    q, k, v, d_out = (x.transpose(-2, -3) if swap and x.ndim > 2 else x for x in arrays)
    inputs = {"q": q, "k": k, "v": v} | {x: options[x] for x in ["sinks"] if x in options}
    inputs = {name: x.detach().requires_grad_(name in learned) for name, x in inputs.items()}
    out = function(**options | inputs)
    assert out.is_contiguous()
    if out.requires_grad:
        out.backward(d_out)
    found = {"out": out.detach()} | {n: x.grad for n, x in inputs.items() if n in learned}
    return {n: x.transpose(-2, -3) if swap and x.ndim > 2 else x for n, x in found.items()}


def on_rank_differentiate(arrays, lengths, balanced, learned, options):
    group = GROUPS[len(lengths)]
    own = [x[..., tokens_of(dist.get_rank(group), lengths, balanced), :] for x in arrays]
    return differentiate(
        ring_attention, own, learned, options | {"group": group, "balanced": balanced}
    )


def both_ways(ranks, arrays, lengths, balanced=False, learned=("q", "k", "v", "sinks"), **options):
    """Return what the ring gives, put together, and what one call gives in float64."""
    parts = ranks.run(
        len(lengths), on_rank_differentiate, arrays, lengths, balanced, learned, options
    )
    want = differentiate(attention, [x.double() for x in arrays], learned, options)
    order = torch.cat([tokens_of(r, lengths, balanced) for r in range(len(lengths))]).argsort()
    got = {name: [part[name] for part in parts] for name in want}
    return {
        n: sum(x) if n == "sinks" else torch.cat(x, -2)[..., order, :] for n, x in got.items()
    }, want


def check(ranks, lengths, balanced=False, shapes=((2, 4), (2, 2), (2, 2)), **options):
    arrays = sequence(sum(lengths), torch.float64, shapes)
    torch.testing.assert_close(
        *both_ways(ranks, arrays, lengths, balanced, **options), rtol=0, atol=1e-12
    )


@pytest.mark.parametrize("balanced", [False, True])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_each_option_and_all_together(ranks, size, balanced):
    lengths = [26] * size if balanced else [37, 1, 70, 12][:size]
    for options in {}, *({name: x} for name, x in OPTIONS.items()), OPTIONS:
        check(ranks, lengths, balanced, **options)


def test_random_runs_and_windows(ranks):
    rng = random.Random(0)
    for _ in range(40):
        size, balanced = rng.randint(2, 4), rng.random() < 0.4
        lengths = [rng.choice([0, 0, 1, 2, 9, 30]) for _ in range(size)]
        lengths = [2 * rng.randint(1, 9)] * size if balanced else lengths
        options = {name: x for name, x in OPTIONS.items() if rng.random() < 0.4}
        options["window"] = tuple(rng.choices([None, 0, 1, 8, 30, 2**63 - 1], k=2))
        learned = rng.sample(["q", "k", "v", "sinks"], rng.randint(0, 4))
        check(ranks, lengths, balanced, learned=learned, **options)


@pytest.mark.parametrize("layout", ["HLD", "LHD"])
@pytest.mark.parametrize(
    "shapes", [((), (), ()), ((4,), (), ()), ((3, 1, 2), (2, 1), (1, 1)), ((0, 2), (0, 1), (0, 1))]
)
def test_shapes(ranks, shapes, layout):
    check(ranks, [5, 20], shapes=shapes, causal=True, layout=layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_each_number_is_rounded_once(ranks, dtype):
    got, want = both_ways(ranks, sequence(120, dtype), [30] * 4, True, causal=True)
    in_bfloat16 = _core.arithmetic("bfloat16", "highest") != "float32"
    for name, x in got.items():
        assert x.dtype == dtype
        if dtype == torch.bfloat16 and in_bfloat16:  # those products round each weight once, too
            assert (x.double() - want[name]).norm() < 3e-3 * want[name].norm()
            continue
        torch.testing.assert_close(
            x.double(), want[name], rtol=torch.finfo(dtype).eps / 2, atol=5e-6
        )


def test_whole_states_are_merged(ranks):
    """Every score is -1e9, so both ranks' float32 lse is too, and would give 0.5."""
    q, k = torch.ones(4, 1), torch.full((4, 1), -1e9)
    v = torch.tensor([[0.0], [1.0], [1.0], [1.0]])
    got, _ = both_ways(ranks, [q, k, v, torch.ones(4, 1)], [1, 3], learned=["v"])
    assert got["out"].flatten().tolist() == [0.75] * 4
    assert got["v"].flatten().tolist() == [1.0] * 4


def test_a_hidden_nan_reaches_no_result(ranks):
    q, k, v, d_out = sequence(40, torch.float64)
    k[..., 25, :] = v[..., 25, :] = torch.nan
    got, want = both_ways(ranks, [q, k, v, d_out], [10] * 4, True, ["q"], causal=True)
    assert got["out"][..., :25, :].isfinite().all() and got["out"][..., 25:, :].isnan().all()
    torch.testing.assert_close(got, want, rtol=0, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize(("precision", "ceiling"), [("high", 2e-3), ("low", 4e-2)])
def test_precision_holds_its_ceiling_and_training_is_exact(ranks, precision, ceiling):
    arrays = list(torch.randn(4, 2, 1024, 64, generator=torch.Generator().manual_seed(0)))
    for learned, most in ((), ceiling), (["q"], 2e-6):
        got, want = both_ways(ranks, arrays, [512, 512], False, learned, precision=precision)
        assert (got["out"] - want["out"]).norm() < most * want["out"].norm()


def test_the_schedule_computes_and_sends_only_what_is_seen():
    sides = [None, 0, 3, 11]
    for balanced, causal, left, right in itertools.product(
        [False, True], [False, True], sides, sides
    ):
        lengths = [8, 8, 8] if balanced else [7, 0, 12, 2]
        schedule = Schedule(lengths, balanced, {"causal": causal, "window": (left, right)})
        for viewer, owner in itertools.product(range(len(lengths)), repeat=2):
            ahead = (
                tokens_of(owner, lengths, balanced) - tokens_of(viewer, lengths, balanced)[:, None]
            )
            seen = (ahead >= -(99 if left is None else left)) & (
                ahead <= (99 if right is None else right)
            )
            seen &= (ahead <= 0) | (not causal)
            keys = seen.any(0).nonzero().flatten().tolist()
            assert schedule.wanted(viewer, owner) == (
                range(keys[0], keys[-1] + 1) if keys else range(0)
            )
            for rows, columns, _ in schedule.blocks(viewer, owner):
                block = seen[rows.start : rows.stop, columns.start : columns.stop]
                assert block.any(0).all() and block.any(1).all()
                block[...] = False
            assert not seen.any()


def on_rank_watch():
    """Return the order of receiving and computing, and the most foreign keys held at once."""
    events, arrived, held = [], [], []
    receive, compute = dist.irecv, _passes._state

    def receiving(x, source, group, tag):
        if tag == _passes.KEYS_TAG:
            events.append("receive")
            arrived.append(weakref.ref(x.untyped_storage()))
            held.append(sum(storage() is not None for storage in arrived))
        return receive(x, source, group, tag)

    def computing(q, k, v, options):
        events.extend(["compute"] * ("kv_lengths" not in options))
        return compute(q, k, v, options)

    x = torch.ones(2, 10, 4, requires_grad=True)
    with (
        mock.patch.object(dist, "irecv", receiving),
        mock.patch.object(_passes, "_state", computing),
    ):
        out = ring_attention(x, x, x)
        order = list(events)
        out.sum().backward()
    return order, max(held), len(arrived)


def test_keys_travel_during_the_block_before_and_are_then_let_go(ranks):
    order = ["receive", "compute"] * 3 + ["compute"]
    assert ranks.run(4, on_rank_watch) == [(order, 2, 6)] * 4


def on_rank_differ(changes, size=3):
    arguments = dict(zip("qkv", torch.ones(3, 2, 6, 4), strict=True), sinks=[1.0, 2.0])
    arguments |= changes if dist.get_rank(GROUPS[size]) == 1 else {}
    try:
        ring_attention(**arguments, group=GROUPS[size])
    except (TypeError, ValueError) as error:
        return type(error), str(error)


@pytest.mark.parametrize(
    ("changes", "kind", "words"),
    [
        ({"q": torch.ones(4, 6, 4), "sinks": 1.0}, ValueError, r"shape of q .*\(2, tokens, 4\)"),
        ({"v": torch.ones(2, 6, 3)}, ValueError, "shape of v"),
        ({"k": torch.ones(2, 6, 4).half()}, ValueError, "dtype of k"),
        ({"k": torch.ones(2, 6, 4, requires_grad=True)}, ValueError, "requires a gradient"),
        ({"causal": True}, ValueError, "causal .* on rank 0 and True on rank 1"),
        ({"scale": 0.1}, ValueError, "scale"),
        ({"window": (1, 0)}, ValueError, "window"),
        ({"softcap": 2.0}, ValueError, "softcap"),
        ({"alibi_slopes": 1.0}, ValueError, "alibi_slopes"),
        ({"sinks": [1.0, 3.0]}, ValueError, "sinks"),
        ({"precision": "low"}, ValueError, "precision"),
        ({"balanced": True}, ValueError, "balanced"),
        ({"layout": "LHD", "sinks": 1.0}, ValueError, "layout"),
        ({"q": torch.ones(2, 5, 4)}, ValueError, "on rank 1: q has 5 tokens and k has 6"),
        ({"k": torch.ones(2, 6, 3)}, ValueError, "on rank 1: q has shape"),
        ({"q": None}, TypeError, "on rank 1: q must be"),
        ({"v": torch.ones(2, 6, 4, device="meta")}, TypeError, "on rank 1: v is on meta"),
        ({"balanced": "yes"}, TypeError, "on rank 1: balanced"),
        ({"window": (-1, 0)}, ValueError, "on rank 1: window"),
        ({"precision": "\U0001f40d" * 5000}, ValueError, "on rank 1: precision"),
    ],
)
def test_all_ranks_get_the_same_error_and_go_on(ranks, changes, kind, words):
    (answer,) = set(ranks.run(3, on_rank_differ, changes))
    assert answer[0] is kind and re.search(words, answer[1]), answer
    assert ranks.run(3, on_rank_differ, {}) == [None] * 3


def on_rank_refuse(lengths):
    x = torch.ones(lengths[dist.get_rank(GROUPS[2])], 4)
    with pytest.raises(ValueError, match=r"balanced=True each must hold the same even"):
        ring_attention(x, x, x, group=GROUPS[2], balanced=True)
    with pytest.raises(TypeError, match="group"):
        ring_attention(x, x, x, group=[0, 1])
    with pytest.raises(ValueError, match="not a member"):
        ring_attention(x, x, x, group=dist.GroupMember.NON_GROUP_MEMBER)


@pytest.mark.parametrize("lengths", [[4, 6], [5, 5]])
def test_runs_that_cannot_be_balanced_and_bad_groups(ranks, lengths):
    ranks.run(2, on_rank_refuse, lengths)


def test_without_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        ring_attention(*torch.ones(3, 2, 4))


def on_rank_break(when, how):
    """Rank 1 fails in its second kernel call. The others catch their errors, and stay alive."""
    calls, original = itertools.count(1), getattr(_passes._kernel, when)

    def failing(*arguments):
        if dist.get_rank() == 1 and next(calls) == 2:
            if how == "dies":
                os.kill(os.getpid(), 9)
            raise MemoryError
        return original(*arguments)

    x = torch.ones(2, 10, 4, requires_grad=True)
    try:
        with mock.patch.object(_passes._kernel, when, failing):
            # With this window a rank hears only from the one before, so the news must be passed on.
            for _ in range(2):
                ring_attention(x, x, x, window=(3, 0)).sum().backward()
    except (RuntimeError, MemoryError) as error:
        return "memory" if isinstance(error, MemoryError) else "error"


@pytest.mark.parametrize(
    ("when", "how", "interfaces"),
    [
        ("forward_for_training", "dies", 1),
        ("forward_for_training", "raises", 2),
        ("backward", "dies", 3),
        ("backward", "raises", 1),
        ("backward", "raises", 3),
    ],
)
def test_a_failing_rank_ends_the_others_with_an_error(when, how, interfaces, tmp_path):
    answer = "died" if how == "dies" else "memory"
    with Ranks(4, tmp_path, interfaces) as own:
        assert own.run(4, on_rank_break, when, how) == ["error", answer, "error", "error"]


def on_rank_execute(code):
    """The program finds its process group already made, and leaves it for the next test."""
    with contextlib.ExitStack() as stack:
        for name in "init_process_group", "destroy_process_group":
            stack.enter_context(mock.patch.object(dist, name))
        stack.enter_context(mock.patch("sys.argv", ["ring.py", "--tokens", "64"]))
        exec(code, {"__name__": "__main__"})


def test_the_page_and_the_example(ranks):
    page = (ROOT / "docs/distributed.md").read_text(encoding="utf-8")
    blocks = re.findall(r"^```python\n(.*?)^```", page, re.S | re.M)
    assert blocks
    for code in "\n".join(blocks), (ROOT / "examples/ring.py").read_text(encoding="utf-8"):
        ranks.run(4, on_rank_execute, code)
