"""Random masks of every kind, each beside the array that it must stand for."""

import itertools

import numpy as np

from fastattn import Mask


def leading_axes(rng, full):
    """Some trailing axes of `full`, a few of them shrunk to 1."""
    return tuple(n if rng.random() < 0.6 else 1 for n in full[rng.integers(len(full) + 1) :])


def runs(rng, B, H, L, S):
    shape = (*leading_axes(rng, (B, H)), L, rng.integers(6))
    starts = rng.integers(-5, S + 5, shape)
    ends = starts + rng.integers(-2, rng.choice([4, 40, S + 4]), shape)
    j = np.arange(S)
    dense = ((starts[..., None] <= j) & (j < ends[..., None])).any(axis=-2)
    return Mask.from_runs(starts, ends, S), dense


def blocks(rng, B, H, L, S):
    a, b = (int(rng.choice([1, 3, 16, 50, 128])) for _ in range(2))
    kept = rng.random((*leading_axes(rng, (B, H)), -(-L // a), -(-S // b))) < rng.random()
    dense = kept[..., np.arange(L)[:, None] // a, np.arange(S) // b]
    return Mask.from_blocks(kept, (a, b), L, S), dense


def rule(rng, B, H, L, S):
    n = rng.integers(1, 150)
    keeps = [
        lambda b, h, i, j: (abs(i - j) < n) | (j < 3),
        lambda b, h, i, j: (i + h - j) % n == 0,
        lambda b, h, i, j: (j <= i + b) & ((j // n + h) % 2 == 0),
        lambda b, h, i, j: j > n,
    ][rng.integers(4)]
    dense = np.broadcast_to(keeps(*np.ix_(*map(np.arange, (B, H, L, S)))), (B, H, L, S))
    return Mask.from_rule(keeps, L, S, batch=B, heads=H), dense


def dense(rng, B, H, L, S):
    tail = [(L, S), (L, S), (L, S), (1, S), (L, 1)][rng.integers(5)]
    kept = rng.random(leading_axes(rng, (B, H)) + tail) < rng.choice([0.002, 0.03, 0.5, 0.99])
    return Mask.from_dense(kept), kept


def documents(rng, B, H, L, S):
    ids, key_ids = (rng.integers(-2, 4, (*leading_axes(rng, (B,)), n)) for n in (L, S))
    if rng.random() < 0.6:
        ids, key_ids = np.sort(ids), np.sort(key_ids)
    kept = ids[..., None, :, None] == key_ids[..., None, None, :]
    return Mask.documents(ids, key_ids), kept


def combined(rng, *shape):
    (a, x), (b, y) = (KINDS[i](rng, *shape) for i in rng.integers(len(KINDS) - 1, size=2))
    return [(a & b, x & y), (a | b, x | y), (a & ~b, x & ~y), (~a, ~x)][rng.integers(4)]


KINDS = [runs, blocks, rule, dense, documents, combined]


def dense_neighborhood(shape, sizes, dilations):
    """On each axis, the nearest positions among those a whole number of steps away."""
    kept = np.ones((1, 1), bool)
    for length, size, step in zip(shape, sizes, dilations, strict=True):
        near = np.zeros((length, length), bool)
        for i in range(length):
            near[i, sorted(range(i % step, length, step), key=lambda j: abs(j - i))[:size]] = True
        kept = np.kron(kept, near)
    return kept


NEIGHBORHOODS = [
    ((200,), (7,), (1,)),
    ((50,), (5,), (9,)),
    ((5, 5), (5, 5), (1, 1)),
    ((4, 130), (3, 7), (1, 1)),
    ((4, 5, 11), (3, 1, 3), (1, 2, 3)),
    *(((13, 17), (3, 5), steps) for steps in itertools.product((1, 3), repeat=2)),
]
