"""What the tests of fastattn.jax share."""

import jax
import numpy as np


def assert_same(got, want, error=1e-5):
    """Compare two trees of arrays: structure, shapes, types and values."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(b), error, error, equal_nan=False)
