"""The planner: its tasks cover a problem once, follow each sequence, and go round the threads."""

import numpy as np
import pytest
from support import F32, assert_same, inputs, normal

import fastattn
from fastattn import _core


def blank(*shape):
    """An array whose entries differ in address, and which takes next to no memory."""
    strides = [4 * (len(shape) - axis) for axis in range(len(shape))]
    reach = sum(stride * size for stride, size in zip(strides, shape, strict=True))
    return np.lib.stride_tricks.as_strided(np.zeros(reach // 4 + 1, F32), shape, strides)


def plan(B, H, Hkv, L, S, D, backward=False, Dv=None, **options):
    q, k, v = blank(B, H, L, D), blank(B, Hkv, S, D), blank(B, Hkv, S, Dv or D)
    return _core.plan(q, k, v, options, backward)


def largest_share(tasks):
    return max(task["cost"] for task in tasks) / sum(task["cost"] for task in tasks)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("seed", range(12))
def test_tasks_cover_every_visible_pair_once(seed, backward, target):
    rng = np.random.default_rng(seed)
    B, Hkv, group = rng.integers(1, 4, 3).tolist()
    L, S = [(1, 5000), (5, 2500), (40, 4300), (300, 300), (2500, 40), (700, 1000)][seed % 6]
    lengths = rng.integers(0, S + 1, B)
    options = {"kv_lengths": lengths, "threads": int(rng.choice([1, 2, 7, 64]))}
    _, tasks = plan(B, Hkv * group, Hkv, L, S, 32, backward, **options)
    visits = np.zeros((B, Hkv, L * group, S), np.uint8)
    for t in tasks:
        heads = slice(t["kv_head"], t["kv_head"] + t["kv_heads"])
        rows = slice(t["first_row"], t["first_row"] + t["rows"])
        visits[t["sequence"], heads, rows, t["first_key"] : t["end_key"]] += 1
    for b, length in enumerate(lengths):
        assert (visits[b, ..., :length] == 1).all()


@pytest.mark.parametrize("path", ["split", "many split"])
def test_the_shapes_named_split_share_their_keys_among_threads(path, target):
    threads, tasks = _core.plan(*inputs(path), {})
    assert threads > 1
    assert any(task["first_key"] > 0 for task in tasks)
    assert {task["decode"] for task in tasks} == {path == "split"}


def test_the_order_of_a_ragged_batch_has_no_say():
    def shape_of(lengths):
        threads, tasks = plan(4, 8, 2, 1, 4096, 64, kv_lengths=lengths, causal=True, threads=2)
        return threads, [(t["first_key"], t["end_key"], t["cost"]) for t in tasks]

    threads, tasks = shape_of([9, 4096, 4096, 4096])
    assert threads == 2
    assert (threads, tasks) == shape_of([4096, 4096, 4096, 9])


@pytest.mark.parametrize("lengths", [64, [64, 30]], ids=str)
def test_a_large_buffer_is_planned_by_what_it_holds(lengths):
    options = {"kv_lengths": lengths, "threads": 2}
    threads, tasks = plan(2, 8, 8, 1, 131072, 64, **options)
    assert (threads, len(tasks)) == (1, 16)
    assert max(task["end_key"] for task in tasks) == 64


def test_a_padding_mask_prices_its_sequence():
    key_mask = np.arange(2048) < np.array([[16], [2048]])
    _, tasks = plan(2, 1, 1, 512, 2048, 64, key_mask=key_mask, threads=2)
    costs = [sum(t["cost"] for t in tasks if t["sequence"] == b) for b in range(2)]
    assert costs[1] > 30 * costs[0]
    assert tasks[0]["sequence"] == 1


def test_a_window_leaves_out_the_chunks_before_it():
    _, tasks = plan(1, 8, 1, 1, 32768, 128, window=(4095, 0), threads=8)
    assert len(tasks) > 1
    assert min(task["first_key"] for task in tasks) == 32768 - 4096


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 128, 1, 1, 2048, 576), {"Dv": 512}),
        ((1, 8, 1, 1, 131072, 128), {}),
        ((1, 1, 1, 8192, 64, 64), {"backward": True}),
        ((4, 8, 8, 1, 32768, 64), {"kv_lengths": [1, 32768, 5, 700]}),
    ],
    ids=["latent", "one head", "tall backward", "ragged"],
)
def test_few_units_still_go_round_many_threads(shape, options, target):
    threads, tasks = plan(*shape, threads=64, **options)
    assert threads >= 8
    assert largest_share(tasks) < 1 / 7


