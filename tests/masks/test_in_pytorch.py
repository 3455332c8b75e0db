"""A Mask, a RelativeBias and a GridBias in `fastattn.torch.attention`, compiled or not."""

import numpy as np
import pytest
from structures import KINDS

from fastattn import GridBias, Mask, RelativeBias

torch = pytest.importorskip("torch")

from fastattn.torch import attention  # noqa: E402

B, H, L, S = 2, 2, 33, 60
DISTANCES = (torch.arange(S) - torch.arange(S - L, S)[:, None]).clamp(-4, 4) + 4
# Each bias, the shapes of its parts, and the array that it stands for.
BIASES = {
    "relative": (RelativeBias, [(H, 9)], lambda table: table[:, DISTANCES]),
    "grid": (
        GridBias,
        [(B, 1, L, 6), (H, L, 10)],
        lambda a, b: (a[..., None] + b[..., None, :]).flatten(-2),
    ),
}


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    shapes = (B, H, L, 8), (B, 1, S, 8), (B, 1, S, 8), *shapes
    return [torch.randn(x, generator=generator).double().requires_grad_() for x in shapes]


@pytest.mark.parametrize(
    "backend",
    [None, "eager", *(pytest.param(x, marks=pytest.mark.slow) for x in ("aot_eager", "inductor"))],
)
@pytest.mark.parametrize("name", BIASES)
def test_results_and_gradients(name, backend):
    kind, shapes, expand = BIASES[name]

    def attend(mask, q, k, v, *parts):
        return attention(q, k, v, mask=mask, bias=kind(*parts), softcap=5.0)

    if backend:
        torch.compiler.reset()
        attend = torch.compile(attend, backend=backend, fullgraph=True)
    q, k, v, *parts = inputs = leaves(*shapes)
    rng = np.random.default_rng(0)
    for build in KINDS[:2] if backend else KINDS:
        mask, dense = build(rng, B, H, L, S)
        got = attend(mask, *inputs)
        want = attention(q, k, v, mask=torch.tensor(dense), bias=expand(*parts), softcap=5.0)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(x, inputs, q) for x in (got, want)))


def test_a_mask_is_built_from_tensors_and_outlives_them():
    ids = torch.arange(S) // 7
    mask, dense = Mask.documents(ids[:L], ids), ids[:L, None] == ids
    inputs = leaves()
    got = attention(*inputs, mask=mask)
    ids.zero_()
    del mask
    gradients = [
        torch.autograd.grad(x.sum(), inputs) for x in (got, attention(*inputs, mask=dense))
    ]
    torch.testing.assert_close(*gradients)


def test_a_mask_made_or_first_used_in_inference_mode_trains():
    inputs = leaves()
    with torch.inference_mode():
        mask = Mask.from_dense(torch.ones(L, S, dtype=torch.bool).tril(S - L))
        attention(*inputs, mask=mask)
    got, want = attention(*inputs, mask=mask), attention(*inputs, causal=True)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), inputs) for x in (got, want)))


def test_a_mask_may_be_built_inside_a_compiled_function():
    def attend(ids, q, k, v):
        return attention(
            q, k, v, mask=~Mask.documents(ids[:L] // 7, ids // 7) | Mask.documents(ids[:L], ids)
        )

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="eager")
    for ids in torch.arange(S), torch.arange(S) % 17:
        torch.testing.assert_close(compiled(ids, *leaves()), attend(ids, *leaves()))
