"""The PyTorch drop-in where its own overhead could show: small calls, graphs and vmap."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention as theirs

from fastattn.torch import scaled_dot_product_attention as ours

from ..lib.checking import require_close
from ..lib.compare import compare
from ..lib.rows import Group, Result, Settings, Target
from ..lib.timing import Call
from ..targets import AHEAD, AWKWARD, LEVEL, SMALL_CALL

Function = Callable[..., Any]


def _directly(function: Function, inputs: list[Any]) -> Call:
    return partial(function, *inputs)


def _with_backward(function: Function, inputs: list[Any]) -> Call:
    leaves, d_out = [x.detach().requires_grad_() for x in inputs], torch.ones_like(inputs[0])
    return lambda: torch.autograd.grad(function(*leaves), leaves, d_out)[-1]


def _mapped(function: Function, inputs: list[Any]) -> Call:
    return partial(torch.vmap(function), *inputs)


def _in_a_graph(tracer: str, function: Function, inputs: list[Any]) -> Call:
    class Step(torch.nn.Module):
        def forward(self, q: Any, k: Any, v: Any) -> Any:
            return function(q, k, v)

    if tracer == "compile":
        torch.compiler.reset()
        return partial(torch.compile(Step(), fullgraph=True), *inputs)
    if tracer == "export":
        return partial(torch.export.export(Step(), tuple(inputs)).module(), *inputs)
    return partial(torch.jit.trace(Step(), tuple(inputs)), *inputs)


def _tokens_first(form: Callable[..., Call], function: Function, inputs: list[Any]) -> Call:
    return form(function, [x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs])


def _as_a_layer(function: Function, inputs: list[Any]) -> Call:
    """Call the function that Transformers has registered for that implementation."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    import fastattn.transformers

    fastattn.transformers.register()
    attend, module = (
        ALL_ATTENTION_FUNCTIONS["fastattn" if function is ours else "sdpa"],
        torch.nn.Module(),
    )
    module.is_causal = False
    return lambda: attend(module, *inputs, None, dropout=0.0, scaling=0.2, use_cache=True)[0]


class Row(NamedTuple):
    form: Callable[[Function, list[Any]], Call]
    q: tuple[int, ...]
    kv: tuple[int, ...]
    target: Target  # a relative one is against our own eager call

    def __call__(self, settings: Settings) -> Result:
        warnings.filterwarnings("ignore", "There is a performance drop")  # PyTorch's, under vmap
        torch.manual_seed(0)
        inputs = [torch.randn(shape) for shape in (self.q, self.kv, self.kv)]
        calls = {"fastattn": self.form(ours, inputs), "PyTorch: sdpa": self.form(theirs, inputs)}
        if "relative" in self.target:
            calls["plain"] = _directly(ours, inputs)
        for name, call in calls.items():
            require_close(name, call(), calls["fastattn"]())
        return compare(settings, calls, self.target, against="an eager call")


SMALL, SINGLE = (1, 4, 16, 32), (50_000, 1, 1, 32)
DECODING = (1, 32, 1, 64), (1, 32, 4096, 64)
ROWS = {
    "small": Row(_directly, SMALL, SMALL, SMALL_CALL),
    "small-backward": Row(_with_backward, SMALL, SMALL, LEVEL),
    "small-LHD": Row(partial(_tokens_first, _directly), SMALL, SMALL, {}),
    "small-LHD-backward": Row(partial(_tokens_first, _with_backward), SMALL, SMALL, {}),
    "small-transformers": Row(partial(_tokens_first, _as_a_layer), SMALL, SMALL, {}),
    "single-tokens": Row(_directly, SINGLE, SINGLE, SMALL_CALL),
    "single-tokens-backward": Row(_with_backward, SINGLE, SINGLE, LEVEL),
    "vmap": Row(_mapped, (256, *SMALL[1:]), (256, *SMALL[1:]), AHEAD),
}
ROWS |= {
    f"decoding-{tracer}": Row(partial(_in_a_graph, tracer), *DECODING, {**AHEAD, **AWKWARD})
    for tracer in ("compile", "export", "trace")
}

GROUPS = {
    "dropin": Group(
        "4 heads of 16 x 32; 50,000 entries of one token; decoding on 32 heads of 4,096 x 64.",
        ROWS,
        quick="small small-backward",
    )
}
