"""A Mask and the biases as objects: building, combining, storing, and refusing bad input."""

import copy
import pickle
import tracemalloc

import numpy as np
import pytest
from structures import KINDS, NEIGHBORHOODS, dense_neighborhood

from fastattn import GridBias, Mask, RelativeBias, _mask_builders


def assert_stands_for(mask, dense):
    assert mask.shape == dense.shape
    np.testing.assert_array_equal(mask.to_dense(), dense, strict=True)


@pytest.mark.parametrize("small_pieces", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_every_constructor_stands_for_its_array(kind, small_pieces, monkeypatch):
    if small_pieces:
        monkeypatch.setattr(_mask_builders, "PIECE_PAIRS", 250)
        monkeypatch.setattr(_mask_builders, "PIECE_RUNS", 50)
    rng = np.random.default_rng(small_pieces)
    for _ in range(12 if small_pieces else 60):
        L, S = rng.choice([0, 1, 2, 9, 20]), rng.choice([0, 1, 31, 32, 64, 65, 300, 700])
        mask, dense = kind(rng, 2, 3, int(L), int(S))
        assert_stands_for(mask, dense)
        assert_stands_for(pickle.loads(pickle.dumps(mask)), dense)


@pytest.mark.parametrize(("shape", "size", "dilation"), NEIGHBORHOODS)
def test_neighborhood(shape, size, dilation):
    mask, dense = (
        Mask.neighborhood(shape, size, dilation=dilation),
        dense_neighborhood(shape, size, dilation),
    )
    assert_stands_for(mask, dense)
    assert_stands_for(~copy.deepcopy(mask), ~dense)


def test_operators_broadcast_and_take_arrays():
    column, row = np.array([[True], [False]]), np.array([True, False, True])
    assert_stands_for(Mask.from_dense(column) | Mask.from_dense(row), column | row)
    assert_stands_for(row & Mask.from_dense(column), column & row)


def test_later_changes_to_the_arguments_do_not_reach_a_mask():
    ids = np.array([0, 0, 1])
    mask = Mask.documents(ids)
    before = mask.to_dense()
    ids[:] = 5
    mask.to_dense()[:] = False
    assert_stands_for(mask, before)
    with pytest.raises(AttributeError):
        mask.shape = (3, 3)


def test_extreme_integers():
    ends = np.array([[2**64 - 1]], np.uint64)
    assert Mask.from_runs([[-(2**63)]], ends, 3).to_dense().all()
    assert Mask.from_runs(np.int8([[1]]), np.int8([[100]]), 1000).to_dense().sum() == 99
    ids = np.array([2**62, 2**62 + 1], np.uint64)
    assert_stands_for(Mask.documents(ids, ids.astype(np.int64)), np.eye(2, dtype=bool)[None])


N = 16384
LARGE = {
    "documents": lambda: Mask.documents(np.arange(N) // 512),
    "interleaved documents": lambda: Mask.documents(np.arange(N) % 3),
    "blocks": lambda: Mask.from_blocks(
        np.random.default_rng(0).random((128, 128)) < 0.1, 128, N, N
    ),
    "neighborhood": lambda: Mask.neighborhood((128, 128), 7, dilation=2),
    "combined": lambda: Mask.neighborhood((128, 128), 7) | Mask.from_runs([[0]], [[4]], N),
    "rule": lambda: Mask.from_rule(lambda b, h, i, j: j <= i, 4096, 4096, batch=8, heads=8),
    "broadcast": lambda: Mask.from_dense(np.broadcast_to(np.arange(N) < 9, (64, N, N))),
}


@pytest.mark.parametrize("name", LARGE)
def test_memory_follows_the_runs(name):
    tracemalloc.start()
    try:
        mask = LARGE[name]()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8e6
    assert mask.nbytes < 1.5e6


def test_noise_takes_a_bit_a_pair():
    mask = Mask.from_dense(np.random.default_rng(0).random((512, 2048)) < 0.5)
    assert max(mask.nbytes, (~mask).nbytes) < 1.1 * 512 * 2048 / 8


def test_a_damaged_pickle_is_refused():
    load, (version, rows, words, shape) = Mask.from_runs([[0, 200]], [[9, 300]], 400).__reduce__()
    damaged = [
        (rows + np.int32([1, 0, 0]), words, shape),
        (rows + np.int32([-1, 0, 0]), words, shape),
        (rows + np.int32([0, 1, 0]), words, shape),
        (rows + np.int32([0, -9, 0]), words, shape),
        (rows + np.int32([0, 0, 101]), words, shape),
        (rows, words[::-1], shape),
        (rows, words[:-1], shape),
        (rows.astype(float), words, shape),
        (rows, words, (1, 299)),
        (rows, words, (400,)),
        (rows, None, shape),
    ]
    for parts in damaged:
        with pytest.raises(ValueError, match="damaged"):
            load(version, *parts)
    with pytest.raises(ValueError, match="format 2"):
        load(2, rows, words, shape)


@pytest.mark.parametrize(
    ("error", "words", "build"),
    [
        (TypeError, "from_dense", lambda: Mask([[True]])),
        (TypeError, "starts", lambda: Mask.from_runs([[0.5]], [[1]], 3)),
        (ValueError, "starts and ends", lambda: Mask.from_runs([0], [1], 3)),
        (ValueError, "starts and ends", lambda: Mask.from_runs([[0, 1]], [[1, 2, 3]], 3)),
        (ValueError, "S must", lambda: Mask.from_runs([[0]], [[1]], -1)),
        (ValueError, "S must", lambda: Mask.from_runs([[0]], [[1]], 2**31)),
        (TypeError, "S must", lambda: Mask.from_runs([[0]], [[1]], 3.0)),
        (TypeError, "blocks", lambda: Mask.from_blocks([[1]], 4, 4, 4)),
        (ValueError, "blocks", lambda: Mask.from_blocks([[True]], 4, 5, 4)),
        (ValueError, "block_size", lambda: Mask.from_blocks([[True]], 0, 4, 4)),
        (ValueError, "block_size", lambda: Mask.from_blocks([[True]], (4, 4, 4), 4, 4)),
        (TypeError, "rule", lambda: Mask.from_rule(3, 4, 4)),
        (TypeError, "rule", lambda: Mask.from_rule(lambda b, h, i, j: i - j, 4, 4)),
        (TypeError, "rule", lambda: Mask.from_rule(lambda b, h, i, j: None, 4, 4)),
        (ValueError, "rule", lambda: Mask.from_rule(lambda *_: np.ones(3, bool), 4, 4)),
        (ZeroDivisionError, "zero", lambda: Mask.from_rule(lambda *_: 1 / 0, 4, 4)),
        (TypeError, "array", lambda: Mask.from_dense(np.ones((2, 2)))),
        (ValueError, "array", lambda: Mask.from_dense(True)),
        (TypeError, "ids", lambda: Mask.documents([0.5])),
        (ValueError, "key_ids", lambda: Mask.documents(np.ones((2, 4), int), np.ones((3, 4), int))),
        (ValueError, "odd", lambda: Mask.neighborhood((8, 8), 4)),
        (ValueError, "size", lambda: Mask.neighborhood((8, 8), 3, dilation=3)),
        (ValueError, "dilation", lambda: Mask.neighborhood((8, 8), 3, dilation=(1, 1, 1))),
        (ValueError, "shape", lambda: Mask.neighborhood((2**20, 2**20), 3)),
        (ValueError, "broadcast", lambda: Mask.documents([0, 1]) & Mask.documents([0, 1, 2])),
        (TypeError, "truth", lambda: Mask.documents([0]) and Mask.documents([0])),
        (ValueError, "table", lambda: RelativeBias(np.zeros((2, 4)))),
        (TypeError, "table", lambda: RelativeBias(None)),
        (ValueError, "by_column", lambda: GridBias(np.zeros((2, 4)), 1.0)),
    ],
)
def test_bad_arguments(error, words, build):
    with pytest.raises(error, match=words):
        build()


def test_biases_hold_their_arrays_and_can_be_stored():
    a, b = np.arange(3.0), np.arange(4.0)
    assert RelativeBias(a).table is a
    loaded = pickle.loads(pickle.dumps(GridBias(a, b)))
    assert (loaded.by_row.tolist(), loaded.by_column.tolist()) == (a.tolist(), b.tolist())
    assert copy.deepcopy(RelativeBias(a)).table is not a
