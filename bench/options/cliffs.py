"""Calls that are awkward to plan, each against its plain form and against PyTorch."""

import contextlib
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import fastattn
from fastattn import reference

from .. import targets
from ..lib.checking import require_close
from ..lib.compare import compare
from ..lib.problems import Array, normal, placed
from ..lib.rows import Group, Result, Settings
from ..lib.timing import Call


class Cliff(NamedTuple):
    """A call, and others that must give its result."""

    call: Call
    plain: Call | None = None
    against: str = ""
    torch: Callable[[Any], Call] | None = None  # takes the module
    plain_scale: float = 1  # for a plain form that has less work, and so another result
    crowded: bool = False  # beside a busy process


def _arrays(q: tuple[int, ...], kv: tuple[int, ...]) -> list[Array]:
    return [placed(normal(*shape, seed=i)) for i, shape in enumerate((q, kv, kv))]


def _sdpa(*arrays: Array, **options: Any) -> Callable[[Any], Call]:
    def build(torch: Any) -> Call:
        tensors = [torch.from_numpy(x) for x in arrays]
        function = torch.nn.functional.scaled_dot_product_attention
        return functools.partial(function, *tensors, **options)

    return build


def ragged() -> Cliff:
    q, k, v = _arrays((4, 8, 1, 64), (4, 8, 4096, 64))
    lengths = np.array([9, 4096, 4096, 4096])
    return Cliff(
        lambda: fastattn.attention(q, k, v, kv_lengths=lengths),
        lambda: fastattn.attention(q[::-1], k[::-1], v[::-1], kv_lengths=lengths[::-1])[::-1],
        "the reverse order",
    )


def large_buffer() -> Cliff:
    q, k, v = _arrays((1, 8, 1, 64), (1, 8, 131072, 64))
    held = [placed(x[:, :, :64]) for x in (k, v)]
    return Cliff(
        functools.partial(fastattn.attention, q, k, v, kv_lengths=64),
        functools.partial(fastattn.attention, q, *held),
        "64 keys",
    )


def beams() -> Cliff:
    q, k, v = _arrays((16, 12, 1, 64), (1, 12, 4096, 64))
    rows = placed(q.swapaxes(0, 2))
    return Cliff(
        functools.partial(fastattn.attention, q, k, v, causal=True),
        lambda: fastattn.attention(rows, k, v).swapaxes(0, 2),
        "16 queries",
        _sdpa(q, k, v),
    )


def latent() -> Cliff:
    q, k, _ = _arrays((1, 128, 1, 576), (1, 1, 2048, 576))
    rows, v = placed(q.swapaxes(1, 2)), placed(k[..., :512])
    return Cliff(
        functools.partial(fastattn.attention, q, k, k[..., :512]),
        lambda: fastattn.attention(rows, k, v).swapaxes(1, 2),
        "128 queries",
        _sdpa(q, k, k[..., :512], enable_gqa=True),
    )


def _backward(arrays: list[Array], wrt: list[str], **options: Any) -> Call:
    out, pullback = fastattn.attention_vjp(*arrays, **options)
    return lambda: pullback(out, wrt)[-1]


def shared_bias() -> Cliff:
    arrays = _arrays((256, 3, 49, 32), (256, 3, 49, 32))
    call = functools.partial(_backward, arrays, ["q", "k", "v", "bias"], bias=normal(3, 49, 49))
    return Cliff(call(), call(threads=1), "threads=1 (medians)", crowded=True)


def long_window() -> Cliff:
    long, short = (
        _backward(_arrays((n, 16), (n, 16)), ["q", "k", "v"], window=(15, 0))
        for n in (2**21, 2**16)
    )
    return Cliff(long, short, "65,536 tokens, per token", plain_scale=2**5)


def tall_backward() -> Cliff:
    q, k, v = _arrays((8192, 64), (64, 64))
    heads = [q.reshape(8, 1024, 64), *(placed(np.stack([x] * 8)) for x in (k, v))]
    plain = _backward(heads, ["k", "v", "q"])
    tall = _backward([q, k, v], ["k", "v", "q"])
    return Cliff(tall, lambda: np.reshape(plain(), q.shape), "8 heads")


def weights(L: int, S: int) -> Cliff:
    q, k, _ = _arrays((1, 12, L, 64), (1, 12, S, 64))

    def build(torch: Any) -> Call:
        queries, keys = torch.from_numpy(q), torch.from_numpy(k)
        return lambda: (queries / 8 @ keys.mT).softmax(-1)

    return Cliff(functools.partial(fastattn.attention_weights, q, k), torch=build)


def merge() -> Cliff:
    q, k, v = _arrays((1, 12, 2048, 64), (1, 12, 8, 64))
    shards = [(q, k[:, :, keys], v[:, :, keys]) for keys in (slice(3), slice(3, 8))]
    outs, lses = zip(*(fastattn.attention(*x, return_lse=True) for x in shards), strict=True)
    merged = fastattn.merge_states(outs, lses)[0]
    require_close("merge_states", merged, reference.attention(q, k, v))

    def build(torch: Any) -> Call:
        a, b, log_a, log_b = (torch.from_numpy(x) for x in (*outs, *lses))
        return lambda: (a.lerp(b, (log_b - log_a).sigmoid()[..., None]), log_a.logaddexp(log_b))[0]

    return Cliff(lambda: fastattn.merge_states(outs, lses)[0], torch=build)


CLIFFS: dict[str, Callable[[], Cliff]] = {
    "ragged": ragged,
    "large-buffer": large_buffer,
    "beams": beams,
    "latent": latent,
    "backward-shared-bias": shared_bias,
    "backward-long-window": long_window,
    "backward-tall": tall_backward,
    "weights": functools.partial(weights, 512, 512),
    "weights-one-query": functools.partial(weights, 1, 4096),
    "merge": merge,
}


@contextlib.contextmanager
def _busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _row(make: Callable[[], Cliff], settings: Settings) -> Result:
    cliff = make()
    calls, target = {"fastattn": cliff.call}, dict(targets.AHEAD if cliff.torch else {})
    if cliff.plain:
        calls["plain"], target = cliff.plain, {**target, **targets.AWKWARD}
    if cliff.torch and "torch" in settings.baselines:
        import torch

        calls["PyTorch: plain"] = cliff.torch(torch)
    for name, call in calls.items() if cliff.plain_scale == 1 else ():
        require_close(name, call(), cliff.call(), 1e-4)
    # Beside a busy process, the best time would be the one lucky call that it left alone.
    how = {"scale": cliff.plain_scale, "summary": statistics.median if cliff.crowded else min}
    with _busy_process() if cliff.crowded else contextlib.nullcontext():
        return compare(settings, calls, target, against=cliff.against, **how)


GROUPS = {
    "cliffs": Group(
        "Calls that are awkward to plan.",
        {name: functools.partial(_row, make) for name, make in CLIFFS.items()},
        baselines=["torch"],
    )
}
