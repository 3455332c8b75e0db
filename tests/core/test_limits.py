"""The known limits that docs/accuracy.md lists are as it says."""

import numpy as np
import pytest
from support import F16, F32, F64, assert_within, inputs, two_paths

import fastattn
from fastattn import reference


@two_paths
@pytest.mark.parametrize(
    ("factors", "options"),
    [
        ((1e20, 1e20, 1), {}),
        ((0, 1, 5e37), {"key_mask": np.arange(150) < 100}),
        ((1, 1, 1), {"alibi_slopes": 1.0, "q_offset": 10**6}),
    ],
    ids=["scores overflow", "values overflow", "far ALiBi"],
)
def test_float64_serves_where_float32_does_not(factors, options, path, target):
    arrays = [np.abs(x) * F32.type(factor) for x, factor in zip(inputs(path), factors, strict=True)]
    want = reference.attention(*arrays, **options)
    assert not np.allclose(fastattn.attention(*arrays, **options), want, rtol=1e-3)
    assert_within(
        fastattn.attention(*(x.astype(F64) for x in arrays), **options), want, 1e-9 * want
    )


def test_a_float16_gradient_can_overflow(target):
    q, k = np.zeros((70_000, 1), F16), np.zeros((1, 1), F16)
    out, pullback = fastattn.attention_vjp(q, k, k)
    assert pullback(np.ones_like(out), wrt=("v",))[0].item() == np.inf
