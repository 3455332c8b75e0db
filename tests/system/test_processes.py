"""Living in someone else's process: forks, threads, signals and floating-point state."""

import ctypes
import itertools
import os
import platform
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from children import glibc_only, isolated, linux_only, posix_only, status
from support import (
    OPTIONS,
    PATHS,
    TYPES,
    assert_same,
    each_target,
    everything,
    inputs,
    normal,
    options_for,
)
from workloads import (
    check_fork_in_a_handler,
    endless,
    forbid_threads,
    in_a_fork,
    shared_problems,
    shared_work,
    start_daemon,
)

import fastattn


@posix_only
@isolated
def test_a_fork_after_a_call():
    want = shared_work(3)

    def again():
        assert_same(shared_work(3), want)

    in_a_fork(lambda: (again(), in_a_fork(again)))
    again()


@posix_only
@isolated
def test_a_fork_while_another_thread_is_inside_a_call():
    want, done = shared_work(1), threading.Event()

    def keep_calling():
        while not done.is_set():
            assert_same(shared_work(3), want)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_calling)
        try:
            for _ in range(8):
                in_a_fork(lambda: assert_same(shared_work(3), want))
        finally:
            done.set()
        busy.result()


@posix_only
@pytest.mark.parametrize("kind", ["forward", "backward"])
@isolated
def test_a_fork_in_a_signal_handler_during_a_call(kind):
    def make_call(tokens):
        x = normal(tokens, 64)
        if kind == "forward":
            return lambda: fastattn.attention(x, x, x, threads=2)
        pullback = fastattn.attention_vjp(x, x, x, threads=2)[1]
        return lambda: pullback(x)

    check_fork_in_a_handler(make_call)


def test_eight_callers_at_once(target):
    want, ready = shared_work(1), threading.Barrier(8)

    def call(threads):
        ready.wait()
        return shared_work(threads)

    with ThreadPoolExecutor(8) as pool:
        for got in pool.map(call, [*range(1, 9)] * 2):
            assert_same(got, want)


@linux_only
@isolated
def test_threads_start_when_needed_and_sleep_when_idle():
    alone, affinity = status("Threads"), os.sched_getaffinity(0)
    shared_work(1)
    fastattn.attention(*inputs(L=4, S=4), threads=8)
    assert status("Threads") == alone
    fastattn.set_num_threads(3)
    shared_work(None)
    assert status("Threads") == alone + 2
    assert os.sched_getaffinity(0) == affinity

    time.sleep(0.05)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.01


