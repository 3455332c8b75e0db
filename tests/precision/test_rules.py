"""What the lower precisions leave as it is: independence, NaN, and the calls that stay exact."""

from functools import partial

import numpy as np
import pytest
from children import isolated, linux_only, status
from lower import CEILINGS, every_precision, integer_targets, long_inputs, rms
from support import F64, assert_same, normal

import fastattn
from fastattn import Mask, _core, reference

GARBAGE = [1e4, 3e38, np.inf, np.nan]


def run(q, k, v, precision, **options):
    return fastattn.attention(q, k, v, precision=precision, return_lse=True, **options)


def of_many_lengths(q, seed=0):
    """Scale the queries so that neighbours need 8 bits, 16 bits and exact products."""
    powers = np.random.default_rng(seed).choice([-1, 0, 2, 8], (*q.shape[:-1], 1))
    return q * 2 ** powers.astype(np.float32)


def hiding(name, L, S):
    """Return options, and the keys that they let each query see."""
    i, j = np.arange(S - L, S)[:, None], np.arange(S)
    run_hidden = np.broadcast_to((j < 200) | (j > 210), (L, S))
    return {
        "causal": ({"causal": True}, j <= i),
        "window": ({"window": (300, 5)}, (i - 300 <= j) & (j <= i + 5)),
        "kv_lengths": ({"kv_lengths": [S - 100]}, np.broadcast_to(j < S - 100, (L, S))),
        "key_mask": ({"key_mask": run_hidden[:1]}, run_hidden),
        "mask": ({"mask": (j != 205) | (i % 2 == 0)}, (j != 205) | (i % 2 == 0)),
        "Mask": ({"mask": Mask.from_dense((j != 205) | (i % 2 == 0))}, (j != 205) | (i % 2 == 0)),
        "bias": ({"bias": np.where(run_hidden, 0.5, -np.inf).astype(np.float32)}, run_hidden),
    }[name]


@every_precision
@pytest.mark.parametrize(
    "name", ["causal", "window", "kv_lengths", "key_mask", "mask", "Mask", "bias"]
)
def test_no_bit_depends_on_a_hidden_key_or_value(precision, name):
    q, k, v = long_inputs(batch=(1,), L=200, S=900, D=32)
    options, visible = hiding(name, 200, 900)
    for _ in integer_targets(precision):
        want = run(q, k, v, precision, **options)
        assert (want[0] != run(q, k, v, "highest", **options)[0]).any()
        for row, garbage in zip([1, 45, 101, 163], GARBAGE, strict=True):
            hidden = ~visible[row]
            blind = ~visible[:, hidden].any(axis=1)
            spoilt = [np.where(hidden[:, None], np.float32(garbage), x) for x in (k, v)]
            for keys, values in spoilt, (spoilt[0], v), (k, spoilt[1]):
                got = run(q, keys, values, precision, **options)
                assert_same([x[:, :, blind] for x in got], [x[:, :, blind] for x in want])


@every_precision
@pytest.mark.parametrize("name", ["nothing", "causal", "softcap", "bias"])
@pytest.mark.parametrize(("S", "D"), [(330, 136), (1100, 32)])
def test_no_bit_depends_on_another_query(precision, name, S, D):
    faint_ends = np.where((np.arange(S) < 70) | (np.arange(S) > S - 30), -1e4, normal(S))
    options = {"causal": True, "softcap": 20.0, "bias": faint_ends}
    options = {name: options[name]} if name in options else {}
    q, k, v = long_inputs(S=S, D=D)
    q = of_many_lengths(q)
    kept = np.random.default_rng(1).random(q.shape[:-1]) < 0.3
    for _ in integer_targets(precision):
        want = run(q, k, v, precision, **options)
        for others in 0, of_many_lengths(normal(*q.shape), 2), *GARBAGE:
            got = run(np.where(kept[..., None], q, np.float32(others)), k, v, precision, **options)
            assert_same([x[kept] for x in got], [x[kept] for x in want])


@every_precision
@pytest.mark.parametrize("S", [330, 5000])
def test_a_row_that_is_computed_again_changes_no_other(precision, S):
    q, k, v = long_inputs(batch=(), S=S, D=32)
    # Neighbouring keys differ only in feature 0, so their values cancel in rows that ignore it.
    k[:, 1::2, 1:], v[:, 1::2] = k[:, ::2, 1:], -v[:, ::2]
    cancels = np.random.default_rng(0).random(q.shape[:-1]) < 0.1
    q[..., 0] = 8
    mixed = q.copy()
    mixed[cancels, 0] = 0.02
    for _ in integer_targets(precision):
        exact, got = (run(mixed, k, v, p, threads=1) for p in ("highest", precision))
        assert rms((got[0] - exact[0])[cancels]) < 1e-3 * rms(exact[0][cancels])
        assert (got[0] != exact[0])[~cancels].any(axis=-1).mean() > 0.5
        assert_same([x[~cancels] for x in got], [x[~cancels] for x in run(q, k, v, precision)])
        assert_same(run(mixed, k, v, precision, threads=7), got)


