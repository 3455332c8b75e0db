"""What a `score_mod` costs: against none, against the option that it equals, and PyTorch's."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu

from fastattn import Mask, RelativeBias
from fastattn.torch import attention, create_block_mask, flex_attention

from .. import targets
from ..lib.baselines.torch import tensors
from ..lib.checking import require_close
from ..lib.compare import compare
from ..lib.rows import Group, Result, Settings, Target
from ..lib.timing import Call
from .flex import compiled_flex
from .masks import CHECKED, self_attention

HEADS, TOKENS = 4, 2048
REACH = 256  # the greatest distance in a table, as in DeBERTa-v3
HOPS = 32  # the longest path in a graph


class Function(NamedTuple):
    score_mod: Callable[..., Tensor]
    target: Target
    learned: tuple[Tensor, ...] = ()  # what it reads, and the backward pass differentiates
    option: dict[str, Any] | None = None  # the same, as arguments of `attention`


def _functions(trains: bool) -> dict[str, Function]:
    generator = torch.Generator().manual_seed(0)

    def learned(*shape: int) -> Tensor:
        return torch.rand(HEADS, *shape, generator=generator).requires_grad_(trains)

    slopes, rate, gate = 2.0 ** -torch.arange(4.0, 4 + HEADS), learned(), learned(TOKENS)
    table, bias, by_hops = learned(2 * REACH + 1), learned(TOKENS, TOKENS), learned(HOPS)
    of_query, of_key = learned(TOKENS, 2 * REACH + 1), learned(TOKENS, 2 * REACH + 1)
    hops = torch.randint(HOPS, (TOKENS, TOKENS), generator=generator)

    def place(i: Tensor, j: Tensor) -> Tensor:
        return (j - i).clamp(-REACH, REACH) + REACH

    same, simple = targets.SAME_AS_OPTION, targets.ARITHMETIC
    return {
        "alibi": Function(
            lambda s, b, h, i, j: s - slopes[h] * (i - j).abs(), same, (), {"alibi_slopes": slopes}
        ),
        "softcap": Function(
            lambda s, b, h, i, j: 30 * torch.tanh(s / 30), same, (), {"softcap": 30}
        ),
        "distances": Function(
            lambda s, b, h, i, j: s + table[h, place(i, j)],
            same,
            (table,),
            {"bias": RelativeBias(table)},
        ),
        "bias": Function(lambda s, b, h, i, j: s + bias[h, i, j], same, (bias,), {"bias": bias}),
        "temperature": Function(lambda s, b, h, i, j: s * rate[h], simple, (rate,)),
        "gates": Function(lambda s, b, h, i, j: s * gate[h, i] - gate[h, j], simple, (gate,)),
        "decay": Function(
            lambda s, b, h, i, j: s * torch.exp(-rate[h] * (i - j).abs() / 256), simple, (rate,)
        ),
        "log": Function(lambda s, b, h, i, j: torch.log(1 + s * s), targets.TRANSCENDENTAL),
        "root": Function(lambda s, b, h, i, j: torch.sqrt(1 + s * s), targets.TRANSCENDENTAL),
        "gelu": Function(lambda s, b, h, i, j: gelu(s), targets.TRANSCENDENTAL),
        "deberta": Function(
            lambda s, b, h, i, j: s + of_query[h, i, place(i, j)] + of_key[h, j, place(i, j)],
            targets.GATHERS,
            (of_query, of_key),
        ),
        "graphormer": Function(
            lambda s, b, h, i, j: s + by_hops[h, hops[i, j]], targets.GATHERS, (by_hops,)
        ),
    }


def _last_rows(score_mod: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return the end of the result, by the formula in float64."""
    heads, keys = torch.arange(HEADS)[:, None, None], torch.arange(TOKENS)
    scores = q[:, :, -CHECKED:].double() @ k.double().mT * q.shape[-1] ** -0.5
    return score_mod(scores, 0, heads, keys[-CHECKED:, None], keys).softmax(-1) @ v.double()


def _row(name: str, trains: bool, settings: Settings) -> Result:
    function = _functions(trains)[name]
    qkv = [x.requires_grad_(trains) for x in tensors(self_attention(HEADS, TOKENS))]

    def passes(attend: Callable[..., Tensor], learned: tuple[Tensor, ...] = ()) -> Call:
        """Return a call that gives the result, or in training dq."""

        def train() -> Tensor:
            out = attend(*qkv)
            return torch.autograd.grad(out, [*qkv, *learned], qkv[2][:, :, -out.shape[2] :])[0]

        return train if trains else partial(attend, *qkv)

    ours = partial(flex_attention, score_mod=function.score_mod)
    calls = {"fastattn": passes(ours, function.learned)}
    if function.option:
        calls["option"] = passes(partial(attention, **function.option), function.learned)
    want, notes = passes(partial(_last_rows, function.score_mod))()[:, :, -CHECKED:], []
    for who, call in calls.items():
        require_close(who, call()[:, :, -CHECKED:], want)
    if "flex" in settings.baselines and not trains:  # PyTorch cannot train on a CPU
        compiled = compiled_flex(*qkv, function.score_mod)
        try:
            require_close("its result", compiled()[:, :, -CHECKED:], want)
            calls["FlexAttention: compiled"] = compiled
        except Exception as error:  # its compiler refuses a function in many ways
            notes.append(f"FlexAttention is left out: {str(error).splitlines()[0]}")
    calls["plain"] = passes(flex_attention)
    target = {**function.target, **(targets.AHEAD if "FlexAttention: compiled" in calls else {})}
    result = compare(settings, calls, target, against="no score_mod")
    result.notes = notes
    if function.option:
        result.figures["relative: option"] = (
            result.figures["time"] / result.raw["seconds"]["option"]
        )
    return result


def _tracing(settings: Settings) -> Result:
    """A call too small for its kernel to count, with and without ten operations."""
    qkv, rate = tensors(self_attention(1, 8)), torch.ones(1)

    def ten_operations(s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return torch.tanh(s * rate[h] + 1) * 2 - (s * s + (i - j).abs())

    functions = {"with": ten_operations, "without": None}
    times = settings.times({x: partial(flex_attention, *qkv, f) for x, f in functions.items()})
    return Result({"time: tracing": times["with"] - times["without"]}, targets.TRACING)


def _tracing_a_mask(settings: Settings) -> Result:
    """The same for a `mask_mod` that reads 16 MB, which each call must check for changes."""
    qkv, ids = tensors(self_attention(1, 8)), torch.arange(1 << 21) // 4
    blocks = create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 8, 8)
    masks = {"with": blocks, "without": Mask.documents(ids[:8])}
    calls = {name: partial(flex_attention, *qkv, None, mask) for name, mask in masks.items()}
    times = settings.times(calls | {"pass": partial(torch.equal, ids, ids.clone())})
    extra = times["with"] - times["without"]
    return Result(
        {"time: tracing": extra, "relative": extra / times["pass"], "against": "one pass"}
    )


NAMES = "alibi softcap distances bias temperature gates decay log root gelu deberta graphormer"
GROUPS = {
    "score_mod": Group(
        "Four heads of 2,048 x 64. The backward pass includes the tensors that a function reads.",
        {
            name + "-backward" * trains: partial(_row, name, trains)
            for trains in (False, True)
            for name in NAMES.split()
        }
        | {"tracing": _tracing, "tracing-mask": _tracing_a_mask},
        baselines=["flex"],
    )
}
