"""Masks and structured biases beyond `attention`: caches, pages and precisions."""

import numpy as np
import pytest
from structures import every_structure
from support import assert_same, inputs

import fastattn
from fastattn import Mask

CLOSE = {"atol": 2e-5, "rtol": 1e-5}


@pytest.mark.parametrize("L", [1, 3, 70])
@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "int4"])
@pytest.mark.parametrize("sliding_window", [None, 300])
def test_a_cache(dtype, L, sliding_window):
    q, k, v = inputs(H=4, Hkv=2, L=L, S=700, D=16)
    cache = fastattn.KVCache(2, 2, 16, dtype=dtype, sliding_window=sliding_window)
    cache.append(k[:, :, :-L], v[:, :, :-L], lengths=[700 - L, 400])
    cache.append(k[:, :, -L:], v[:, :, -L:])
    # Integer pages round the weights by each tile's largest, and a Mask moves the tiles' edges.
    # That may take a quarter of the error that the type is allowed.
    allowed = {"int8": 1.2e-2 / 4, "int4": 0.18 / 4}.get(dtype, 1e-6)
    for given, plain in every_structure(np.random.default_rng(L), 2, 4, L, 700, cache.lengths - L):
        got, want = cache.attend(q, **given), cache.attend(q, **plain)
        assert np.linalg.norm(got - want) <= allowed * np.linalg.norm(want)


@pytest.mark.parametrize("L", [1, 70])
@pytest.mark.parametrize("page", [1, 20])
def test_a_callers_pages(page, L):
    q, k, v = inputs(H=4, Hkv=2, L=L, S=420, D=16)
    pages = [x.reshape(2, 2, -1, page, 16).swapaxes(1, 2).reshape(-1, 2, page, 16) for x in (k, v)]
    table, lengths = np.arange(len(pages[0])).reshape(2, -1), np.array([420, 333])
    for given, plain in every_structure(np.random.default_rng(L), 2, 4, L, 420, lengths - L):
        got = fastattn.attention_paged(q, *pages, table, lengths, **given)
        want = fastattn.attention(q, k, v, kv_lengths=lengths, q_offset=lengths - L, **plain)
        np.testing.assert_allclose(got, want, **CLOSE)


@pytest.mark.parametrize(("precision", "ceiling"), [("high", 2e-3), ("low", 4e-2)])
def test_a_lower_precision(precision, ceiling, target):
    q, k, v = inputs(batch=(1,), H=2, L=300, S=900, D=64)
    for given, plain in every_structure(np.random.default_rng(0), 1, 2, 300, 900):
        got = fastattn.attention(q, k, v, precision=precision, **given)
        want = fastattn.attention(q, k, v, **plain)
        assert np.linalg.norm(got - want) <= ceiling * np.linalg.norm(want)


@pytest.mark.parametrize("precision", ["high", "low"])
@pytest.mark.parametrize("poison", [np.nan, 1e4])
def test_at_a_lower_precision_hidden_keys_change_no_bit(precision, poison, target):
    q, k, v = inputs(batch=(1,), H=1, L=600, S=1100, D=64)
    ids, key_ids = np.arange(600) // 300, np.arange(1100) // 530
    hidden = (key_ids != 0) | (np.arange(1100) % 400 == 399)
    options = {
        "mask": Mask.documents(ids, key_ids) & ~(hidden & (key_ids == 0)),
        "precision": precision,
    }
    clean = fastattn.attention(q, k, v, **options)
    k[..., hidden, :] = v[..., hidden, :] = poison
    assert_same(fastattn.attention(q, k, v, **options)[..., :300, :], clean[..., :300, :])
