"""The speed, memory and error that fastattn aims for, with one thread and with all."""

import fastattn

from .lib.problems import DECODE, HALVES, LONG, OVERHEAD, unit_of
from .lib.rows import Target


def goal(
    roofline: float = 0, speed_up: float = 0, over_torch: float = 0, relative: float = 0
) -> Target:
    """The least share of the roofline and speed-ups, and the most time over our plain call's."""
    bounds = {"roofline": roofline, "speed-up": speed_up, "speed-up: PyTorch": over_torch}
    return {name: x for name, x in (bounds | {"relative": relative}).items() if x}


# The kernels.
FLOAT32 = {
    "bert": goal(0.85, 1.2),
    "whisper": goal(0.85, 1.2),
    "gpt2": goal(0.80, 1.5),
    "llama": goal(0.85, 1.3),
    "long": goal(0.85, 1.2),
    "minilm": goal(0.70, 1.3),
    "vit": goal(0.70, 1.2),
    "dec-mha": goal(0.75, 1.0),
    "dec-gqa": goal(0.75, 3.0),
    "dec-small": goal(speed_up=1.1),
    "tiny": goal(speed_up=1.3, over_torch=2.0),
}
MEAN = goal(speed_up=1.45)  # geometric, over all of those
FLOAT64 = {"bert": goal(0.65, 1.2), "gpt2": goal(0.65, 1.2)}
BACKWARD = {"bert": goal(0.70, 1.15), "gpt2": goal(0.70, 1.4)}
LHD = goal(speed_up=1.0, relative=1.1)
HALF = goal(speed_up=1.1, relative=1.05)
HALF_CACHE = {
    "dec-mha": goal(speed_up=1.2, relative=1 / 1.4),
    "dec-gqa": goal(speed_up=3.0, relative=1 / 1.4),
}
AWKWARD_SIZE = goal(0.72)  # of heads, or of a short run of keys
SHORT_SEQUENCES = goal(0.55)
NOISE = 1.03  # two timings of one call differ by about this much
NO_SLOWER = goal(relative=NOISE)
AHEAD = goal(speed_up=1.0)
LEVEL = goal(speed_up=1 / NOISE)
OTHER_BUILD = goal(relative=1.02)  # against the last release


def of_bfloat16(name: str, backward: bool = False) -> Target:
    """Return a long workload's target on the unit at hand, if that has one, against float32."""
    unit = unit_of("bfloat16")
    if unit == "bfloat16-tiles":
        return goal(speed_up=1.2, relative=0.35 if backward else 0.25)
    if unit == "bfloat16-dot" and backward:
        return goal(relative=0.65)
    if unit == "bfloat16-dot":
        return goal(speed_up=1.5 if LONG[name].causal else 1.15, relative=0.55)
    return {}


def of_bfloat16_decoding() -> Target:
    """With 16 rows or more for each KV head."""
    return {"roofline: bandwidth": 0.75} if unit_of("bfloat16") == "bfloat16-tiles" else {}


def of_workload(name: str, dtype: str, cache: str | None, layout: str) -> Target:
    """Return a workload's target. A relative one is against float32 in the "HLD" layout."""
    if (cache or dtype) in HALVES:
        if layout != "HLD" or name in OVERHEAD:
            return {}
        if name in DECODE:
            return HALF_CACHE[name]
        return (dtype == "bfloat16" and name in LONG and of_bfloat16(name)) or HALF
    if layout != "HLD":
        return LHD if dtype == "float32" and name not in DECODE | OVERHEAD else {}
    return FLOAT32[name] if dtype == "float32" else FLOAT64.get(name, {})


# The lower precisions and the integer caches.
MOST_ERROR = {"high": 2e-3, "low": 4e-2, "int8": 1.2e-2, "int4": 0.18}
MOST_KL = {"high": 2e-5, "int8": 1.5e-4, "int4": 3e-2}
LOW_OVER_BFLOAT16 = 1.5  # in KL
REAL_TENSORS = goal(relative=1.15)  # against standard normal ones


def least_gain(precision: str) -> float:
    """Return a precision's speed over our exact kernels', on the long workloads in float32."""
    unit = unit_of("float32", precision)
    if unit == "float32":
        return 1
    if unit == "bfloat16-tiles":
        return {"high": 1 / 0.4, "low": 1 / 0.3}[precision]
    if fastattn._core.selected() not in ("avx2", "avx512", "neon"):  # which lack dot products
        return {"high": 1.6, "low": 2.6}[precision]
    has_int16 = unit_of("float32", "high") == "int16"  # Zen 2 has not
    return {"high": 1.5, "low": 2.3 if has_int16 else 1.6}[precision]


