"""A pickle holds the tokens and nothing else, and a damaged one is refused."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_same, normal

from fastattn import KVCache
from fastattn._cache import _Contents
from fastattn._cache_pickle import SavedPage

every_type = pytest.mark.parametrize(
    "dtype", ["float32", "float16", "bfloat16", "float64", "int8", "int4"]
)


def busy(dtype, **keywords):
    """Return forks, some of which end inside a page that another fills."""
    cache = KVCache(1, 2, 5, value_dim=3, dtype=dtype, **keywords)
    cache.append(normal(1, 2, 300, 5), normal(1, 2, 300, 3))
    cache.reorder([0, 0, 0, 0])
    cache.truncate([300, 100, 290, 0])
    cache.append(normal(4, 2, 2, 5), normal(4, 2, 2, 3), [2, 0, 1, 0])
    return cache


def seen(cache):
    q = normal(len(cache.lengths), 4, 2, 5)
    return [cache.lengths, np.array([cache.nbytes]), *cache.read(), cache.attend(q)]


def restored(saved):
    cache = object.__new__(KVCache)
    cache.__setstate__({"_contents": saved})
    return cache


@every_type
@pytest.mark.parametrize("window", [None, 30])
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_a_pickle_is_the_same_cache(dtype, window, protocol):
    cache = busy(dtype, sliding_window=window)
    other = pickle.loads(pickle.dumps(cache, protocol))
    assert (other.dtype, other.sliding_window) == (dtype, window)
    assert_same(seen(other), seen(cache))
    for each in (cache, other):
        each.append(normal(4, 2, 2, 5), normal(4, 2, 2, 3))
    assert_same(seen(other), seen(cache))


@every_type
def test_read_only_buffers_are_copied(dtype):
    cache, buffers = busy(dtype), []
    data = pickle.dumps(cache, 5, buffer_callback=buffers.append)
    frozen = [bytes(buffer) for buffer in buffers]
    other = pickle.loads(data, buffers=frozen)
    for each in (cache, other):
        each.append(normal(4, 2, 2, 5), normal(4, 2, 2, 3))
    assert_same(seen(other), seen(cache))
    assert frozen and frozen == [bytes(buffer) for buffer in buffers]


def test_a_pickle_holds_only_the_tokens():
    x, caches = normal(1, 2, 40, 64), [KVCache(1, 2, 64, capacity=8192), KVCache(1, 2, 64)]
    caches[0].append(x, x)
    caches[1].append(x[:, :, :4], x[:, :, :4])
    for cache in caches:
        cache.truncate(4)
    assert pickle.dumps(caches[0]) == pickle.dumps(caches[1])
    assert len(pickle.dumps(caches[0])) < 2 * x[:, :, :4].nbytes + 600


@pytest.mark.parametrize("dtype", ["int8", "int4"])
def test_a_pickle_holds_no_code_of_a_dropped_token(dtype):
    k, v, pickles = normal(1, 2, 200, 9), normal(1, 2, 200, 7), []
    order = np.r_[:37, 63:36:-1, 64:200]  # which keeps the range of each feature
    for keys, values in [(k, v), (k[:, :, order], np.where(order[:, None] < 37, v, 3 * v))]:
        cache = KVCache(1, 2, 9, value_dim=7, dtype=dtype)
        cache.append(keys, values)
        cache.truncate(37)
        pickles.append(pickle.dumps(cache))
    assert pickles[0] == pickles[1]


def test_shared_pages_are_saved_once():
    cache = KVCache(1, 2, 64)
    cache.append(*normal(2, 1, 2, 500, 64))
    alone = len(pickle.dumps(cache))
    forks = copy.copy(cache)
    forks.reorder([0] * 8)
    data = pickle.dumps([cache, forks])
    assert len(data) < 1.01 * alone
    first, second = pickle.loads(data)
    assert first.nbytes == second.nbytes == cache.nbytes
    first.append(*normal(2, 1, 2, 3, 64))
    second.append(*normal(2, 8, 2, 3, 64))
    assert_same(first.read()[0][:, :, 500:], normal(2, 1, 2, 3, 64)[0])


class Labelled(KVCache):
    pass


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_subclass_keeps_its_attributes(clone):
    cache = Labelled(1, 1, 4)
    cache.labels = ["a"]
    other = clone(cache)
    assert (type(other), other.labels) == (Labelled, ["a"])
    assert (other.labels is cache.labels) == (clone is copy.copy)


def page(*saved):
    result = object.__new__(SavedPage)
    result.__setstate__(saved)
    return result


def first_page(saved, *state):
    saved["pages"][0][0] = page(*state)


DAMAGE = {
    "no format": lambda s: s.pop("format"),
    "no pages": lambda s: s.pop("pages"),
    "more heads": lambda s: s.update(kv_heads=3),
    "wider keys": lambda s: s.update(head_dim=600),
    "another type": lambda s: s.update(dtype="float64"),
    "no type": lambda s: s.update(dtype="object"),
    "a negative window": lambda s: s.update(sliding_window=-1),
    "too long for its pages": lambda s: s.update(lengths=[999, 100, 291, 0], appended=999),
    "too long for a page": lambda s: s.update(lengths=[303, 100, 291, 0], appended=3),
    "too short": lambda s: s.update(lengths=[2, 100, 291, 0], starts=[0, 100, 290, 0]),
    "a negative length": lambda s: s.update(
        lengths=[302, 100, 291, -1], starts=[300, 100, 290, -1]
    ),
    "a huge length": lambda s: s.update(lengths=[302, 100, 291, 2**70]),
    "a start past the end": lambda s: s.update(starts=[303, 100, 290, 0]),
    "a longer last append": lambda s: s.update(appended=1),
    "a negative last append": lambda s: s.update(appended=-2),
    "fewer sequences": lambda s: s["pages"].pop(),
    "a missing page": lambda s: s["pages"][0].pop(0),
    "not a page": lambda s: s["pages"][0].__setitem__(0, None),
    "a page of no tokens": lambda s: first_page(s, False, 0, np.zeros(0, np.uint8)),
    "a page of too many": lambda s: first_page(s, False, 65, np.zeros(65 * 64, np.uint8)),
    "a short page": lambda s: first_page(s, False, 64, np.zeros(64, np.uint8)),
    "a partial page first": lambda s: first_page(s, False, 1, np.zeros(64, np.uint8)),
    "a float page first": lambda s: first_page(s, False, 64, np.zeros(64 * 64, np.uint8)),
    "a broadcast page": lambda s: first_page(s, False, 64, np.broadcast_to(np.uint8(0), 64 * 64)),
    "another cache's page": lambda s: s["pages"][0].__setitem__(
        0, busy("int4").__getstate__()["_contents"]["pages"][0][0]
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_pickle_is_refused(damage):
    saved = copy.deepcopy(busy("int8").__getstate__()["_contents"])
    assert_same(seen(restored(copy.deepcopy(saved))), seen(busy("int8")))
    DAMAGE[damage](saved)
    with pytest.raises(ValueError, match="damaged"):
        restored(saved)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        restored({"format": 3})


@pytest.mark.parametrize(
    "damage",
    [{"lengths": np.array([9, 2])}, {"starts": np.array([0, 3])}, {"values": normal(2, 1, 2, 4)}],
)
def test_a_damaged_pickle_of_format_1_is_refused(damage):
    x, lengths = normal(2, 1, 8, 4), np.array([3, 2])
    saved = _Contents(x, x, lengths, 3, 3, np.zeros(2, np.int64), lengths)
    assert restored(saved).lengths.tolist() == [3, 2]
    with pytest.raises(ValueError, match="damaged"):
        restored(saved._replace(**damage))
