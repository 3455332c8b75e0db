"""One KVCache among threads, signal handlers and forks."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from children import isolated, posix_only
from support import F32

import fastattn


class Meanwhile:
    """Tokens that call a function while an append reads them."""

    def __init__(self, tokens, function):
        self.tokens, self.function = tokens, function

    def __array__(self, dtype=None, copy=None):
        self.function()
        return self.tokens


def tokens(number, count=1):
    return np.full((1, 1, count, 8), number, F32)


@pytest.mark.parametrize("count", [1, 50])
def test_threads_that_append_and_reorder_lose_nothing(count):
    cache, ready = fastattn.KVCache(1, 1, 8), threading.Barrier(3)

    def work(number):
        ready.wait()
        for step in range(200):
            cache.append(tokens(1000 * number + step, count), tokens(number, count))
            cache.reorder([0])
            assert np.isfinite(cache.attend(tokens(0), causal=False)).all()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    k, v = (x[0, 0, :, 0] for x in cache.read())
    for number in range(3):
        assert k[v == number].tolist() == np.repeat(1000 * number + np.arange(200), count).tolist()


@pytest.mark.parametrize(
    ("change", "lengths"),
    [
        (lambda cache: cache.append(tokens(3), tokens(3)), [7]),
        (lambda cache: cache.truncate(2), [2]),
        (lambda cache: cache.reorder([0, 0]), [6, 6]),
    ],
)
def test_a_change_waits_for_an_append(change, lengths):
    cache = fastattn.KVCache(1, 1, 8)
    cache.append(tokens(1, 5), tokens(1, 5))
    other = threading.Thread(target=change, args=(cache,))
    cache.append(Meanwhile(tokens(2), lambda: (other.start(), other.join(0.02))), tokens(2))
    other.join()
    assert cache.lengths.tolist() == lengths


def test_a_change_from_within_a_change_is_refused():
    cache = fastattn.KVCache(1, 1, 8)

    def as_a_signal_handler_might():
        with pytest.raises(RuntimeError, match="from within"):
            cache.append(tokens(2), tokens(2))

    cache.append(Meanwhile(tokens(1), as_a_signal_handler_might), tokens(1))
    cache.append(tokens(3), tokens(3))
    assert cache.read()[0][0, 0, :, 0].tolist() == [1, 3]


@posix_only
@isolated
def test_a_fork_while_another_thread_appends():
    from system.workloads import in_a_fork

    cache, inside, forked = fastattn.KVCache(1, 1, 8), threading.Event(), threading.Event()
    slow = Meanwhile(tokens(1), lambda: (inside.set(), forked.wait()))
    other = threading.Thread(target=cache.append, args=(slow, tokens(1)))
    other.start()
    inside.wait()

    def in_the_child():
        cache.append(tokens(2), tokens(2))
        assert cache.read()[0][0, 0, :, 0].tolist() == [2]

    try:
        in_a_fork(in_the_child)
    finally:
        forked.set()
        other.join()


@posix_only
@isolated
def test_ctrl_c_while_waiting_for_another_threads_append():
    cache, inside, go_on = fastattn.KVCache(1, 1, 8), threading.Event(), threading.Event()
    slow = Meanwhile(tokens(1), lambda: (inside.set(), go_on.wait()))
    other = threading.Thread(target=cache.append, args=(slow, tokens(1)))
    other.start()
    inside.wait()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        cache.append(tokens(2), tokens(2))
    go_on.set()
    other.join()
    cache.append(tokens(3), tokens(3))
    assert cache.read()[0][0, 0, :, 0].tolist() == [1, 3]
