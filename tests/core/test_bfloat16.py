"""The kernel sets that multiply bfloat16 as it is. A test build has two that run on AVX2."""

import numpy as np
import pytest
from children import isolated, linux_only
from oracle import BFLOAT16_SETS, Dense
from support import (
    BF16,
    F16,
    F32,
    F64,
    OPTIONS,
    assert_same,
    assert_within,
    check,
    everything,
    inputs,
    normal,
    options_for,
)

import fastattn
from fastattn import Mask, _core

SETS = [name for name in _core.targets() if name in BFLOAT16_SETS]
pytestmark = pytest.mark.skipif(not SETS, reason="this CPU has no bfloat16 instructions")
every_set = pytest.mark.parametrize("target", SETS, indirect=True)


def error(got, want):
    return np.linalg.norm(got.astype(F64) - want) / np.linalg.norm(want)


@pytest.mark.parametrize("seed", range(40))
def test_any_shape_and_options(seed):
    rng = np.random.default_rng(seed)
    L, S = rng.choice([9, 16, 17, 33, 70, 130]), rng.choice([1, 31, 33, 65, 130, 300])
    D, Dv = rng.choice([1, 7, 16, 32, 33, 64, 72, 130], 2)
    q, k, v = inputs(dtype=BF16, H=rng.choice([1, 3]), L=L, S=S, D=D, Dv=Dv)
    if seed % 3 == 0:
        q, k, v = map(np.asfortranarray, (q, k, v))
    names = rng.choice(OPTIONS, rng.integers(4), replace=False) if S > 1 else []
    check(q, k, v, **options_for(names, q, k))


def hard_inputs(kind):
    q, k, v, d_out = (normal(2, 384, 64, dtype=F64, seed=seed) for seed in range(4))
    if kind == "peaked":
        q *= 6
    elif kind == "huge scores":
        q *= 1e4
    elif kind == "shifted keys":
        k += 30 * normal(64)
    elif kind == "shifted values":
        v += 4
    elif kind == "outliers":
        k[..., 3] *= 10
        v[..., 5] *= 100
    elif kind == "sink":
        q += 1
        k[:, 200], v[:, 200] = 1.2, 0.01
    return [x.astype(BF16) for x in (q, k, v, d_out)]


@every_set
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    "kind", ["plain", "peaked", "shifted keys", "shifted values", "outliers", "sink"]
)
def test_errors_are_at_most_a_tenth_above_pytorchs(kind, causal, target):
    torch = pytest.importorskip("torch")
    *qkv, d_out = hard_inputs(kind)
    dense = Dense(*qkv, causal=causal)
    wanted = [dense.out, *(gradient for gradient, _ in dense.gradients(d_out).values())]
    out, pullback = fastattn.attention_vjp(*qkv, causal=causal)

    tensors = [torch.from_numpy(x.astype(F32))[None].bfloat16().requires_grad_() for x in qkv]
    result = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal)
    slopes = torch.autograd.grad(
        result, tensors, torch.from_numpy(d_out.astype(F32))[None].bfloat16()
    )
    theirs = [x.detach().float().numpy()[0] for x in (result, *slopes)]
    for name, ours, other, want in zip(
        ("out", "dq", "dk", "dv"), (out, *pullback(d_out)), theirs, wanted, strict=True
    ):
        assert error(ours, want) <= 1.1 * error(other, want), name


def test_huge_scores_keep_their_differences():
    check(*hard_inputs("huge scores")[:3], causal=True)


@every_set
@pytest.mark.parametrize("rows", [16, 100])
def test_weights_are_rounded_only_where_all_inputs_are_bfloat16(rows, target):
    q, k, v = inputs(dtype=BF16, H=1, L=rows, S=2100)
    others = (q.astype(F32), k, v), (q, k, v.astype(F16))
    found = [fastattn.attention(*x) for x in ((q, k, v), *others)]
    assert "bfloat16" in _core.arithmetic("bfloat16", "highest")
    _core.select([name for name in _core.targets() if name not in BFLOAT16_SETS][-1])
    assert (found[0] != fastattn.attention(q, k, v)).any()
    assert_same(found[1:], [fastattn.attention(*x) for x in others])


