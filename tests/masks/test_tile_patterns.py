"""Masks, biases and padding that hide whole tiles, panels and pages, in both passes.

Independent random bools never do that, so they miss the code that skips and trims tiles.
"""

import numpy as np
import pytest
from structures import check_structured
from support import F32, F64, assert_within, check, each_target, normal

import fastattn
from fastattn import GridBias, Mask, RelativeBias

# The lengths of vectors, panels, pages and tiles, on one kernel set or another.
SCALES = (4, 8, 16, 24, 32, 48, 64, 96, 128, 192)


def length(rng):
    """One of the kernels' lengths, or one beside it."""
    return int(rng.choice(SCALES) + rng.choice([-1, 0, 0, 1]))


def stretches(rng, size):
    """Number the stretches into which `size` places are cut."""
    return np.searchsorted(
        np.cumsum([length(rng) for _ in range(size // 3 + 1)]), range(size), "right"
    )


def blocks(rng, L, S):
    rows, columns = stretches(rng, L), stretches(rng, S)
    kept = rng.random((rows[-1] + 1, columns[-1] + 1)) < rng.choice([0.2, 0.5, 0.8])
    return kept[rows[:, None], columns]


def stripes(rng, L, S):
    i, j = np.ogrid[:L, :S]
    along = [i + 0 * j, j + 0 * i, j - i][rng.integers(3)]
    return along // length(rng) % rng.integers(2, 4) == 0


def gaps(rng, L, S):
    """Every row keeps the first keys, and a few rows keep some after a long gap."""
    kept = np.zeros((L, S), bool)
    kept[:, : rng.choice([1, length(rng)])] = True
    rows = [slice(-1, None), slice(1), slice(rng.integers(L), None), slice(rng.integers(L))]
    kept[rows[rng.integers(4)], -rng.choice([1, length(rng)]) :] = True
    return kept


def staircase(rng, L, S):
    """Runs of rows whose keys end, and may also start, later and later; or earlier and earlier."""
    steps = stretches(rng, L)
    ends = np.sort(rng.integers(S + 1, size=steps[-1] + 1))[steps, None]
    kept = (np.arange(S) < ends) & (np.arange(S) >= ends - rng.choice([S, length(rng)]))
    return kept[:: rng.choice([1, -1]), :: rng.choice([1, -1])]


def pattern(rng, leading, L, S):
    """Bools that broadcast to ``(*leading, L, S)``."""

    def matrix():
        a, b = (rng.choice([blocks, stripes, gaps, staircase])(rng, L, S) for _ in range(2))
        return [a, a, a | b, a & b, a & ~b][rng.integers(5)]

    leading = [size if rng.random() < 0.4 else 1 for size in leading]
    return np.reshape([matrix() for _ in np.ndindex(*leading)], (*leading, L, S))


def draw_bias(rng, H, L, S, dtype):
    def numbers(kept):
        eighths = np.round(8 * rng.standard_normal(kept.shape)) / 8  # which add up exactly
        return np.where(kept, eighths, -np.inf).astype(dtype)

    kind = rng.integers(3)
    if kind == 0:
        return numbers(pattern(rng, (H,), L, S))
    if kind == 1:
        return RelativeBias(numbers(pattern(rng, (H,), 1, 2 * length(rng) + 1)[:, 0]))
    columns = rng.choice([n for n in range(1, S + 1) if S % n == 0])
    by_row = numbers(pattern(rng, (H,), L, S // columns))
    return GridBias(by_row, numbers(np.ones((H, L, columns), bool)))


def draw_options(rng, B, H, L, S):
    options = {"q_offset": int(rng.choice([0, S - L, length(rng)]))}
    if rng.random() < 0.8:
        options["mask"] = pattern(rng, (B, H), L, S)
    if rng.random() < 0.25:
        options["key_mask"] = pattern(rng, (B,), 1, S)[:, 0]
    if rng.random() < 0.25:
        options["kv_lengths"] = np.array([max(S - length(rng), 0) for _ in range(B)])
    if rng.random() < 0.2:
        options["causal"] = True
    if rng.random() < 0.15:
        options["window"] = length(rng), length(rng)
    return options


@pytest.mark.parametrize("seed", range(120))
def test_patterns(seed):
    rng = np.random.default_rng(seed)
    B, Hkv, group = rng.choice([1, 1, 2], 3)
    H, D, dtype = Hkv * group, rng.choice([4, 16]), F32 if seed % 4 else F64
    L = int(rng.choice([rng.integers(1, 18), length(rng), length(rng) + length(rng)]))
    S = sum(length(rng) for _ in range(rng.integers(2, 7)))
    q, k, v = (
        normal(B, *shape, D, dtype=dtype, seed=i)
        for i, shape in enumerate([(H, L), (Hkv, S), (Hkv, S)])
    )
    options = draw_options(rng, B, H, L, S)
    if "mask" in options and rng.random() < 0.4:
        options["mask"] = Mask.from_dense(options["mask"])
    if rng.random() < 0.4:
        options["bias"] = draw_bias(rng, H, L, S, dtype)
    dense = check_structured(q, k, v, **options)

    cache = fastattn.KVCache(B, Hkv, D, dtype=dtype)
    cache.append(k, v)
    real = np.arange(S) < np.reshape(options.pop("kv_lengths", S), (-1, 1))
    options = {"causal": False, **options, "key_mask": options.get("key_mask", True) & real}
    for target in each_target():
        got = cache.attend(q, **options)
        assert_within(got, dense.out, dense.out_error(target), f"pages on {target}")


def test_a_hidden_tile_beside_rows_that_end_early():
    mask = np.zeros((9, 193), bool)
    mask[:, 0] = mask[-1, -1] = True
    check(normal(9, 8), normal(193, 8), normal(193, 8, seed=1), mask=mask)
