"""Inputs and comparisons shared by the tests of the NumPy API."""

import itertools
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from oracle import BFLOAT16_SETS, Dense, eps, floor, sums_type

import fastattn
from fastattn import _core, reference

F64, F32, F16, BF16 = TYPES = [np.dtype(t) for t in ("f8", "f4", "f2", ml_dtypes.bfloat16)]

# (L, S) that reach each kernel, when two query heads share a KV head. All end in a partial tile,
# and in the last two the keys are split into chunks.
PATHS = {"many": (37, 150), "few": (2, 150), "split": (2, 1100), "many split": (9, 2100)}

every_type = pytest.mark.parametrize("dtype", TYPES, ids=str)
every_path = pytest.mark.parametrize("path", PATHS)
two_paths = pytest.mark.parametrize("path", ["many", "few"])


def every_pair(names):
    pairs = list(itertools.combinations_with_replacement(names, 2))
    return pytest.mark.parametrize("pair", pairs, ids="+".join)


def normal(*shape, dtype=F32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def inputs(path="many", dtype=F32, *, batch=(2,), H=2, Hkv=1, L=None, S=None, D=20, Dv=None):
    L, S = PATHS[path][0] if L is None else L, PATHS[path][1] if S is None else S
    return (
        normal(*batch, H, L, D, dtype=dtype, seed=1),
        normal(*batch, Hkv, S, D, dtype=dtype, seed=2),
        normal(*batch, Hkv, S, Dv or D, dtype=dtype, seed=3),
    )


OPTIONS = (
    *("causal", "scale", "mask", "key_mask", "bias", "window", "q_offset", "kv_lengths"),
    *("softcap", "alibi_slopes", "sinks", "dropout"),
)


def options_for(names, q, k):
    """Return a value for each named option that changes the result of a 4-D call."""
    (B, H, L, _), S = q.shape, k.shape[-2]
    rng = np.random.default_rng(4)
    values = {
        "causal": lambda: True,
        "scale": lambda: -0.37,
        "mask": lambda: rng.random((B, H, L, S)) < 0.7,
        "key_mask": lambda: rng.random((B, S)) < 0.8,
        "bias": lambda: normal(B, H, L, S, dtype=q.dtype, seed=5),
        "window": lambda: (2 * S // 3, 1),
        "q_offset": lambda: S // 2 - np.arange(B) * 7,
        "kv_lengths": lambda: S - 1 - np.arange(B) * S // (B + 1),
        "softcap": lambda: 1.5,
        "alibi_slopes": lambda: np.linspace(2, 9, H) / S,
        "sinks": lambda: np.log(S) + np.linspace(-2, 1, H),
        "dropout": lambda: 0.3,
    }
    options = {name: values[name]() for name in names}
    if "dropout" in options:
        options["seed"] = 2**63 + 12345
    if "kv_lengths" in options and {"causal", "window", "alibi_slopes"} & set(options):
        options.setdefault("q_offset", options["kv_lengths"] - L)
    return options


def each_target():
    """Select each kernel set in turn, so that one expected value serves them all."""
    before = _core.selected()
    try:
        for name in _core.targets():
            _core.select(name)
            yield name
    finally:
        _core.select(before)


def assert_within(got, want, error=0.0, what="result"):
    """Require `got` to be `want`, give or take `error` and then one rounding to its own type."""
    want = np.asarray(want).astype(np.float64)
    assert got.shape == want.shape, f"{what}: shape {got.shape}, not {want.shape}"
    with np.errstate(invalid="ignore"):
        wide = got.astype(np.float64)
        allowed = error + eps(got.dtype) / 2 * (np.abs(want) + error) + floor(got.dtype)
        good = np.where(np.isfinite(want), np.abs(wide - want) <= allowed, wide == want)
    if not good.all():
        at = tuple(int(i) for i in np.argwhere(~good)[0])
        raise AssertionError(
            f"{what}: {(~good).sum()} of {good.size} wrong, the first at {at}: "
            f"{wide[at]} is not within {allowed[at]:.3g} of {want[at]}"
        )


def assert_same(got, want):
    """Require equal values, in one array or in a sequence of them."""
    if isinstance(got, np.ndarray):
        got, want = [got], [want]
    for number, (a, b) in enumerate(zip(got, want, strict=True)):
        assert a.dtype == b.dtype and a.shape == b.shape
        np.testing.assert_array_equal(a.astype(F64), b.astype(F64), err_msg=f"array {number}")


def check_forward(q, k, v, **options):
    """Compare the result and lse with the reference, on every target."""
    dense = Dense(q, k, v, **options)
    want, want_lse = reference.attention(q, k, v, return_lse=True, **options)
    for target in each_target():
        out, lse = fastattn.attention(q, k, v, return_lse=True, **options)
        assert (out.dtype, lse.dtype) == (dense.dtype, sums_type(dense.dtype))
        assert_within(out, want, dense.out_error(target), f"result on {target}")
        assert_within(lse, want_lse, dense.lse_error(target), f"lse on {target}")
    return dense


def check(q, k, v, **options):
    """Compare the result, lse and every gradient with float64, on every target."""
    dense = check_forward(q, k, v, **options)
    d_out = normal(*dense.out.shape, dtype=dense.dtype, seed=6)
    wanted = None
    for target in each_target():
        if wanted is None or target in BFLOAT16_SETS:
            wanted = dense.gradients(d_out, target)
        out, pullback = fastattn.attention_vjp(q, k, v, **options)
        assert_within(out, dense.out, dense.out_error(target), f"vjp's result on {target}")
        for name, got in zip(wanted, pullback(d_out, wrt=tuple(wanted)), strict=True):
            want, error = wanted[name]
            assert_within(got, want, error + floor(dense.dtype), f"d{name} on {target}")


def everything(q, k, v, **options):
    """Return [result, lse, dq, dk, dv], then the gradients of bias and sinks if they are given."""
    out, lse = fastattn.attention(q, k, v, return_lse=True, **options)
    _, pullback = fastattn.attention_vjp(q, k, v, **options)
    wrt = ("q", "k", "v", *(name for name in ("bias", "sinks") if name in options))
    return [out, lse, *pullback(normal(*out.shape, dtype=out.dtype, seed=6), wrt=wrt)]


def peak_allocation(call):
    """Return the most bytes that Python and NumPy held at once during `call`."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