@every_set
@pytest.mark.parametrize("garbage", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("form", ["mask", "Mask", "bias", "kv_lengths"])
def test_a_hidden_key_changes_no_bit(form, garbage, target):
    q, k, v = inputs(dtype=BF16, L=70, S=300, D=40)
    kept = np.arange(300) < 203 if form == "kv_lengths" else np.arange(300) % 50 < 37
    options = {
        "mask": {"mask": kept},
        "Mask": {"mask": Mask.from_dense(np.broadcast_to(kept, (70, 300)))},
        "bias": {"bias": np.where(kept, 0, -np.inf).astype(F32)},
        "kv_lengths": {"kv_lengths": 203},
    }[form]
    clean = everything(q, k, v, **options)
    k[..., ~kept, :] = v[..., ~kept, :] = garbage
    assert_same(everything(q, k, v, **options), clean)


@every_set
def test_a_visible_nan_reaches_only_its_rows_and_feature(target):
    q, k, v = inputs(dtype=BF16, L=100, S=100)
    wanted = fastattn.attention(q, k, v, causal=True)
    v[..., 70, 3] = wanted[..., 70:, 3] = np.nan
    assert_same(fastattn.attention(q, k, v, causal=True), wanted)


@every_set
def test_the_bits_depend_on_neither_threads_nor_other_entries(target):
    q, k, v = inputs(dtype=BF16, L=200, S=700, D=32)
    _core.share_small_work(True)
    alone = everything(q, k, v, window=(333, 5), threads=1)
    assert_same(everything(q, k, v, window=(333, 5), threads=5), alone)
    assert_same(fastattn.attention(q[1], k[1], v[1], window=(333, 5)), alone[0][1])


@every_set
@pytest.mark.parametrize("page", [1, 16, 20, 64])
def test_pages_give_the_bits_of_an_array(page, target):
    q, k, v = inputs(dtype=BF16, batch=(1,), H=16, L=1, S=320, D=64)
    pages = [x.reshape(-1, 1, page, 64)[::-1].copy() for x in (k, v)]
    table = np.arange(320 // page)[None, ::-1]
    wanted = fastattn.attention(q, k[:, :, :301], v[:, :, :301])
    assert_same(fastattn.attention_paged(q, *pages, table, [301]), wanted)


@every_set
def test_a_float32_d_out_is_rounded_once(target):
    *qkv, _ = hard_inputs("shifted values")
    out, pullback = fastattn.attention_vjp(*qkv)
    d_out = normal(*out.shape)
    assert_same(pullback(d_out), pullback(d_out.astype(BF16)))


@every_set
@pytest.mark.parametrize("precision", ["high", "low"])
def test_a_lower_precision_keeps_the_products_of_a_short_call(precision, target):
    q, k, v = inputs(dtype=BF16, L=128, S=256, D=64)
    assert_same(fastattn.attention(q, k, v, precision=precision), fastattn.attention(q, k, v))


@every_set
def test_low_takes_integers_on_a_long_call_where_they_are_faster(target):
    q, k, v = inputs(dtype=BF16, batch=(), H=1, L=512, S=512, D=32)
    out, low = fastattn.attention(q, k, v), fastattn.attention(q, k, v, precision="low")
    assert (out != low).any() == ("integers" in _core.arithmetic("bfloat16", "low"))
    assert error(low, Dense(q, k, v).out) < 4e-2


@pytest.mark.skipif("amx" not in SETS, reason="this CPU has no AMX")
def test_pytorchs_own_tiles_survive_our_calls_on_its_threads():
    torch = pytest.importorskip("torch")
    from fastattn.torch import scaled_dot_product_attention

    q, k, v = torch.randn(3, 2, 8, 300, 72, dtype=torch.bfloat16)
    theirs = torch.nn.functional.scaled_dot_product_attention
    before = theirs(q, k, v), q @ k.mT
    scaled_dot_product_attention(q, k, v)
    assert all(map(torch.equal, (theirs(q, k, v), q @ k.mT), before))


@linux_only
@pytest.mark.skipif("amx" not in SETS, reason="this CPU has no AMX")
@isolated
def test_vectors_serve_where_the_system_refuses_tiles():
    import ctypes

    stack = ctypes.create_string_buffer(4096)
    described = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
    assert ctypes.CDLL(None).sigaltstack(described, None) == 0
    q, k, v = inputs(dtype=BF16)
    dense = Dense(q, k, v)
    assert_within(fastattn.attention(q, k, v), dense.out, dense.out_error("avx512"))
    assert _core.arithmetic("bfloat16", "highest") == "float32"