@every_precision
@pytest.mark.parametrize(("L", "S"), [(700, 700), (50, 5000), (100, 4500)])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": (333, 0)}], ids=str)
def test_no_bit_depends_on_threads_or_on_other_entries(precision, L, S, options):
    q, k, v = long_inputs(L=L, S=S, D=32)
    q = of_many_lengths(q)
    for _ in integer_targets(precision):
        want = run(q, k, v, precision, threads=1, **options)
        for threads in 2, 7:
            assert_same(run(q, k, v, precision, threads=threads, **options), want)
        assert_same(run(q[1], k[1], v[1], precision, **options), [x[1] for x in want])


@every_precision
def test_a_packed_sequence_has_the_bits_of_a_call_of_its_own(precision):
    q, k, v = (normal(600, 2, 32, seed=seed) for seed in range(3))
    starts = [0, 5, 40, 290, 600]
    for _ in integer_targets(precision):
        packed = fastattn.attention_varlen(q, k, v, starts, precision=precision)
        for part in map(slice, starts, starts[1:]):
            alone = fastattn.attention(q[part], k[part], v[part], layout="LHD", precision=precision)
            assert_same(packed[part], alone)


@every_precision
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
@pytest.mark.parametrize("garbage", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("causal", [False, True])
def test_what_is_not_finite_reaches_what_it_does_when_exact(precision, name, garbage, causal):
    arrays = dict(zip("qkv", long_inputs(L=300, S=300), strict=True))
    if name == "bias":
        arrays["bias"] = normal(2, 1, 300, 300)
    arrays[name][0, 0, 250 if name in ("q", "bias") else 70, 3] = garbage
    for _ in integer_targets(precision):
        got, want = (
            fastattn.attention(**arrays, causal=causal, precision=p, return_lse=True)
            for p in (precision, "highest")
        )
        for a, b in zip(got, want, strict=True):
            finite = np.isfinite(b)
            np.testing.assert_array_equal(a[~finite], b[~finite])
            assert rms(a[finite] - b[finite]) <= CEILINGS[precision] * rms(b[finite])


@every_precision
def test_rows_whose_result_is_known(precision):
    """A row that sees no key gives zero, and equal values come back unchanged."""
    q, k, v = long_inputs()
    for _ in integer_targets(precision):
        out, lse = run(q, k, v, precision, mask=np.arange(100)[:, None] != 50)
        assert not out[:, :, 50].any() and (lse[:, :, 50] == -np.inf).all()
        np.testing.assert_allclose(run(q, k, np.full_like(v, 3), precision)[0], 3, rtol=1e-5)


@every_precision
def test_calls_that_stay_exact(precision, target):
    q, k, v = long_inputs(batch=())
    wide = [x.astype(F64) for x in (q, k, v)]
    for call in (
        partial(fastattn.attention, *wide),
        partial(fastattn.attention, q[:, :3], k, v),
        partial(fastattn.attention_weights, q, k),
        partial(reference.attention, q, k, v),
        lambda **given: fastattn.attention_vjp(q, k, v, **given)[0],
        lambda **given: fastattn.attention_vjp(q, k, v, **given)[1](q),
    ):
        assert_same(call(precision=precision), call())


@linux_only
@isolated
def test_memory_is_less_than_one_compact_copy_of_keys_and_values():
    q, k, v = long_inputs(batch=(), L=48, H=4, S=32768, D=64)
    run(q, k, v, "highest", threads=2)
    before = status("VmPeak")
    for precision in CEILINGS:
        run(q, k, v, precision, threads=2)
    assert 1024 * (status("VmPeak") - before) < k.size + v.size


def test_the_default_is_highest(target):
    q, k, v = long_inputs()
    want = run(q, k, v, "highest")
    run(q, k, v, "low")
    assert_same(fastattn.attention(q, k, v, return_lse=True), want)
    assert rms(want[0] - reference.attention(q, k, v)) < 1e-6 * rms(want[0])


@pytest.mark.parametrize("wrong", ["medium", "LOW", "", None, 8, b"low"], ids=repr)
def test_an_unknown_precision_is_refused_with_the_three(wrong):
    q, k, v = long_inputs(L=4, S=4)
    cache = fastattn.KVCache(2, 1, 40)
    cache.append(k, v)
    for call in (
        partial(fastattn.attention, q, k, v),
        partial(fastattn.attention_vjp, q, k, v),
        partial(fastattn.attention_weights, q, k),
        partial(fastattn.attention_varlen, k[0], k[0], v[0], [0, 1]),
        partial(fastattn.attention_paged, q, k, v, [[0], [1]], [4, 4]),
        partial(reference.attention, q, k, v),
        partial(cache.attend, q),
    ):
        with pytest.raises((TypeError, ValueError), match=r"precision.*highest.*high.*low"):
            call(precision=wrong)


def test_show_config_names_the_products(target, capsys):
    fastattn.show_config()
    shown = capsys.readouterr().out
    assert target in shown
    tiles = "in one bfloat16 product"
    low = {"generic": "exact", "amx": tiles, "plain-tiles": tiles}.get(target, "in 8-bit integers")
    assert f'"low" {low}' in shown


def test_a_target_with_newer_instructions_comes_after_the_one_without():
    names = list(_core.targets())
    for old, new in ("avx2", "avx2-vnni"), ("avx512", "avx512-vnni"), ("neon", "neon-dot"):
        assert new not in names or old in names[: names.index(new)]