@pytest.mark.parametrize("S", [1000, 3000])
@pytest.mark.parametrize("H", [1, 16, 40])
def test_a_sequence_has_the_bits_that_it_has_alone(H, S, target):
    q, k, v = inputs(batch=(2,), H=H, Hkv=1, L=1, S=40000, D=8)
    alone = fastattn.attention(q[0], k[0, :, :S], v[0, :, :S])
    for other in (1, 40000):
        assert_same(fastattn.attention(q, k, v, kv_lengths=[S, other])[0], alone)


BEAM_OPTIONS = {
    "plain": {},
    "causal": {"causal": True, "kv_lengths": [[700], [33]]},
    "window": {"window": (100, 0), "q_offset": 600, "softcap": 3.0},
    "masks": {"key_mask": normal(2, 1, 900) > 0, "mask": normal(900) > -1, "sinks": normal(6)},
    "bias": {"bias": normal(19, 6, 1, 900)},
}


@pytest.mark.parametrize("name", BEAM_OPTIONS)
def test_beams_on_the_same_keys_are_one_sequence_with_the_same_bits(name, target):
    q, (k, v) = normal(2, 19, 6, 1, 16), normal(2, 2, 1, 2, 900, 16)
    options = BEAM_OPTIONS[name] | {"return_lse": True}
    _, tasks = _core.plan(q, k, v, options | {"threads": 1})
    assert {task["sequence"] for task in tasks} == {0, 1}
    copies = [np.repeat(x, 19, axis=1) for x in (k, v)]
    assert_same(fastattn.attention(q, k, v, **options), fastattn.attention(q, *copies, **options))


@pytest.mark.parametrize("bias_shape", [None, (), (40,), (2500, 1), (2, 2500, 40)], ids=str)
@pytest.mark.parametrize("options", [{}, {"window": (30, 900), "q_offset": -1000}], ids=str)
def test_a_tall_backward_pass(options, bias_shape, target):
    q, k, v = inputs(dtype=np.float64, batch=(1,), H=2, Hkv=1, L=2500, S=40, D=8)
    _, tasks = _core.plan(q, k, v, options, True)
    assert len({task["first_row"] for task in tasks}) > 2
    bias = None if bias_shape is None else normal(*bias_shape).astype(np.float64)
    wrt = ["q", "k", "v"] + ["bias"] * (bias is not None)
    out, pullback = fastattn.attention_vjp(q, k, v, bias=bias, threads=1, **options)
    got = pullback(q, wrt)
    assert_same(fastattn.attention_vjp(q, k, v, bias=bias, threads=5, **options)[1](q, wrt), got)

    weights = fastattn.attention_weights(q, k, bias=bias, **options)
    d_scores = weights * (q @ v.swapaxes(-1, -2) - (q * out).sum(-1, keepdims=True))
    dk = (d_scores.swapaxes(-1, -2) @ q).sum(1, keepdims=True) / np.sqrt(8)
    dv = (weights.swapaxes(-1, -2) @ q).sum(1, keepdims=True)
    np.testing.assert_allclose(got[1], dk, atol=1e-10)
    np.testing.assert_allclose(got[2], dv, atol=1e-10)


@pytest.mark.parametrize("bias_shape", [(49,), (3, 49, 49), (5, 1, 49, 49)], ids=str)
def test_a_bias_shared_by_many_entries(bias_shape, target):
    q, k, v = inputs(batch=(9, 5), H=3, Hkv=3, L=49, S=49, D=8)
    bias = normal(*bias_shape)

    def gradients(bias, threads):
        return fastattn.attention_vjp(q, k, v, bias=bias, threads=threads)[1](q, ["bias", "k"])

    got = gradients(bias, 1)
    assert_same(gradients(bias, 3), got)
    each, dk = gradients(np.broadcast_to(bias, (9, 5, 3, 49, 49)).copy(), 1)
    padded = (1,) * (5 - bias.ndim) + bias.shape
    axes = tuple(axis for axis, size in enumerate(padded) if size == 1)
    want = each.sum(axes, np.float64).reshape(bias.shape)
    np.testing.assert_allclose(got[0], want, atol=1e-5 * np.abs(want).max())
    assert_same(got[1], dk)
