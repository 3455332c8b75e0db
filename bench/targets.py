"""The speed that fastattn aims for, with one thread and with all."""

from __future__ import annotations

from typing import NamedTuple

import fastattn

from .lib.problems import DECODE, HALVES, OVERHEAD


class Target(NamedTuple):
    share: float | None = None  # of the limit, at least
    lead: float | None = None  # over the fastest peer, at least
    over_torch: float | None = None  # at least
    relative: float | None = None  # our time over that of our own baseline call, at most


ENOUGH = 0.85  # a lead that would need more of the limit than this is met at this share
MEAN_LEAD = 1.45  # the geometric mean over all of FLOAT32
FLOAT32 = {
    "bert": Target(0.85, 1.2),
    "whisper": Target(0.85, 1.2),
    "gpt2": Target(0.80, 1.5),
    "llama": Target(0.85, 1.3),
    "long": Target(0.85, 1.2),
    "minilm": Target(0.70, 1.3),
    "vit": Target(0.70, 1.2),
    "dec-mha": Target(0.75, 1.0),
    "dec-gqa": Target(0.75, 3.0),
    "dec-small": Target(lead=1.1),
    "tiny": Target(lead=1.3, over_torch=2.0),
}
FLOAT64 = {"bert": Target(0.65, 1.2), "gpt2": Target(0.65, 1.2)}
BACKWARD = {"bert": Target(0.70, 1.15), "gpt2": Target(0.70, 1.4)}
LHD = Target(lead=1.0, relative=1.1)
HALF = Target(lead=1.1, relative=1.05)
BFLOAT16_DOT = Target(lead=1.1, relative=1 / 1.5)
HALF_CACHE = {
    "dec-mha": Target(lead=1.2, relative=1 / 1.4),
    "dec-gqa": Target(lead=3.0, relative=1 / 1.4),
}
DENSE_MASK = Target(lead=1.8, relative=1.15)
WINDOW = Target(lead=4.0, relative=0.11)
SCORE_OPTION = Target(lead=1.1, relative=1.2)
UNEVEN = Target(relative=1.15)  # for each operation, against bert
VARLEN_OVER_PADDING = UNEVEN._replace(lead=2.0)
NO_SLOWER = Target(relative=1.03)  # two timings of one call differ by about this much
ONE_CPU = Target(relative=2.0)
AFTER_NUMPY = Target(relative=1.4)
AFTER_TORCH = Target(relative=1.1)
OTHER_BUILD = Target(relative=1.02)  # against the last release
CLIFF = Target(over_torch=1.0, relative=1.3)  # an awkward call, against its plain form
AWKWARD_SIZE = Target(0.72)  # of heads, or of a short run of keys
SHORT_SEQUENCES = Target(0.55)
DOCUMENTS = Target(relative=1.15)  # against the same tokens as a batch
BLOCKS = Target(relative=0.13)  # a tenth of them, against no mask
NEIGHBORHOOD = Target(relative=3.5)  # 7 x 7, against a window of 49 keys
STRUCTURED_BIAS = Target(relative=1.15)
FLEX = Target(lead=1.5)
AWKWARD = Target(relative=1.3)  # a cliff that has no peer
MASK_SECONDS, MASK_BYTES = 0.1, 8e6  # to build one for 16,384 tokens
TEN_TIMES = 13  # the most by which ten times the kept tiles may multiply time or memory
SMALL_CALL = Target(over_torch=1 / 1.1)  # the PyTorch drop-in, where its overhead shows
SMALL_BACKWARD = Target(over_torch=1 / 1.3)
PATCH = Target(over_torch=1 / 1.03)  # no whole job is slower
JAX_LEADS = {"gpt2-jit": 4.0, "gpt2-grad": 4.0}  # Elsewhere, the target is to be no slower.
UNALIGNED = Target(relative=1.05)  # decoding on arrays that start 16 bytes past a cache line
CALLERS_PAGES = Target(relative=1.15)  # attention_paged, against plain arrays
DECODING = Target(0.75)  # with 5 to 20 rows for each KV head, or many sequences
NONE = Target()


def target_for(name: str, dtype: str, cache: str | None, layout: str) -> Target:
    """Return a workload's target. A relative one is against float32 in the "HLD" layout."""
    if (cache or dtype) in HALVES:
        if layout != "HLD" or name in OVERHEAD:
            return NONE
        if name in DECODE:
            return HALF_CACHE[name]
        if dtype == "bfloat16" and fastattn._core.selected() == "avx512-bf16":
            return BFLOAT16_DOT
        return HALF
    if layout != "HLD":
        return LHD if dtype == "float32" and name not in DECODE | OVERHEAD else NONE
    return FLOAT32[name] if dtype == "float32" else FLOAT64.get(name, NONE)


def memory_bytes(threads: int, mask_bytes: int) -> float:
    """Return what a call at L = S = 65,536 may take beyond its inputs and result."""
    return 8e6 + 1e6 * threads + 0.01 * mask_bytes


class Job(NamedTuple):
    """What a whole job in Transformers aims for, against the other call of its row."""

    lead: float | None = None  # at least
    bytes: float | None = None  # at most
    relative_bytes: float | None = None  # at most

    def most_bytes(self, theirs: int) -> float | None:
        return self.bytes or (self.relative_bytes and self.relative_bytes * theirs)


JOBS = {
    ("smollm2-step-4096", "fastattn"): Job(1.5),
    ("smollm2-step-4096-batch", "fastattn"): Job(2.1),
    ("smollm2-generate-batch", "fastattn"): Job(1.5),
    ("smollm2-prompt-8192", "fastattn_low"): Job(1.5),
    ("modernbert-8192", "fastattn"): Job(2.4),
    ("modernbert-8192", "fastattn_low"): Job(2.8),
    ("minilm-packed-16384", "fastattn"): Job(1 / 1.15, relative_bytes=1.15),
    ("t5-encoder-3072", "fastattn"): Job(1.8, bytes=0.15e9),  # half of its L x S bias
    ("sam-global-4096", "fastattn"): Job(1.5, bytes=0.2e9),
    ("smollm2-bfloat16-256", "float32"): Job(),
}


def job_target(row: str, implementation: str) -> Job:
    """Every job without a target of its own must be no slower."""
    return JOBS.get((row, implementation), Job(1.0))


# The lower precisions: their error at most, and their speed over our exact on the long workloads.
PRECISION_CEILINGS = {"high": 2e-3, "low": 4e-2}
PRECISION_GAINS = {"high": 1.5, "low": 2.3}
PRECISION_GAINS_WITH_VNNI = {"high": 1.6, "low": 2.6}
PRECISION_GAINS_WITHOUT_INT16 = {"high": 1.0, "low": 1.6}  # as on Zen 2
REAL_TENSORS = Target(relative=1.15)  # against standard normal ones


def precision_gains() -> dict[str, float]:
    if fastattn._core.selected().endswith(("vnni", "dot")):
        gains = PRECISION_GAINS_WITH_VNNI
    else:
        has_int16 = fastattn._core.integer_bits("high")
        gains = PRECISION_GAINS if has_int16 else PRECISION_GAINS_WITHOUT_INT16
    return {
        name: gain if fastattn._core.integer_bits(name) else 1.0 for name, gain in gains.items()
    }
