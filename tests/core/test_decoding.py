"""However the keys and values lie, the few-query kernel gives the bits of contiguous arrays."""

import numpy as np
import pytest
from views import stored_as

from fastattn import attention, reference

ORDERS = {"LHD": (0, 2, 1, 3), "(D, S)": (0, 1, 3, 2), "Fortran": (3, 2, 1, 0)}
SHAPES = [  # batch, heads, KV heads, keys, D, Dv
    (1, 16, 16, 300, 64, 64),
    (1, 24, 12, 141, 40, 21),
    (3, 10, 5, 1100, 33, 16),
    (2, 7, 1, 1031, 16, 3),
    (1, 34, 17, 7, 4, 1),
    (1, 6, 3, 131, 32, 48),
    (1, 2, 2, 256, 16, 16),
    (1, 4, 4, 261, 8, 4),  # several tokens to a vector
    (1, 6, 2, 133, 2, 8),
    (1, 2, 2, 150, 59, 59),  # tokens that end inside a vector
]


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_no_order_in_memory_changes_a_bit(shape, dtype, target):
    B, H, Hkv, S, D, Dv = shape
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.standard_normal((B, *x)).astype(dtype) for x in [(H, 1, D), (Hkv, S, D), (Hkv, S, Dv)]
    )
    keep = rng.random((B, S)) < 0.8
    keep[:, :3] = keep[:, -1] = False
    keep[:, 3] = True
    padded = [np.where(keep[:, None, :, None], x, np.nan).astype(dtype) for x in (k, v)]
    for arrays, options in [((k, v), {}), (padded, {"key_mask": keep, "window": (S - 2, 0)})]:
        want = attention(q, *arrays, **options)
        exact = reference.attention(q, k, v, **options)
        np.testing.assert_allclose(want, exact, atol=2e-3 if dtype == "float16" else 2e-6)
        for name, order in ORDERS.items():
            keys, values = (stored_as(x, order) for x in arrays)
            for pair in (keys, values), (keys, arrays[1]), (arrays[0], values):
                assert np.array_equal(attention(q, *pair, **options), want), name
