"""The PyTorch programs that a release exports and traces, and what is asked of each graph."""

import torch
from stored_objects import numbers

import fastattn.torch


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


PROGRAMS = {"options": Options, "drop_in": DropIn}


def inputs(seed):
    shapes = [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), (4, 3, 5), (4,)]
    floats = [torch.from_numpy(numbers(*shape, seed=seed + i)) for i, shape in enumerate(shapes)]
    return (*floats, torch.from_numpy(numbers(3, 5, seed=seed) > -0.6), torch.tensor([5, 4]))


def use_graph(graph):
    """Return the results, with and without gradients, on inputs that it was not made from."""
    with torch.no_grad():
        plain = graph(*inputs(20))
    given = inputs(20)
    wanted = [x.requires_grad_() for x in given[:5]]
    results = graph(*given)
    gradients = torch.autograd.grad(
        sum((x * x).sum() for x in results), wanted, materialize_grads=True
    )
    return [x.detach().numpy() for x in (*plain, *results, *gradients)]
