"""The custom operators through which autograd, `torch.compile` and tracers see the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernel
from ._bypass import may_bypass
from ._kernel import Options

# The operators' arguments after q, k and v. The first two have gradients. The seed is a tensor
# so that a compiled graph can draw a new one in each call.
_TENSORS = (
    "bias",
    "sinks",
    "mask",
    "key_mask",
    "q_offsets",
    "kv_lengths",
    "alibi_slopes",
    "cu_seqlens_q",
    "cu_seqlens_k",
    "seed",
)
_SCALARS = {
    "causal": "bool",
    "scale": "float",
    "left": "SymInt",
    "right": "SymInt",
    "q_offset": "SymInt",
    "softcap": "float",
    "dropout": "float",
    "layout": "str",
    "threads": "int",
}
_NAMES = (*_TENSORS, *_SCALARS)
_LAYOUT = _NAMES.index("layout")
_INPUTS = ", ".join(
    ["Tensor q, Tensor k, Tensor v"]
    + [f"Tensor? {name}" for name in _TENSORS]
    + [f"{kind}? {name}" for name, kind in _SCALARS.items()]
)


def call(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the result, the log-sum-exp and the row statistics, by way of the dispatcher."""
    return torch.ops.fastattn.attention.default(q, k, v, *flatten(options), order)  # type: ignore[no-any-return]


def call_directly(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str
) -> tuple[Tensor, Tensor, Tensor]:
    """Do what `call` does, where `may_bypass` allows it, in a fraction of the time."""
    return _Direct.apply(q, k, v, *flatten(options), order)  # type: ignore[no-any-return, no-untyped-call]


def flatten(options: Options) -> list[Any]:
    """Turn options into the operators' arguments."""
    flat = dict(options)
    if "window" in flat:
        flat["left"], flat["right"] = flat["window"]
    if isinstance(flat.get("q_offset"), Tensor):
        flat["q_offsets"] = flat.pop("q_offset")
    if "seed" in flat:
        seed = flat["seed"]
        flat["seed"] = torch.tensor(seed - 2**64 if seed >= 2**63 else seed, device="cpu")
    elif "dropout" in flat:
        flat["seed"] = torch.randint(2**62, (), device="cpu")
    return [flat.get(name) for name in _NAMES]


def _unflatten(arguments: Sequence[Any]) -> Options:
    options = {name: x for name, x in zip(_NAMES, arguments, strict=True) if x is not None}
    if "left" in options or "right" in options:
        options["window"] = options.pop("left", None), options.pop("right", None)
    if "q_offsets" in options:
        options["q_offset"] = options.pop("q_offsets")
    if "seed" in options:
        options["seed"] = options["seed"].item() % 2**64
    return options


def _new_results(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    out = _kernel.new_result(q, k, v, {"layout": rest[_LAYOUT]}, rest[-1])
    return out, _kernel.new_sums(out), _kernel.new_sums(out, 2)


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    results = _new_results(q, k, v, *rest)
    _kernel.forward(q, k, v, _unflatten(rest[:-1]), *results)
    return results


def _new_gradients(*inputs: Any) -> tuple[Tensor | None, ...]:
    pairs = zip(inputs, inputs[-1], strict=False)
    return tuple(torch.empty_like(x) if is_wanted else None for x, is_wanted in pairs)


def _backward(*inputs: Any) -> tuple[Tensor | None, ...]:
    q, k, v, *arguments, out, stats, d_out, d_lse, _ = inputs
    gradients = _new_gradients(*inputs)
    _kernel.backward(q, k, v, _unflatten(arguments), out, stats, d_out, d_lse, gradients)
    return gradients


def _save(ctx: Any, inputs: Sequence[Any], output: tuple[Tensor, Tensor, Tensor]) -> None:
    out, _, stats = output
    tensors = 3 + len(_TENSORS)
    ctx.save_for_backward(*inputs[:tensors], out, stats)
    ctx.scalars = inputs[tensors:-1]
    ctx.mark_non_differentiable(stats)
    ctx.set_materialize_grads(False)


def _differentiate(
    ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: Tensor | None
) -> tuple[Tensor | None, ...]:
    *tensors, out, stats = ctx.saved_tensors
    if d_out is None:
        d_out = out.new_zeros(()).expand_as(out)
    needs = ctx.needs_input_grad
    # With gradients enabled, the operator records the node that refuses a second derivative.
    direct = not torch.is_grad_enabled() and may_bypass((*tensors, out, stats, d_out, d_lse))
    # Batched gradients arrive in wrappers, which have no storage.
    direct = direct and all(x is None or torch._C._has_storage(x) for x in (d_out, d_lse))
    backward: Any = _backward if direct else torch.ops.fastattn.attention_backward.default
    gradients = backward(*tensors, *ctx.scalars, out, stats, d_out, d_lse, needs[:5])
    return (*gradients, *[None] * len(needs[5:]))


class _Direct(torch.autograd.Function):
    """Saves what the operator saves, so that a checkpoint may repeat a call by either route."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
        results = _forward(*inputs)
        _save(ctx, inputs, results)
        return results

    backward = staticmethod(_differentiate)


def _differentiate_again(ctx: Any, *gradients: Any) -> None:
    raise NotImplementedError(
        "fastattn has no second derivative. PyTorch's scaled_dot_product_attention has one "
        "inside torch.nn.attention.sdpa_kernel(SDPBackend.MATH)"
    )


# `torch.library.custom_op` would do, but its first call imports the compiler, which takes seconds.
_LIBRARY = torch.library.Library("fastattn", "DEF")  # type: ignore[no-untyped-call]
_TAGS = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)

torch.library.define(
    "fastattn::attention",
    f"({_INPUTS}, str order) -> (Tensor, Tensor, Tensor)",
    lib=_LIBRARY,
    tags=_TAGS,
)
torch.library.impl("fastattn::attention", "cpu", _forward, lib=_LIBRARY)
torch.library.register_fake("fastattn::attention", _new_results, lib=_LIBRARY)
torch.library.register_autograd(
    "fastattn::attention", _differentiate, setup_context=_save, lib=_LIBRARY
)

torch.library.define(
    "fastattn::attention_backward",
    f"({_INPUTS}, Tensor out, Tensor stats, Tensor d_out, Tensor? d_lse, bool[] wanted)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    lib=_LIBRARY,
    tags=_TAGS,
)
torch.library.impl("fastattn::attention_backward", "cpu", _backward, lib=_LIBRARY)
torch.library.register_fake("fastattn::attention_backward", _new_gradients, lib=_LIBRARY)
torch.library.register_autograd("fastattn::attention_backward", _differentiate_again, lib=_LIBRARY)