# Options, masks and awkward calls, each against its plain form.
DENSE_MASK = goal(speed_up=1.8, relative=1.15)
WINDOW = goal(speed_up=4.0, relative=0.11)
SCORE_OPTION = goal(speed_up=1.1, relative=1.2)
UNEVEN = goal(relative=1.15)  # for each operation, against bert
VARLEN_OVER_PADDING = goal(speed_up=2.0, relative=1.15)
AWKWARD = goal(relative=1.3)
AHEAD_OF_TORCH = goal(over_torch=1.0)
CLIFF = {**AWKWARD, **AHEAD_OF_TORCH}
MASKS = {
    "documents": goal(relative=1.15),  # against the same tokens as a batch
    "blocks": goal(relative=0.13),  # a tenth of them, against no mask
    "neighborhood": goal(relative=3.5),  # 7 x 7, against a window of 49 keys
}
STRUCTURED_BIAS = goal(relative=1.15)
FLEX = goal(speed_up=1.5)
# A score_mod: its time over that of the same call without one, or with the option that it equals.
SAME_AS_OPTION = {"relative: option": 1.05}
ARITHMETIC, TRANSCENDENTAL, GATHERS = (goal(relative=x) for x in (1.25, 1.5, 2.0))
TRACING = {"time: tracing": 3e-4}  # ten operations
BUILDING_A_MASK = {"time: build": 0.1, "memory: build": 8e6}  # for 16,384 tokens
TEN_TIMES = 13  # the most by which ten times the kept tiles may multiply time or memory
UNALIGNED = goal(relative=1.05)  # decoding on arrays that start 16 bytes past a cache line
CALLERS_PAGES = goal(relative=1.15)  # attention_paged, against plain arrays
DECODING = goal(0.75)  # with 5 to 20 rows for each KV head, or many sequences

# Each type of KVCache, against plain arrays for float32, int8 for int4, and otherwise float32.
_ANY_CACHE = {"float32": {"gain": 0.95}, "int4": {"gain": 1.0}}
CACHES = {
    "dec-mha": _ANY_CACHE | {"int8": {"gain": 2.8, "speed-up": 1.5}},
    "dec-gqa": _ANY_CACHE
    | {"float16": {"gain": 1.7}, "bfloat16": {"gain": 1.7}, "int8": {"gain": 2.3, "speed-up": 1.5}},
}
SHARED_PROMPT = {"gain": 1.8}
REORDER = {"gain": 10.0}  # over attend


def memory(threads: int, mask_bytes: int) -> Target:
    """Return what a call at L = S = 65,536 may take beyond its inputs and result."""
    return {"memory": 8e6 + 1e6 * threads + 0.01 * mask_bytes}


# Threads.
ONE_CPU = goal(relative=2.0)
AFTER_NUMPY = goal(relative=1.4)
AFTER_TORCH = goal(relative=1.1)
RING = goal(relative=1.2)

# Jobs.
SMALL_CALL = goal(speed_up=1 / 1.1)  # the PyTorch drop-in, where its overhead shows
JAX = {"gpt2-jit": goal(speed_up=4.0), "gpt2-grad": goal(speed_up=4.0)}
ADDITIVE = goal(speed_up=5.0)
EVERYDAY: dict[str, Target] = {
    "embed": {"speed-up": 4.0, "speed-up: sorted": 1.0},
    "rerank": goal(speed_up=2.7),
    "train": goal(speed_up=2.5),
    "corpus": goal(speed_up=1.2),
    "deberta-512": goal(speed_up=1.5),
    "deberta-2048": {"speed-up": 3.5, "memory": 4 * 12 * 2048**2},  # under one layer's scores
    "query": AHEAD,
}
#: By row and implementation. Every other job in Transformers must be `AHEAD`.
JOBS: dict[str, Target] = {
    "smollm2-step-4096 fastattn": goal(speed_up=1.5),
    "smollm2-step-4096-batch fastattn": goal(speed_up=2.1),
    "smollm2-generate-batch fastattn": goal(speed_up=1.5),
    "smollm2-prompt-8192 fastattn_low": goal(speed_up=1.5),
    "modernbert-8192 fastattn": goal(speed_up=2.4),
    "modernbert-8192 fastattn_low": goal(speed_up=2.8),
    "minilm-packed-16384 fastattn": {"speed-up": 1 / 1.15, "relative: memory": 1.15},
    "t5-encoder-3072 fastattn": {"speed-up": 1.8, "memory": 0.15e9},  # half of its L x S bias
    "sam-global-4096 fastattn": {"speed-up": 1.5, "memory": 0.2e9},
    "smollm2-bfloat16-256 float32": {},
    "smollm2-forward-4096 fastattn": goal(speed_up=1.15),
    "smollm2-token-4096 fastattn": goal(speed_up=1.08),
    "minilm-control-16 sdpa": {},
}
