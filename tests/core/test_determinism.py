"""A row's bits depend on neither the thread count nor the other batch entries."""

import numpy as np
import pytest
from support import F32, OPTIONS, assert_same, every_type, everything, inputs, normal, options_for

import fastattn

# Each is large enough to be shared among threads.
SHAPES = {
    "many heads": {"batch": (3,), "H": 4, "Hkv": 2, "L": 70, "S": 140, "D": 32},
    "one head": {"batch": (1,), "H": 1, "L": 400, "S": 530, "D": 32},
    "decode": {"batch": (3,), "H": 8, "Hkv": 4, "L": 1, "S": 600, "D": 32},
    "one long cache": {"batch": (1,), "H": 4, "L": 1, "S": 9000, "D": 32},
    "a panel on a long cache": {"batch": (1,), "H": 4, "L": 5, "S": 4200, "D": 16},
}


@every_type
@pytest.mark.parametrize("names", [(), ("causal",), OPTIONS], ids=["plain", "causal", "all"])
@pytest.mark.parametrize("shape", SHAPES)
def test_any_thread_count(shape, names, dtype, target):
    q, k, v = inputs(dtype=dtype, **SHAPES[shape])
    options = options_for(names, q, k)
    want = everything(q, k, v, threads=1, **options)
    for threads in (2, 7) if dtype != F32 else (2, 3, 7, 64):
        assert_same(everything(q, k, v, threads=threads, **options), want)


@every_type
@pytest.mark.parametrize("shape", SHAPES)
def test_hard_rows_on_any_thread_count(shape, dtype, target):
    """Chunks that threads compute apart merge as one thread merges them, whatever they hold."""
    q, k, v = inputs(dtype=dtype, **SHAPES[shape])
    S = k.shape[2]
    bias = np.zeros((*q.shape[:3], S), F32)
    rows = bias.reshape(-1, S)
    rows[0], rows[1], rows[2, -1], rows[3, -5] = -np.inf, np.finfo(F32).min, np.inf, 300
    k[:, :, : S // 2] = v[:, :, : S // 2] = k[:, :, -3] = v[:, :, -3] = np.nan
    options = {"bias": bias, "key_mask": np.isfinite(k[:, 0, :, 0])}
    want = everything(q, k, v, threads=1, **options)
    assert np.isnan(want[1]).sum() == 1
    assert_same(everything(q, k, v, threads=7, **options), want)


@pytest.mark.parametrize("bias_shape", [(), (140,), (70, 1), (70, 140), (4, 70, 140)], ids=str)
def test_gradients_summed_over_broadcast_axes_on_any_thread_count(bias_shape, target):
    q, k, v = inputs(**SHAPES["many heads"])
    options = {"bias": normal(*bias_shape), "sinks": normal()}
    for arrays in ((q[:1], k, v), (q, k[:1], v[:1])):
        want = everything(*arrays, threads=1, **options)
        for threads in (2, 5):
            assert_same(everything(*arrays, threads=threads, **options), want)


def test_weights_and_packed_batches_on_any_thread_count(target):
    q, k, _ = inputs(**SHAPES["one head"])
    x, cu = normal(900, 2, 32), [0, 3, 3, 500, 501, 900]

    def call(threads):
        packed = fastattn.attention_varlen(x, x, x, cu, causal=True, threads=threads)
        return packed, fastattn.attention_weights(q, k, causal=True, threads=threads)

    assert_same(call(5), call(1))


@every_type
@pytest.mark.parametrize(("L", "S"), [(37, 300), (3, 300), (1, 5000)])
def test_other_batch_entries_have_no_say(L, S, dtype, target):
    q, k, v = inputs(dtype=dtype, batch=(3,), L=L, S=S, D=8)
    options = options_for(["causal", "mask", "key_mask", "bias", "kv_lengths", "dropout"], q, k)
    want = [x[1] for x in everything(q, k, v, **options)]
    q[0], k[2], v[0] = dtype.type(1000), np.inf, np.nan
    options["kv_lengths"][[0, 2]] = S, 0
    options["q_offset"][[0, 2]] = S, -5
    options["mask"][0], options["mask"][2], options["key_mask"][0] = True, False, True
    assert_same([x[1] for x in everything(q, k, v, **options)], want)


def test_other_packed_sequences_have_no_say(target):
    x = normal(300, 2, 16)
    want = fastattn.attention_varlen(x, x, x, [0, 100, 170, 300])[100:170]
    x[:100], x[170:] = np.nan, 1e30
    assert_same(fastattn.attention_varlen(x, x, x, [0, 100, 170, 300])[100:170], want)


@pytest.mark.parametrize("shape", SHAPES)
def test_an_earlier_call_leaves_no_trace(shape, target):
    q, k, v = inputs(**SHAPES[shape] | {"D": 13})
    want = everything(q, k, v, causal=True)
    everything(*(np.full_like(x, np.nan) for x in inputs(**SHAPES[shape])))
    assert_same(everything(q, k, v, causal=True), want)


def test_a_cache_too_large_for_the_cpu_changes_no_bit(target):
    q, k, v = inputs(batch=(1,), H=1, L=1, S=1000, D=64)
    many = fastattn.attention(np.broadcast_to(q, (64, 1, 1, 64)), k, v)
    assert_same(many, np.broadcast_to(fastattn.attention(q, k, v), many.shape))
