"""Our `flex_attention`, against PyTorch's compiled one and against our plain calls."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.attention import flex_attention as theirs

from fastattn.torch import create_block_mask, flex_attention

from .. import targets
from ..lib.baselines.torch import tensors
from ..lib.checking import require_close
from ..lib.compare import compare
from ..lib.rows import Group, Result, Settings, Target
from ..lib.timing import Call
from .masks import SPARSE_HEADS, TOKENS, masked, rule, self_attention


def compiled_flex(*arguments: Any) -> Call:
    torch.compiler.reset()  # after a few functions it would fall back to its slow, eager form
    return partial(torch.compile(theirs.flex_attention, dynamic=False), *arguments)


def _block_mask(name: str) -> Any:
    return create_block_mask(rule(name, convert=torch.from_numpy), None, None, TOKENS, TOKENS)


def _forward(
    mask: str, score_mod: Callable[..., Any] | None, target: Target, settings: Settings
) -> Result:
    arguments = *tensors(self_attention(SPARSE_HEADS)), score_mod, _block_mask(mask)
    calls = {"fastattn": partial(flex_attention, *arguments)}
    if "flex" in settings.baselines:
        compiled = compiled_flex(*arguments)
        require_close("flex_attention", calls["fastattn"](), compiled())
        calls["FlexAttention: compiled"] = compiled
    return compare(settings, calls, target)


def _backward(name: str, settings: Settings) -> Result:
    """PyTorch cannot train on a CPU, so this is held to the plain call of the same `Mask`."""
    case, mask = masked(name), _block_mask(name)
    leaves = [x.requires_grad_() for x in tensors(case.problem)]

    def gradients() -> Any:
        out = flex_attention(*leaves, block_mask=mask)
        return torch.autograd.grad(out, leaves, leaves[0].detach())

    require_close("dv", gradients()[-1], case.problem.both_passes(case.problem.q)()[-1])
    calls = {"fastattn": gradients, "plain": case.plain.both_passes(case.plain.q)}
    return compare(settings, calls, case.target, against=case.against, scale=case.scale)


def _softcap(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return 30 * torch.tanh(score / 30)


GROUPS = {
    "flex": Group(
        "The same masks as a BlockMask, and a window of 1,024.",
        {x: partial(_forward, x, None, targets.FLEX) for x in (*targets.MASKS, "window")}
        | {"window-softcap": partial(_forward, "window", _softcap, targets.AHEAD)}
        | {f"{name}-backward": partial(_backward, name) for name in targets.MASKS},
        baselines=["flex"],
    ),
}
