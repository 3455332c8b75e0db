"""The PyTorch programs that a release exports and traces, and what is asked of each graph."""

import functools

import torch
from stored_objects import numbers
from torch.fx.experimental.proxy_tensor import make_fx

import fastattn.torch
from fastattn import GridBias, Mask, RelativeBias


class Options(torch.nn.Module):
    """Fills every argument of the operator between its four calls."""

    def forward(self, q, k, v, bias, sinks, mask, lengths):
        attention = fastattn.torch.attention
        first, lse = attention(
            q,
            k,
            v,
            causal=True,
            scale=0.4,
            bias=bias,
            sinks=sinks,
            mask=mask,
            window=(2, 0),
            q_offset=1,
            softcap=3.0,
            return_lse=True,
        )
        second = attention(
            *(x.transpose(1, 2) for x in (q, k, v)),
            key_mask=mask[0],
            q_offset=lengths - 3,
            kv_lengths=lengths,
            alibi_slopes=sinks.detach(),
            layout="LHD",
            threads=1,
        )
        packed = [x[0].transpose(0, 1) for x in (q, k, v)]
        starts = torch.tensor([0, 1, 3]), torch.tensor([0, 2, 5])
        third = fastattn.torch.attention_varlen(*packed, *starts, causal=True)
        # A pattern holds only within a release, so next to nothing is dropped.
        fourth = attention(q, k, v, dropout=1e-9, seed=7)
        return first, lse, second, third, fourth


class DropIn(torch.nn.Module):
    def forward(self, q, k, v, bias, sinks, mask, lengths):
        sdpa = fastattn.torch.scaled_dot_product_attention
        return sdpa(q, k, v, is_causal=True, enable_gqa=True), sdpa(q, q, q, bias[..., :3])


class Structures(torch.nn.Module):
    """Fills the arguments that the operator gained in 0.2.0."""

    def forward(self, q, k, v, bias, sinks, mask, lengths):
        attention = fastattn.torch.attention
        return (
            attention(q, k, v, mask=MASK, bias=RelativeBias(bias[:, 0])),
            attention(q, k, v, bias=GridBias(bias[..., :1], bias)),
            attention(q, k, v, sinks=sinks, precision="high"),
        )


class Flex(torch.nn.Module):
    """With a `score_mod`, 0.2.0 expands the mask by the operator `dense_mask`."""

    def forward(self, q, k, v, bias, sinks, mask, lengths):
        flex = functools.partial(fastattn.torch.flex_attention, q, k, v, enable_gqa=True)
        sloped = flex(lambda s, b, h, i, j: s + sinks[h] * (j - i), MASK)
        return sloped, flex(block_mask=MASK)


def _gradients(q, k, v, bias, sinks, mask, lengths):
    wanted = [x.detach().requires_grad_() for x in (q, k, v, bias, sinks)]
    with torch.enable_grad():
        options = {"bias": wanted[3], "sinks": wanted[4], "mask": mask, "kv_lengths": lengths}
        out = fastattn.torch.attention(*wanted[:3], **options)
        return torch.autograd.grad((out * out).sum(), wanted)


def backward():
    """Return a graph that holds the operator `attention_backward`."""
    return make_fx(_gradients)(*inputs(0))


MASK = Mask.from_dense(numbers(3, 5, seed=2) > -0.7)
PROGRAMS = {
    "options": Options,
    "drop_in": DropIn,
    "structures": Structures,
    "flex": Flex,
    "backward": backward,
}


def inputs(seed):
    shapes = [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), (4, 3, 5), (4,)]
    floats = [torch.from_numpy(numbers(*shape, seed=seed + i)) for i, shape in enumerate(shapes)]
    return (*floats, torch.from_numpy(numbers(3, 5, seed=seed) > -0.6), torch.tensor([5, 4]))


def use_graph(name, graph):
    """Return the results, with and without gradients, on inputs that it was not made from."""
    with torch.no_grad():
        plain = graph(*inputs(20))
    if name == "backward":
        return [x.numpy() for x in plain]
    given = inputs(20)
    wanted = [x.requires_grad_() for x in given[:5]]
    results = graph(*given)
    gradients = torch.autograd.grad(
        sum((x * x).sum() for x in results), wanted, materialize_grads=True
    )
    return [x.detach().numpy() for x in (*plain, *results, *gradients)]


def banded(b, h, i, j):
    """Pickles of a `BlockMask` name this function."""
    return (j <= i) & (j > i - 20)


def _use_tensors(attend):
    q, k, v = (torch.from_numpy(numbers(1, 2, 36, 4, seed=seed)) for seed in range(3))
    out = attend(q.requires_grad_(), k, v)
    return [out.detach().numpy(), torch.autograd.grad((out * out).sum(), q)[0].numpy()]


def _use_block_mask(mask):
    return _use_tensors(functools.partial(fastattn.torch.flex_attention, block_mask=mask))


def _used_block_mask():
    mask = fastattn.torch.create_block_mask(banded, None, None, 36, 36, BLOCK_SIZE=8)
    _use_block_mask(mask)
    return mask


def _use_biases(biases):
    calls = [functools.partial(fastattn.torch.attention, bias=bias) for bias in biases]
    return [x for call in calls for x in _use_tensors(call)]


def _learned_biases():
    shapes = (2, 7), (2, 36, 4), (2, 36, 9)
    table, *grid = (torch.nn.Parameter(torch.from_numpy(numbers(*shape))) for shape in shapes)
    return RelativeBias(table), GridBias(*grid)


# As in stored_objects.py.
OBJECTS = {
    "torch_block_mask": (_used_block_mask, _use_block_mask),
    "torch_biases": (_learned_biases, _use_biases),
}
