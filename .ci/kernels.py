"""Runs each kernel on an emulated CPU, where an instruction that the CPU lacks kills the process.

The arguments name the kernel sets that the CPU must offer. The default is the last, or one that
ends in `*`.
"""

import sys

import numpy as np
from numpy.testing import assert_allclose

import fastattn
from fastattn import _core, reference

default = next((name for name in sys.argv[1:] if name.endswith("*")), sys.argv[-1])
assert _core.targets() == [name.rstrip("*") for name in sys.argv[1:]], _core.targets()
assert _core.selected() == default.rstrip("*"), _core.selected()

rng = np.random.default_rng(0)
options = {"causal": True, "softcap": 5.0, "dropout": 0.25, "seed": 1}
for target in _core.targets():
    _core.select(target)
    for dtype, tolerance in (np.float16, 4e-3), (np.float32, 1e-5), (np.float64, 1e-13):
        for queries in 1, 90:
            q, d_out = rng.standard_normal((2, 4, queries, 24)).astype(dtype)
            k, v = rng.standard_normal((2, 2, 200, 24)).astype(dtype)
            options["bias"] = rng.standard_normal((queries, 200)).astype(dtype)
            out, pullback = fastattn.attention_vjp(q, k, v, threads=2, **options)
            exact = reference.attention(q, k, v, **options)
            assert_allclose(out, exact, atol=tolerance)
            # The result is linear in v, so these two sums are equal.
            terms = pullback(d_out)[2] * v.astype(float)
            assert_allclose(terms.sum(), (exact * d_out).sum(), atol=tolerance * abs(terms).sum())
print(f"{' and '.join(_core.targets())}: correct")
