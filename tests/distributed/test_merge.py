"""fastattn.torch.merge_states, against one call and against the NumPy function."""

import doctest

import numpy as np
import pytest

import fastattn

torch = pytest.importorskip("torch")
from fastattn.torch import attention, merge_states  # noqa: E402


def randn(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def test_shards_give_the_result_and_gradients_of_one_call():
    """The first two queries see no key at all, and others none of the later shards."""
    q, k, v = randn(2, 12, 4), randn(1, 10, 4), randn(1, 10, 3)
    options = {"causal": True, "return_lse": True}
    parts = [
        attention(q, k[:, a:b], v[:, a:b], q_offset=-2 - a, **options)
        for a, b in ((0, 1), (1, 1), (1, 7), (7, 10))
    ]
    got, want = merge_states(*zip(*parts, strict=True)), attention(q, k, v, **options)
    cotangents = randn(2, 12, 3), randn(2, 12)
    torch.testing.assert_close(got, want, rtol=0, atol=1e-13)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, (q, k, v), cotangents) for x in (got, want)), rtol=0, atol=1e-13
    )


def test_first_and_second_derivatives():
    assert torch.autograd.gradcheck(merge_states, (randn(3, 2, 2), randn(3, 2)))
    assert torch.autograd.gradgradcheck(merge_states, (randn(3, 2, 2), randn(3, 2)))


def test_an_ignored_part_may_hold_anything():
    outs = torch.tensor([[[1.0], [np.nan]], [[np.nan], [np.inf]]], requires_grad=True)
    lses = torch.tensor([[2.0, -np.inf], [-np.inf, -np.inf]], requires_grad=True)
    out, lse = merge_states(outs, lses)
    assert (out.tolist(), lse.tolist()) == ([[1.0], [0.0]], [2.0, -np.inf])
    torch.autograd.backward((out, lse), (torch.ones(2, 1), torch.tensor([1.0, 0.0])))
    assert outs.grad.flatten().tolist() == lses.grad.flatten().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize(
    "dtypes", [("f4", "f4"), ("f2", "f2"), ("f2", "f4"), ("f4", "f8"), ("i8", "f2")], ids="+".join
)
def test_types_and_odd_numbers_are_those_of_the_numpy_function(dtypes):
    rng = np.random.default_rng(0)
    outs = [(9 * rng.standard_normal((6, 3))).astype(dtype) for dtype in dtypes]
    lses = np.array([[0, 1e9, np.nan, np.inf, -np.inf, -80], [1, 1e9, 0, 0, -np.inf, 80]], "f4")
    got = merge_states(map(torch.from_numpy, outs), torch.from_numpy(lses))
    want = tuple(map(torch.from_numpy, fastattn.merge_states(outs, lses)))
    torch.testing.assert_close(got, want, equal_nan=True)


X, LSE = torch.ones(2, 3), torch.ones(2)


@pytest.mark.parametrize(
    ("outs", "lses", "kind", "words"),
    [
        ([], [], ValueError, "outs is empty"),
        ([X, X], [LSE], ValueError, "lses has 1 parts"),
        ([X, X[:1]], [LSE, LSE], ValueError, r"outs\[1\] has shape"),
        ([X], [X], ValueError, "without the last axis"),
        ([LSE[0]], [LSE[0]], ValueError, "without the last axis"),
        (None, [LSE], TypeError, "outs must be"),
        ([X], LSE[0], TypeError, "lses must be"),
        ([X.numpy()], [LSE], TypeError, r"outs\[0\] must be a torch.Tensor"),
        ([X], [LSE > 0], TypeError, r"lses\[0\] must hold real numbers"),
    ],
)
def test_bad_input(outs, lses, kind, words):
    with pytest.raises(kind, match=words):
        merge_states(outs, lses)


def test_the_docstring():
    (example,) = doctest.DocTestFinder().find(merge_states, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
