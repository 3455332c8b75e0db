"""PyTorch, on the very arrays that we get."""

import functools

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ..problems import Array, Form, Problem
from ..timing import Call
from . import Builders


def tensor(x: Array) -> torch.Tensor:
    if x.dtype.name == "bfloat16":
        return torch.from_numpy(x.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(x)


def array(x: torch.Tensor) -> Array:
    return x.detach().to(torch.promote_types(x.dtype, torch.float32)).numpy()


def tensors(problem: Problem) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """PyTorch cannot mix types, so queries take the type of a half-precision cache."""
    k, v = tensor(problem.k), tensor(problem.v)
    return tensor(problem.q).to(k.dtype), k, v


def forms(problem: Problem, threads: int) -> Builders:
    torch.set_num_threads(threads)
    q, k, v = tensors(problem)

    def fused() -> Form:
        # A bool mask would be converted to this form in every call.
        term = problem.additive()
        given = {
            "attn_mask": None if term is None else tensor(term),
            "is_causal": problem.causal or None,
            "enable_gqa": q.shape[1] != k.shape[1] or None,
            "scale": problem.options.get("scale"),
        }
        given = {name: value for name, value in given.items() if value is not None}
        return Form(functools.partial(sdpa, q, k, v, **given), array)

    def capped() -> list[torch.Tensor]:
        cap, results = problem.options["softcap"], []
        for queries, keys, values in zip(q, k, v, strict=True):
            scores = (queries * (q.shape[-1] ** -0.5 / cap)) @ keys.mT
            results.append(scores.tanh_().mul_(cap).softmax(-1) @ values)
        return results

    def each_sequence() -> Form:
        lengths = zip(problem.query_lengths, problem.key_lengths, strict=True)
        parts = [
            (q[b, None, :, :L], k[b, None, :, :S], v[b, None, :, :S])
            for b, (L, S) in enumerate(lengths)
        ]

        def pad(results: list[torch.Tensor]) -> Array:
            padded = torch.zeros_like(q)
            for b, result in enumerate(results):
                padded[b, :, : result.shape[2]] = result[0]
            return array(padded)

        return Form(lambda: [sdpa(*part) for part in parts], pad)

    if "softcap" in problem.options:
        return {"matmul": lambda: Form(capped, lambda results: array(torch.stack(results)))}
    if problem.key_lengths is not None:
        return {"sdpa": fused, "each sequence": each_sequence}
    return {"sdpa": fused}


def both_passes(arrays: list[Array], causal: bool) -> Call:
    """Return a call that gives the result and its gradients, for q, k, v and d_out."""
    leaves, d_out = [tensor(x).requires_grad_() for x in arrays[:3]], tensor(arrays[3])

    def call() -> tuple[torch.Tensor, ...]:
        out = sdpa(*leaves, is_causal=causal)
        return out, *torch.autograd.grad(out, leaves, d_out)

    return call
