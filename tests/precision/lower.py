"""What the tests of the lower precisions share."""

import numpy as np
import pytest
from support import F32, each_target, inputs

from fastattn import _core

CEILINGS = {"high": 2e-3, "low": 4e-2}
every_precision = pytest.mark.parametrize("precision", CEILINGS)


def long_inputs(dtype=F32, *, batch=(2,), H=2, Hkv=1, L=100, S=330, D=40, Dv=None):
    """Return a problem with enough rows for integers, several blocks of keys, and a partial one."""
    return inputs(dtype=dtype, batch=batch, H=H, Hkv=Hkv, L=L, S=S, D=D, Dv=Dv)


def integer_targets(precision):
    """Select in turn each kernel set that has integers for this precision. Skip if none has."""
    names = [name for name in each_target() if _core.integer_bits(precision)]
    if not names:
        pytest.skip(f'"{precision}" is exact on this CPU')
    return (name for name in each_target() if name in names)


def rms(x):
    return np.sqrt(np.mean(np.square(np.asarray(x, np.float64))))


def check_ceiling(call, precision, *, rounds=True):
    """Hold `call(precision=, return_lse=)` to its ceiling, and require that integers had a part."""
    for target in integer_targets(precision):
        exact, exact_lse = call(precision="highest", return_lse=True)
        out, lse = call(precision=precision, return_lse=True)
        assert (out.dtype, out.shape) == (exact.dtype, exact.shape)
        # Each result is rounded to its type once.
        dtype = out.dtype.name
        rounding = {"float16": 2**-11, "bfloat16": 2**-8}.get(dtype, 0)
        out, exact = out.astype(np.float64), exact.astype(np.float64)
        assert rms(out - exact) <= (CEILINGS[precision] + rounding) * rms(exact), target
        seen = np.isfinite(exact_lse)
        np.testing.assert_array_equal(lse[~seen], exact_lse[~seen])
        assert rms(lse[seen] - exact_lse[seen]) <= CEILINGS[precision], target
        # Where a bfloat16 call has products of its own, it keeps them at every precision.
        if rounds and not (dtype == "bfloat16" and _core.arithmetic(dtype, "highest") != "float32"):
            assert (lse != exact_lse).any(), f"{target} was exact throughout"