@linux_only
@isolated
def test_one_allowed_cpu():
    want, only = shared_work(1), {min(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, only)
    assert_same(shared_work(8), want)
    assert all(os.sched_getaffinity(int(task)) == only for task in os.listdir("/proc/self/task"))


@glibc_only
@isolated
def test_threads_cannot_be_created():
    forbid_threads()
    alone = status("Threads")
    assert_same(shared_work(4), shared_work(1))
    assert status("Threads") == alone


def press_ctrl_c():
    if os.name == "posix":
        os.kill(os.getpid(), signal.SIGINT)
    else:  # Windows, too, runs the handler on a thread of its own
        signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("threads", [1, 2])
@isolated
def test_ctrl_c(threads):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    want, pressed = shared_work(threads), []

    def press_soon():
        spent = time.process_time()
        while time.process_time() < spent + 0.02:
            time.sleep(0.002)
        pressed.append(time.process_time())
        press_ctrl_c()

    kinds = ["many", "few", "one query", "dense mask", "weights", "additive", "packed", "backward"]
    for kind in [*kinds, "interleaved", "interleaved backward"]:
        call, finger = endless(kind, threads), threading.Thread(target=press_soon)
        with pytest.raises(KeyboardInterrupt):
            finger.start()
            call()
        # CPU time, which a busy machine does not stretch.
        delay = (time.process_time() - pressed[-1]) / threads
        assert delay < 0.3, f"{kind}: {delay:.2f} s"
        finger.join()
        assert_same(shared_work(threads), want)


@posix_only
@isolated
def test_a_signal_handler_may_return_and_may_call_attention():
    want, results = shared_work(1), []

    def handle(*_):
        results.append(shared_work(2))
        if len(results) == 2:
            raise TimeoutError
        signal.setitimer(signal.ITIMER_PROF, 0.01)

    call = endless("many", 2)
    signal.signal(signal.SIGPROF, handle)
    with pytest.raises(TimeoutError):
        signal.setitimer(signal.ITIMER_PROF, 0.01)
        call()
    for got in results:
        assert_same(got, want)


@isolated
def test_exit_while_daemon_threads_are_inside_calls():
    """That the main thread gets to its end also shows that the calls release the GIL."""
    arrays = shared_problems()[0]  # here, because a daemon must not die holding the import lock
    held = threading.Lock()
    held.acquire()

    def keep_calling():
        while True:
            fastattn.attention(*arrays, threads=2)

    class SlowExit:
        def __del__(self):
            held.acquire(timeout=0.2)  # on Windows, time.sleep no longer works by then

    for call in (endless("many", 2), endless("backward", 2), keep_calling):
        start_daemon(call)
    # Holds the interpreter in its shutdown for long enough that the calls notice.
    fastattn._slow_exit = SlowExit()


@isolated
def test_a_thread_with_a_small_stack():
    def work():
        for dtype, path in itertools.product(TYPES, ["many", "few"]):
            q, k, v = inputs(path, dtype, batch=(1,), D=1024)
            options = options_for(OPTIONS, q, k)
            for _ in each_target():
                yield from everything(q, k, v, threads=1, **options)
                yield fastattn.attention_weights(q, k, causal=True, threads=1)
        yield from shared_work(2)

    threading.stack_size(256 * 1024)
    with ThreadPoolExecutor(1) as pool:
        got = pool.submit(list, work()).result()
    assert all(np.isfinite(x).all() for x in got)


# <fenv.h>: the three directed roundings, then invalid, divide-by-zero and overflow.
FENV = {"x86_64": ([0x400, 0x800, 0xC00], 0xD), "aarch64": ([1 << 22, 2 << 22, 3 << 22], 0x7)}


@glibc_only
@pytest.mark.skipif(platform.machine() not in FENV, reason="needs this CPU's <fenv.h> constants")
@isolated
def test_the_callers_floating_point_state_has_no_effect_and_is_kept():
    libm, (roundings, traps) = ctypes.CDLL("libm.so.6"), FENV[platform.machine()]
    third, tiny = np.float32(1 / 3), np.float32(1e-30)

    def arithmetic():
        """Differs under each rounding, and when denormals are flushed."""
        return [third / 7, -third / 7, third / 11, tiny * np.float32(1e-10)]

    def results(q, k, v, d_out, options):
        out, pullback = fastattn.attention_vjp(q, k, v, threads=2, **options)
        cache = fastattn.KVCache(2, 1, 7, dtype="float16")
        cache.append(k[:, :, 1:], v[:, :, 1:])
        return [
            out,
            *pullback(d_out, wrt=("q", "k", "v", "bias", "sinks")),
            *fastattn.attention(q, k, v, key_mask=options["key_mask"], return_lse=True),
            cache.attend(q, causal=False, scale=0.3),
        ]

    for dtype, path in itertools.product(TYPES, PATHS):
        q, k, v = inputs(path, dtype, D=7)
        options = options_for(set(OPTIONS) - {"scale"}, q, k)
        options["key_mask"][:, 0], options["mask"][:, :, 0], v[:, :, 0] = False, False, np.inf
        arguments = q, k, v, normal(*q.shape, dtype=dtype), options
        for _ in each_target():
            want = results(*arguments)
            for rounding in roundings:
                libm.fesetround(rounding)
                before = arithmetic()
                libm.feenableexcept(traps)
                got = results(*arguments)
                kept = libm.fegetround(), libm.fedisableexcept(traps), arithmetic()
                libm.fesetround(0)
                # Arm CPUs need not implement traps.
                assert (
                    kept in [(rounding, traps, before), (rounding, 0, before)][: 1 + (traps == 7)]
                )
                assert before[-1] > 0
                assert_same(got, want)
