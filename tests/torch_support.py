"""What the tests of fastattn.torch and fastattn.transformers share."""

import contextlib
from unittest import mock

import torch

from fastattn import _core


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(dtype).requires_grad_(grad)


@contextlib.contextmanager
def kernel_calls(name="forward"):
    """Yield a list that gains the options of each call to the extension."""
    calls, original = [], getattr(_core, name)

    def spy(q, k, v, options, *rest):
        calls.append(options)
        return original(q, k, v, options, *rest)

    with mock.patch.object(_core, name, spy):
        yield calls


@contextlib.contextmanager
def torch_threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
