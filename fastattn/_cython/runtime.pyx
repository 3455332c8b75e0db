"""The thread count, Ctrl-C, and the choice of kernels."""

from libc.stdlib cimport getenv

from .c_api cimport (
    FA_FORKED, FA_INTERRUPTED, FA_MAX_THREADS, FA_NO_MEMORY, fa_allowed_cpus, fa_init, fa_runner,
    fa_select_target, fa_selected_target, fa_share_small_work, fa_status, fa_target_name, flag,
)
from .python_api cimport PyErr_CheckSignals, PyThread_get_thread_ident

import os
import threading

from .. import _arrays, _machine

cdef object chosen_threads = None
cdef unsigned long main_thread = threading.main_thread().ident
generation = 1


def _begin_child():
    global main_thread, generation
    main_thread = PyThread_get_thread_ident()
    generation += 1


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_begin_child)
fa_init()


cdef object whole_number(str name, object x):
    return x if type(x) is int else _arrays.as_integer(name, x)


cdef object thread_count(str name, object x):
    x = whole_number(name, x)
    if x < 1:
        raise ValueError(f"{name} must be at least 1, not {x}")
    return x


def set_threads(n):
    global chosen_threads
    chosen_threads = thread_count("n", n)


def limit_threads(n):
    """The same, for threadpoolctl, which ends a limit by setting the count that it found."""
    global chosen_threads
    set_threads(n)
    if chosen_threads == automatic_threads():
        chosen_threads = None


cpdef object default_threads():
    return automatic_threads() if chosen_threads is None else chosen_threads


cdef object automatic_threads():
    if getenv("FASTATTN_NUM_THREADS") or getenv("OMP_NUM_THREADS"):
        count = _machine.threads_from_environment()
        if count:
            return count
    return min(fa_allowed_cpus(), _machine.cpu_quota())


cdef flag interrupted() noexcept nogil:
    with gil:
        return PyErr_CheckSignals() != 0  # which leaves the exception set


cdef int prepare_runner(fa_runner *runner, object threads, bint large) except -1:
    if threads is not None:
        runner.threads = min(thread_count("threads", threads), FA_MAX_THREADS)
    else:
        runner.threads = min(default_threads(), FA_MAX_THREADS) if large else 1
    # Only the main thread handles signals, so no other has a reason to take the GIL.
    if PyThread_get_thread_ident() == main_thread:
        runner.interrupted = interrupted


cdef int check(fa_status status) except -1:
    if status == FA_NO_MEMORY:
        raise MemoryError("cannot allocate the kernels' scratch memory")
    if status == FA_FORKED:
        raise RuntimeError("a signal handler forked during this call, which the child cannot finish")
    return -1 if status == FA_INTERRUPTED else 0


def targets():
    """List the kernel sets that this CPU can run, from worst to best."""
    names = []
    while fa_target_name(len(names)):
        names.append(fa_target_name(len(names)).decode())
    return names


def select(str name):
    if name not in targets() or not fa_select_target(name.encode()):
        raise ValueError(f"this CPU cannot run the kernels {name!r}; it has {', '.join(targets())}")


def selected():
    return fa_selected_target().decode()


def share_small_work(bint always):
    """For tests: use every thread, however small the call."""
    fa_share_small_work(always)
