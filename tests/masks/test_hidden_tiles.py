"""Tiles that a mask hides wholly, beside rows whose keys end early."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastattn
from fastattn import reference


@pytest.mark.parametrize("queries, keys", [(9, 193), (17, 193), (40, 400), (70, 300)])
def test_gradients_after_a_hidden_tile(target, queries, keys):
    rng = np.random.default_rng(0)
    q, d_out = rng.standard_normal((2, queries, 8))
    k, v = rng.standard_normal((2, keys, 8))
    mask = np.zeros((queries, keys), bool)
    mask[:, 0] = mask[-1, -1] = True

    weights = reference.attention(q, k, np.eye(keys), mask=mask)
    d_weights = d_out @ v.T
    d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) / 8**0.5
    expected = d_scores @ k, d_scores.T @ q, weights.T @ d_out
    for dtype in np.float32, np.float64:
        _, pullback = fastattn.attention_vjp(*(x.astype(dtype) for x in (q, k, v)), mask=mask)
        for found, wanted in zip(pullback(d_out.astype(dtype)), expected, strict=False):
            assert_allclose(found, wanted, atol=2e-5)
