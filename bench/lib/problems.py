"""The workloads: their shapes, their arrays, the work in them and their right results."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import fastattn
from fastattn import reference

from .timing import Call

Array = NDArray[Any]

HALVES = ("float16", "bfloat16")
# The largest error in a row, as a share of the row's largest value, by the type of the keys.
TOLERANCE = {"float32": 2e-4, "float64": 1e-11, "float16": 1e-2, "bfloat16": 6e-2}


class Work(NamedTuple):
    operations: float
    bytes: int  # of K and V
    unit: str  # whose peak bounds the operations: a name in roofline.c


def unit_of(dtype: str, precision: str = "highest") -> str:
    """Return the unit that multiplies a long call's numbers, on the selected kernel set."""
    name = fastattn._core.arithmetic(dtype, precision)
    if "bfloat16" in name:
        return "bfloat16-" + next((kind for kind in ("dot", "matrix") if kind in name), "tiles")
    if "8-bit" in name:
        return "int8-matrix" if fastattn._core.selected() == "neon-mm" else "int8"
    return "int16" if "16-bit" in name else name


class Form(NamedTuple):
    """One way to compute a problem: the timed call, and how to view its result as (B, H, L, D)."""

    call: Call
    read: Callable[[Any], Array] = np.asarray


def dtype_named(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def placed(x: Array, offset: int = 0) -> Array:
    """Return a contiguous copy of `x` that starts `offset` bytes into a cache line."""
    memory = np.empty(x.nbytes + 64 + offset, np.uint8)
    start = -memory.ctypes.data % 64 + offset
    copy = memory[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def normal(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@dataclass
class Problem:
    """One call. `q`, `k` and `v` are (B, H, L, D) views, whatever their order in memory."""

    q: Array
    k: Array
    v: Array
    options: dict[str, Any] = field(default_factory=dict)
    layout: str = "HLD"

    def ours(self, build: ModuleType = fastattn, **more: Any) -> Form:
        """Return the call, on this build of fastattn or another, with `more` options."""
        options = self.options | more
        if self.layout == "HLD":
            return Form(functools.partial(build.attention, self.q, self.k, self.v, **options))
        arrays = [x.swapaxes(1, 2) for x in (self.q, self.k, self.v)]
        call = functools.partial(build.attention, *arrays, layout="LHD", **options)
        return Form(call, lambda result: result.swapaxes(1, 2))

    def both_passes(self, d_out: Array, build: ModuleType = fastattn, **more: Any) -> Call:
        """Return a call that gives the result, and the gradients of q, k, v and any bias."""
        options = self.options | more
        wrt = ["q", "k", "v", *["bias"] * ("bias" in options)]

        def call() -> tuple[Array, ...]:
            out, pullback = build.attention_vjp(self.q, self.k, self.v, **options)
            return out, *pullback(d_out, wrt)

        return call

    @property
    def causal(self) -> bool:
        return bool(self.options.get("causal"))

    @property
    def key_lengths(self) -> Array | None:
        """Each sequence's number of keys, if the batch is padded (always on the right)."""
        keep = self.options.get("key_mask")
        return self.options.get("kv_lengths") if keep is None else keep.sum(axis=1)

    @property
    def query_lengths(self) -> Array:
        return np.full(len(self.q), self.q.shape[2])

    def work(self, precision: str = "highest") -> Work:
        """Count four operations for each feature of each visible (query, key) pair."""
        (B, H, L, D), S = self.q.shape, self.k.shape[2]
        if self.key_lengths is not None:
            pairs = float(self.query_lengths @ self.key_lengths)
        elif "mask" in self.options or "window" in self.options:
            pairs = B * float((self.additive() == 0).sum())
        else:
            pairs = B * (L * S - self.causal * L * L / 2)
        unit = unit_of(self.q.dtype.name, precision)
        return Work(4 * H * D * pairs, self.k.nbytes + self.v.nbytes, unit)

    def additive(self) -> Array | None:
        """Return the options, but for `causal` and `softcap`, as one 4-D term of the scores."""
        options, L, S = self.options, self.q.shape[2], self.k.shape[2]
        i, j = np.arange(S - L, S)[:, None], np.arange(S)
        visible, terms = [], []
        if "mask" in options:
            visible.append(options["mask"])
        if "window" in options:
            visible.append((i - options["window"][0] <= j) & (j <= i + options["window"][1]))
        if self.key_lengths is not None:
            visible.append(j < self.key_lengths[:, None, None, None])
        if "bias" in options:
            terms.append(options["bias"])
        if "alibi_slopes" in options:
            terms.append(-options["alibi_slopes"][:, None, None] * np.abs(i - j))
        terms += [np.where(keep, np.float32(0), np.float32(-np.inf)) for keep in visible]
        if not terms:
            return None
        return placed(np.array(functools.reduce(np.add, terms), self.k.dtype, ndmin=4))

    def expected(self, b: int, h: int, i: int) -> Array:
        """Return one row of the result, by the float64 definition."""
        (B, H, L, _), (_, Hkv, S, _) = self.q.shape, self.k.shape
        axes = {
            "mask": ((B, H, L, S), (b, h, i)),
            "bias": ((B, H, L, S), (b, h, i)),
            "key_mask": ((B, S), b),
            "kv_lengths": ((B,), b),
            "alibi_slopes": ((B, H), (b, h)),
            "sinks": ((B, H), (b, h)),
        }
        options = {
            name: np.broadcast_to(value, axes[name][0])[axes[name][1]] if name in axes else value
            for name, value in self.options.items()
        }
        head = (b, h // (H // Hkv))
        q, k, v = self.q[b, h, i : i + 1], self.k[head], self.v[head]
        return reference.attention(q, k, v, q_offset=S - L + i, **options)[0]


@dataclass
class Packed(Problem):
    """Sequences that `attention_varlen` gets packed, and baselines padded to `kv_lengths`."""

    @property
    def query_lengths(self) -> Array:
        return self.options["kv_lengths"]

    def ours(self, build: ModuleType = fastattn, **more: Any) -> Form:
        real = np.arange(self.q.shape[2]) < self.query_lengths[:, None]
        arrays = [placed(x.swapaxes(1, 2)[real]) for x in (self.q, self.k, self.v)]
        starts = np.concatenate([[0], self.query_lengths.cumsum()])

        def pad(result: Array) -> Array:
            padded = np.zeros_like(self.q)
            padded.swapaxes(1, 2)[real] = result
            return padded

        return Form(functools.partial(build.attention_varlen, *arrays, starts, **more), pad)


class Shape(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    L: int
    S: int
    D: int
    causal: bool = False

    def problem(
        self,
        dtype: str = "float32",
        cache: str | None = None,
        layout: str = "HLD",
        offset: int = 0,
        **options: Any,
    ) -> Problem:
        """Draw standard normal arrays. `cache` is the type of K and V, where it is not `dtype`."""

        def draw(heads: int, length: int, name: str, seed: int) -> Array:
            x = normal(self.batch, heads, length, self.D, seed=seed)
            x = x.astype(dtype_named(name), copy=False)
            if layout == "HLD":
                return placed(x, offset)
            return placed(x.swapaxes(1, 2), offset).swapaxes(1, 2)

        q = draw(self.heads, self.L, dtype, 1)
        k, v = (draw(self.kv_heads, self.S, cache or dtype, seed) for seed in (2, 3))
        return Problem(q, k, v, {"causal": True, **options} if self.causal else options, layout)


LONG = {
    "bert": Shape(8, 12, 12, 512, 512, 64),
    "whisper": Shape(1, 8, 8, 1500, 1500, 64),
    "gpt2": Shape(1, 12, 12, 1024, 1024, 64, causal=True),
    "llama": Shape(1, 32, 8, 2048, 2048, 128, causal=True),
    "long": Shape(1, 2, 2, 16384, 16384, 64, causal=True),
}
SHORT = {"minilm": Shape(32, 12, 12, 128, 128, 32), "vit": Shape(8, 12, 12, 197, 197, 64)}
DECODE = {"dec-mha": Shape(1, 32, 32, 1, 4096, 128), "dec-gqa": Shape(1, 32, 8, 1, 16384, 128)}
OVERHEAD = {"dec-small": Shape(1, 12, 12, 1, 512, 64), "tiny": Shape(1, 4, 4, 16, 16, 32)}
WORKLOADS = LONG | SHORT | DECODE | OVERHEAD
