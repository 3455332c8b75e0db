"""The core's passes over rows, which the layers put between their matrix products."""

import math

import numpy as np
import pytest
from oracle import eps
from support import F32, F64, assert_within, normal

from fastattn import _core

pytestmark = [
    pytest.mark.usefixtures("target"),
    pytest.mark.parametrize("dtype", [F32, F64], ids=str),
]
# Widths around a vector's, and a matrix large enough for threads.
every_shape = pytest.mark.parametrize(
    "shape", [(3, 1), (3, 7), (3, 16), (2, 33), (200, 771)], ids=str
)


def activated(x, bias, name):
    x = x.copy()
    _core.activate(x, bias, name)
    return x


@every_shape
def test_bias_and_relu(dtype, shape):
    x, bias = normal(*shape, dtype=dtype), normal(shape[1], dtype=dtype)
    x[0, 0] = np.nan
    np.testing.assert_array_equal(activated(x, bias, "identity"), x + bias)
    np.testing.assert_array_equal(activated(x, bias, "relu"), np.maximum(x + bias, 0))


def test_gelu_is_the_exact_form_over_its_whole_range(dtype):
    sizes = np.concatenate([np.linspace(0, 10, 4001), np.geomspace(1e-20, 1e37, 300)])
    x = np.stack([sizes, -sizes]).astype(dtype)
    wide = x.astype(F64)
    want = wide / 2 * np.vectorize(math.erfc)(-wide / math.sqrt(2))
    # What x / 2 * (1 + erf) allows, but a large negative input must still vanish.
    error = 2 * eps(dtype) * np.where(wide < 0, np.minimum(-wide, 8), wide)
    assert_within(activated(x, None, "gelu"), want, error)
    special = activated(np.array([[np.nan, np.inf]], dtype), None, "gelu")
    np.testing.assert_array_equal(special, [[np.nan, np.inf]])


@every_shape
@pytest.mark.parametrize("mean", [0, 1000])
def test_layer_norm(dtype, shape, mean):
    x, residual = normal(*shape, dtype=dtype) + mean, normal(*shape, dtype=dtype, seed=1)
    weight, bias = normal(2, shape[1], dtype=dtype)
    total = (x + residual).astype(F64)
    deviation = np.sqrt(total.var(-1, keepdims=True) + 0.01)
    want = (total - total.mean(-1, keepdims=True)) / deviation * weight + bias
    # A variance taken as E[x^2] - E[x]^2 would lose the square of this.
    size = np.abs(total).max(-1, keepdims=True) / deviation * np.abs(weight) + np.abs(bias)
    roundings = 4 + math.sqrt(shape[1]) / 2  # Those of the mean's sum add up as a random walk.
    got = _core.layer_norm(x, residual, weight, bias, 0.01)
    assert_within(got, want, roundings * eps(dtype) * size)
