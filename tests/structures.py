"""Masks and structured biases of every kind, each beside the array that it must stand for."""

import itertools

import numpy as np
from oracle import Dense, floor, sum_to
from support import F64, assert_within, each_target, normal

import fastattn
from fastattn import GridBias, Mask, RelativeBias, reference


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


def lookups(bias, B, H, L, S, offsets=None):
    """For each part of a bias: its array, and the column that each (..., H, L, S) pair reads."""
    j = np.broadcast_to(np.arange(S), (B, H, L, S))
    if isinstance(bias, GridBias):
        columns = bias.by_column.shape[-1]
        return [(bias.by_row, j // columns), (bias.by_column, j % columns)]
    n = bias.table.shape[-1] // 2
    p = (
        np.asarray(S - L if offsets is None else offsets)[..., None, None, None]
        + np.arange(L)[:, None]
    )
    return [(bias.table[..., None, :], np.clip(j - p, -n, n) + n)]


def spread(part, columns):
    rows = np.broadcast_to(part.astype(F64), columns.shape[:-1] + part.shape[-1:])
    return np.take_along_axis(rows, columns, -1)


def collect(by_pair, part, columns):
    """The adjoint of `spread`."""
    total = np.zeros(columns.shape[:-1] + part.shape[-1:])
    np.add.at(total, (*np.indices(columns.shape, sparse=True)[:-1], columns), by_pair)
    return sum_to(total, part.shape)


def as_arrays(options, B, H, L, S, offsets=None):
    """Return the options, with each structure replaced by its array."""
    arrays = dict(options)
    if isinstance(options.get("mask"), Mask):
        arrays["mask"] = options["mask"].to_dense()
    if isinstance(options.get("bias"), RelativeBias | GridBias):
        arrays["bias"] = sum(spread(*x) for x in lookups(options["bias"], B, H, L, S, offsets))
    return arrays


def check_structured(q, k, v, **options):
    """Hold results, weights and gradients to the dense call's error bounds, on every target."""
    (B, H, L, _), S = q.shape, k.shape[-2]
    offsets = options.get("q_offset", options.get("kv_lengths", S) - np.int64(L))
    dense = Dense(q, k, v, **as_arrays(options, B, H, L, S, offsets))
    np.testing.assert_allclose(reference.attention(q, k, v, **options), dense.out, atol=1e-5)
    d_out = normal(*dense.out.shape, dtype=dense.dtype, seed=6)
    for target in each_target():
        out, pullback = fastattn.attention_vjp(q, k, v, **options)
        for got in (out, fastattn.attention(q, k, v, **options)):
            assert_within(got, dense.out, dense.out_error(target), f"result on {target}")
        if "dropout" not in options:
            weights = fastattn.attention_weights(q, k, **options)
            assert_within(weights, dense.weights, dense.weights_error, f"weights on {target}")
        wanted = dense.gradients(d_out, target)
        for name, got in zip(wanted, pullback(d_out, wrt=tuple(wanted)), strict=True):
            cases = [(got, *wanted[name])]
            if name == "bias" and not isinstance(options["bias"], np.ndarray):
                parts = lookups(options["bias"], B, H, L, S, offsets)
                assert type(got) is type(options["bias"])
                cases = [
                    (array, *(collect(x, *part).reshape(array.shape) for x in wanted[name]))
                    for array, part in zip(got._parts(), parts, strict=True)
                ]
            for array, want, error in cases:
                assert_within(array, want, error + floor(dense.dtype), f"d{name} on {target}")
    return dense


def every_structure(rng, B, H, L, S, offsets=None):
    """Yield options with a random Mask of each kind and some bias, and the same as arrays."""
    grid = GridBias(normal(H, L, S // 10), normal(L, 10))
    biases = [{}, {"bias": RelativeBias(normal(H, 41))}, {"bias": grid}]
    for kind, bias in zip(KINDS, itertools.cycle(biases)):
        mask, kept = kind(rng, B, H, L, S)
        yield {"mask": mask, **bias}, {"mask": kept, **as_arrays(bias, B, H, L, S, offsets)}
