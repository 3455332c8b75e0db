"""A `score_mod` inside the kernels, against PyTorch's evaluation of it at the kept pairs."""

import functools
import logging
import random

import pytest

torch = pytest.importorskip("torch")

from flex_support import B, H, L, S, assert_agree, at_kept_pairs, definition, inputs  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastattn import Mask, _core  # noqa: E402
from fastattn.torch import _program  # noqa: E402
from fastattn.torch import flex_attention as flex  # noqa: E402
from fastattn.torch._flex import _attention, _fused  # noqa: E402

GENERATOR = torch.Generator().manual_seed(2)
LEARNED = []


def learned(*shape):
    LEARNED.append(torch.randn(shape, generator=GENERATOR, dtype=torch.float64).requires_grad_())
    return LEARNED[-1]


def integers(end, *shape):
    return torch.randint(end, shape, generator=GENERATOR)


T, W, GATES, REL = learned(), learned(H), learned(B, H, S), learned(H, L + S)
DENSE, SMALL, C2P, P2C = learned(L + 3, S), learned(5, 7), learned(B, H, L, 6), learned(B, H, S, 6)
IDS, PATHS, TIMES = integers(5, B, S), integers(5, B, L, S), 1e9 + torch.arange(S).double()
HALF = torch.randn(S, generator=GENERATOR).bfloat16()
QUERIES, KEYS = torch.arange(L)[:, None], torch.arange(S)
MASKS = {
    "none": None,
    "causal": (KEYS <= QUERIES).expand(B, H, L, S),
    "holes": (integers(3, B, H, L, S) > 0) & (QUERIES % 9 > 0) & (KEYS // 16 != 2),
}


@pytest.fixture(autouse=True)
def programs(monkeypatch):
    """The programs that ran. No call here may go by blocks, unless its test says so."""
    ran, attend = [], _program.attend
    monkeypatch.setattr(_program, "attend", lambda *x: ran.append(x[3]) or attend(*x))
    monkeypatch.setattr(_attention, "attend_by_blocks", None)
    return ran


def check(score_mod, mask="none", Hkv=H, batch=B):
    leaves, kept = inputs(Hkv, batch), MASKS[mask]
    got = flex(*leaves, score_mod, kept if kept is None else Mask.from_dense(kept), enable_gqa=True)
    kept = torch.ones(B, H, L, S, dtype=torch.bool) if kept is None else kept
    want = definition(*leaves, kept, functools.partial(at_kept_pairs, score_mod, kept))
    assert_agree(got, want, leaves + LEARNED)
    if mask == "none":
        with torch.no_grad():  # the decode kernel
            row = flex(leaves[0][:, :, :1], *leaves[1:], score_mod, enable_gqa=True)
        assert_close(row, want[:, :, :1])


BUILT_IN = {
    "a factor": lambda s, b, h, i, j: -s / 3,
    "a soft cap": lambda s, b, h, i, j: 3 * torch.tanh(s / 2),
    "ALiBi": lambda s, b, h, i, j: s - W[h] * (i + 7 - j).abs(),
    "distances": lambda s, b, h, i, j: REL[h][j - i + L] + (s * 0.5).tanh() * 2,
    "any operator on distances": lambda s, b, h, i, j: s + torch.cos(T * (i.double() - j.double())),
    "integers": lambda s, b, h, i, j: s + (j - i) // 8,
    "a whole bias": lambda s, b, h, i, j: s + DENSE[i][j],
    "a bias of keys": lambda s, b, h, i, j: s + GATES[b, h, j].sin(),
}

PROGRAMS = {
    "a temperature": lambda s, b, h, i, j: s * T.exp() / W[h].exp(),
    "gates": lambda s, b, h, i, j: s * GATES[b, h, i].sigmoid() + (GATES[b, 0, i] - GATES[b, h, j]),
    "a decay": lambda s, b, h, i, j: s * torch.exp(-(i - j).abs() * W[h].abs() / 9),
    "a transposed bias": lambda s, b, h, i, j: s * DENSE[j % L, i] - DENSE[i + b, j],
    "DeBERTa": lambda s, b, h, i, j: (
        s + C2P[b, h, i, (i - j).clamp(-3, 2)] + P2C[b][h][j][(j - i).clamp(0, 5)]
    ),
    "Graphormer": lambda s, b, h, i, j: s + functional.embedding(PATHS[b, i, j], SMALL)[h],
    "two indices": lambda s, b, h, i, j: s + SMALL[IDS[b, i] - 2, IDS[b].int()[j]],
    "a gather by the score": lambda s, b, h, i, j: s + SMALL[2][(s * 2).long().clamp(-7, 6)],
    "a computed row": lambda s, b, h, i, j: s + C2P[b, h, i].cumsum(0)[IDS[b, j]],
    "dot products": lambda s, b, h, i, j: s + C2P[b, h, i] @ P2C[b, h, j] + (W * s).tanh().mean(),
    "hidden by the function": lambda s, b, h, i, j: torch.where(
        (IDS[b, i] == IDS[b, j]) & ~(i % 5 == 0) | (i + j > 140), s, s.new_full((), -torch.inf)
    ),
    "integer division": lambda s, b, h, i, j: (
        s
        * ((j - 2 * i) // (h - 5) % -3 + torch.div(i - 2 * j, 7, rounding_mode="trunc").fmod(i + 1))
    ),
    "large integers": lambda s, b, h, i, j: s + ((i + 10**6) * (j + 10**6) % 7),
    "narrow types": lambda s, b, h, i, j: s + HALF[i] * HALF[j] + (i / 7 * j).half() + i * j / 99,
    "in place": lambda s, b, h, i, j: s.mul_(W[h]).add_(i * j > 99),
    "kinks": lambda s, b, h, i, j: (
        s + sum(n * f(T * 0 + (T - T.detach()) + (i + j) % 3 - 1) for n, f in enumerate(KINKED, 1))
    ),
}
KINKED = [
    torch.abs,
    torch.relu,
    functional.leaky_relu,
    functional.logsigmoid,
    lambda x: x.clamp(-1, 0),
    lambda x: x.clamp(min=T - T.detach()),
    lambda x: torch.maximum(x, 2 * x),
    lambda x: torch.min(x, -x * 3),
]


@pytest.mark.parametrize("name", BUILT_IN | PROGRAMS)
def test_each_kind_of_function(name, programs):
    score_mod = (BUILT_IN | PROGRAMS)[name]
    check(score_mod)
    check(score_mod, "holes", Hkv=1, batch=1)
    assert bool(programs) == (name in PROGRAMS)


UNARY = [
    *KINKED,
    *(torch.tanh, torch.sigmoid, torch.neg, torch.square, torch.sign, torch.Tensor.detach),
    *(torch.floor, torch.ceil, torch.round, torch.trunc),
    *(functional.gelu, functional.silu, functional.softplus),
    lambda x: functional.gelu(x, approximate="tanh"),
    lambda x: functional.softplus(x, 2, 1),
    lambda x: x.clamp(max=2).exp() - x.tanh().exp2(),
    lambda x: (x * x + 0.1).log() + (x.abs() + 1).log2() - (x.abs() + 2).log10(),
    lambda x: x.abs().log1p(),
    lambda x: (x * x + 1).sqrt() + (x * x + 2).rsqrt(),
    lambda x: 2 - x.tanh() ** 3 + (x.abs() + 1) ** -2,
    lambda x: 1 / (x.abs() + 1),
]
BINARY = [
    *(torch.add, torch.mul, torch.maximum, torch.minimum),
    lambda x, y: torch.sub(x, y, alpha=2),
    lambda x, y: x / (y * y + 1),
    lambda x, y: torch.where(x > y, x, 2 * y),
    lambda x, y: x.where((x <= 0.3) ^ (y != 0), y),
    lambda x, y: x.masked_fill(y >= 0.5, 0.25) + (x < y),
    lambda x, y: x.clamp(max=y).lerp(y, 0.25),
]
TERMS = [
    lambda s, b, h, i, j: s,
    lambda s, b, h, i, j: s,
    lambda s, b, h, i, j: T,
    lambda s, b, h, i, j: W[h],
    lambda s, b, h, i, j: GATES[b, h, i],
    lambda s, b, h, i, j: GATES[0, h, j],
    lambda s, b, h, i, j: REL[h, i - j],
    lambda s, b, h, i, j: DENSE[i, j],
    lambda s, b, h, i, j: P2C[b, h, j, (i + j) % 6],
]


def random_function(rng, depth):
    if not depth:
        return rng.choice(TERMS)
    operation = rng.choice(rng.choice([UNARY, BINARY]))
    parts = [random_function(rng, depth - 1) for _ in range(1 + (operation in BINARY))]
    return lambda *pair: operation(*(part(*pair) for part in parts))


@pytest.mark.parametrize(
    "seed", [*range(len(UNARY)), *(pytest.param(n, marks=pytest.mark.slow) for n in range(50, 150))]
)
def test_random_functions(seed):
    rng = random.Random(seed)
    first, second = UNARY[seed % len(UNARY)], BINARY[seed % len(BINARY)]
    rest = random_function(rng, 3)
    score_mod = lambda s, *x: second(first(s * W[x[1]]), rest(s, *x)) + s  # noqa: E731
    check(score_mod, rng.choice([*MASKS]), rng.choice([1, 2, H]), rng.choice([1, B]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_every_float_type(dtype):
    def score_mod(s, b, h, i, j):
        x = s * weights[h] + paths[b, i, j] + HALF[j]
        return (
            sum(f(x) for f in UNARY[12:] if f not in UNARY[14:18]) / 4 + (times[i] - times[j]) % 2
        )

    weights, paths = W.detach().float().requires_grad_(), PATHS.to(torch.int8)
    times = torch.arange(S) * 3 + 2**30
    narrow = [*inputs(dtype=dtype), weights]
    got = flex(*narrow[:3], score_mod)
    wide = [x.detach().double().requires_grad_() for x in narrow]
    weights, kept = wide[3], torch.ones(B, H, L, S, dtype=torch.bool)
    want = definition(*wide[:3], None, functools.partial(at_kept_pairs, score_mod, kept))
    found, wanted = (
        [x, *torch.autograd.grad(x.sum(), y)] for x, y in ((got, narrow), (want, wide))
    )
    assert got.dtype == dtype
    for x, y in zip(found, wanted, strict=True):
        assert (x - y).norm() <= max(torch.finfo(dtype).eps, 1e-5) * y.norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name", ["exp", "log", "log1p", "sigmoid", "tanh", "sqrt", "round", "floor"]
)
def test_functions_over_their_whole_range(name, dtype):
    sizes = torch.cat([torch.logspace(-36, 37, 300), torch.arange(0, 80, 0.25)]).to(dtype)
    x = torch.cat([sizes, -sizes, sizes.new_tensor([torch.inf, -torch.inf, torch.nan])])
    q, k = x.new_zeros(1, 1, len(x), 1), x.new_zeros(1, 1, 1, 1)
    function = getattr(torch, name)
    got = flex(q, k, k, lambda s, b, h, i, j: function(s + x[i]), return_lse=True)[1].flatten()
    want = function(x).nan_to_num(torch.nan, torch.nan, -torch.inf)  # as softmax treats +inf
    eps = torch.finfo(dtype).eps
    rtol = (x.abs().clamp(1, 800) if name in ("exp", "sigmoid") else 1) * 4 * eps
    is_close = (got - want).abs() <= rtol * want.abs() + torch.finfo(dtype).tiny
    assert (is_close | (got == want) | (got.isnan() & want.isnan())).all()


def test_float64_tables_are_not_rounded_in_a_float32_call():
    leaves = inputs(dtype=torch.float32)
    got = flex(*leaves, lambda s, b, h, i, j: s - (TIMES[i] - TIMES[j]).abs())
    assert_close(got, definition(*leaves, None, lambda s: s - (QUERIES - KEYS).abs()))


@pytest.mark.parametrize(
    ("error", "score_mod"),
    [
        (IndexError, lambda s, b, h, i, j: s + SMALL[0, (j > i) * (i + j + 7)]),
        (IndexError, lambda s, b, h, i, j: s + SMALL[(2 * j > 2 * i + 1) * -6, IDS[b, j]]),
        (IndexError, lambda s, b, h, i, j: s + functional.embedding(2 * i - j - i, DENSE)[0]),
        (IndexError, lambda s, b, h, i, j: s * REL[h, (j > i) * 999 * (s == s)]),
        (IndexError, lambda s, b, h, i, j: s * REL[h, (j - i).clamp(min=0) * 999]),
        (RuntimeError, lambda s, b, h, i, j: s + 9 // (2 * i - j + 1)),
    ],
)
def test_an_error_counts_only_at_a_kept_pair(error, score_mod):
    check(score_mod, "causal")
    for queries in 1, L:
        q, k, v = inputs()
        with pytest.raises(error, match=r"out of|ZeroDivision"):
            flex(q[:, :, :queries], k, v, score_mod)


def test_tables_may_end_where_the_kept_pairs_do():
    score_mod = lambda s, b, h, i, j: s * C2P[b, h, j, 0] + DENSE[j, i]  # noqa: E731
    check(score_mod, "causal")
    with pytest.raises(IndexError, match="out of"):
        flex(*inputs(), score_mod)


def test_a_matrix_of_integers_of_any_size():
    leaves = inputs(dtype=torch.float32)
    for table in PATHS - 2, (PATHS - 2) << 32, PATHS.to(torch.uint8) + 200, (PATHS - 2).int():
        got = flex(*leaves, lambda s, b, h, i, j: s * (table[b, i, j] / table.max()))  # noqa: B023
        assert_close(got, definition(*leaves, None, (table[:, None] / table.max()).mul))


def test_a_table_that_was_made_in_inference_mode():
    with torch.inference_mode():
        table = torch.linspace(0, 1, S)
    check(lambda s, b, h, i, j: s + table[j])
    leaves = inputs()
    got = flex(*leaves, lambda s, b, h, i, j: s * table[j])
    assert_agree(got, definition(*leaves, None, table.clone().mul), leaves)


def test_batched_gradients():
    q, k, v = inputs()
    out = flex(q, k, v, lambda s, b, h, i, j: s * W[h])
    slopes = torch.stack([out.detach(), out.detach().cos()])
    grad = functools.partial(torch.autograd.grad, out, [q, W], retain_graph=True)
    want = [torch.stack(x) for x in zip(*map(grad, slopes), strict=True)]
    assert_close(grad(slopes, is_grads_batched=True), want)


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    def score_mod(s, b, h, i, j):
        near = (i - j).clamp(-2, 3)
        gathered = by_query[b, h, i, near] + by_key[b, h, j, near] + by_key[0, 0, 0, (i * j) % 6]
        return s * gate[h, j] * gate[h, i] + dense[i, j] * gate[h, i - j] + gathered * gate[0, 0]

    shapes = [(2, 2, 500, 8)] * 3 + [(2, 2, 500, 24)] * 2 + [(2, 500), (500, 500)]
    leaves = [torch.randn(x, generator=GENERATOR, requires_grad=True) for x in shapes]
    by_query, by_key, gate, dense = leaves[3:]
    found, before = [], torch.get_num_threads()
    _core.share_small_work(True)
    try:
        for threads in 1, 3, 4:
            torch.set_num_threads(threads)
            out = flex(*leaves[:3], score_mod)
            found.append([out, *torch.autograd.grad(out.square().sum(), leaves)])
    finally:
        torch.set_num_threads(before)
        _core.share_small_work(False)
    assert_close(found[1:], found[:1] * 2, rtol=0, atol=0)


def test_lse_has_a_gradient_and_there_is_no_second_derivative():
    q, k, v = inputs()
    _, lse = flex(q, k, v, lambda s, b, h, i, j: s * W[h], return_lse=True)
    assert_agree(lse, (q @ k.mT / 8**0.5 * W[:, None, None]).logsumexp(-1), [q, k, W])
    out = flex(q, k, v, lambda s, b, h, i, j: s * W[h])
    (gradient,) = torch.autograd.grad(out.sum(), W, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        gradient.sum().backward()


@pytest.mark.parametrize(
    ("words", "score_mod"),
    [
        ("erfc", lambda s, *_: s.erfc()),
        ("more than 256", lambda s, *_: functools.reduce(lambda x, _: x.tanh(), range(300), s)),
        ("overflow", lambda s, b, h, i, j: s + (i.to(torch.int8) * j.to(torch.int8)) / 99),
    ],
)
def test_one_log_line_says_what_keeps_a_function_slow(words, score_mod, monkeypatch, caplog):
    monkeypatch.undo()
    monkeypatch.setattr(_fused, "_REPORTED", set())
    with caplog.at_level(logging.WARNING, "fastattn"):
        check(score_mod, "causal")
        flex(*inputs(), score_mod)
    (record,) = caplog.records
    assert words in record.getMessage()


def test_disentangled_attention():
    leaves, slots = inputs(), (integers(6, L + S - 1), integers(6, L + S - 1))
    options = {"mask": Mask.from_dense(MASKS["holes"])}
    got = _program.disentangled(*leaves, C2P, P2C, *slots, options)
    first, second = (x[KEYS - QUERIES + L - 1] for x in slots)
    terms = C2P[:, :, QUERIES, first] + P2C[:, :, KEYS, second]
    assert_agree(got, definition(*leaves, MASKS["holes"], terms.add), [*leaves, C2P, P2C])


@pytest.mark.parametrize(
    ("code", "shape"),
    [
        ([], None),
        ([("score", (), 0)] * 2, None),
        ([("exp", (0,), 0)], None),
        ([("score", (), 0), ("add", (0,), 0)], None),
        ([("cos", (), 0)], None),
        ([("load", (), 1)], (1, 1, 1, 1, 1)),
        ([("load", (), 0)], (1, 1, L, S - 1, 1)),
        ([("load", (), 0)], (1, 1, 1, 1, 0)),
        ([("load", (), 0)], (L, S)),
    ],
)
def test_a_malformed_program_is_refused(code, shape):
    tables = [] if shape is None else [_program.Table(torch.zeros(shape))]
    with pytest.raises(ValueError, match=r"program|operand|table"):
        _program.attend(*inputs(), code, tables, {})
