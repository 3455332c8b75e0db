"""Beside an OpenMP runtime: borrowing its threads, and surviving its bindings, forks and exits.

Most tests load GNU's runtime by itself. It is the one that PyTorch brings, and loads far sooner.
"""

import ctypes
import os
import threading
from pathlib import Path

import pytest
from children import glibc_only, isolated, run, status
from support import assert_same, inputs, normal
from workloads import check_fork_in_a_handler, forbid_threads, in_a_fork, shared_work

import fastattn
from fastattn import _core

pytestmark = glibc_only


def load_openmp(threads, **variables):
    # Idle threads sleep at once, so that their CPU time is work.
    os.environ.update(variables, OMP_WAIT_POLICY="PASSIVE")
    try:
        runtime = ctypes.CDLL("libgomp.so.1")
    except OSError:
        pytest.skip("needs GNU's OpenMP runtime")
    runtime.omp_set_num_threads(threads)
    return runtime


def start_team(runtime):
    runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)


def borrowing(threads, arrays=None):
    arrays = arrays or inputs(L=300, S=600, D=32)
    return _core.attention(*arrays, {"openmp": True, "threads": threads})


def other_threads():
    return {int(task) for task in os.listdir("/proc/self/task")} - {threading.get_native_id()}


def seconds_of(threads):
    lines = [Path(f"/proc/self/task/{thread}/stat").read_text() for thread in threads]
    ticks = sum(int(line.rpartition(")")[2].split()[11]) for line in lines)
    return ticks / os.sysconf("SC_CLK_TCK")


@isolated
def test_pytorchs_threads_do_the_work_and_none_is_added():
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    torch = pytest.importorskip("torch")
    from fastattn.torch import attention

    if "libgomp.so.1" not in Path("/proc/self/maps").read_text():
        pytest.skip("this PyTorch has another runtime")
    torch.set_num_threads(3)
    x = torch.ones(8, 1024, 64) + 1  # which starts the team
    team = other_threads()
    before = seconds_of(team)
    for _ in range(100):
        attention(x, x, x)
        if seconds_of(team) > before + 0.05:
            break
    else:
        raise AssertionError("PyTorch's threads did no work")
    assert other_threads() == team


@isolated
def test_the_team_keeps_its_size_and_the_bits_stay():
    start_team(load_openmp(4))
    team, want = other_threads(), borrowing(1)
    for threads in 2, 4, 3:
        assert_same(borrowing(threads), want)
        assert other_threads() == team
    assert_same(borrowing(6), want)
    assert other_threads() > team


@pytest.mark.parametrize(("team", "started"), [(2, True), (2, False), (64, False)])
@isolated
def test_threads_cannot_be_created(team, started):
    runtime = load_openmp(team)
    if started:
        start_team(runtime)
    # The runtime takes its threads' stack size from the same default.
    forbid_threads()
    before = status("Threads")
    for threads in 64, 2:
        assert_same(borrowing(threads), borrowing(1))
    assert status("Threads") == before


@isolated
def test_a_fork_after_the_team_has_run():
    start_team(load_openmp(2))
    want = borrowing(2)
    in_a_fork(lambda: assert_same(borrowing(2), want))


def test_a_first_import_in_a_forked_child():
    code = """
import ctypes, os, signal, numpy
try:
    runtime = ctypes.CDLL("libgomp.so.1")
    runtime.GOMP_parallel(ctypes.CDLL(None).getpid, None, 0, 0)
except OSError:
    raise SystemExit(print("absent"))
if child := os.fork():
    raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
signal.alarm(60)
from fastattn import _core
x = numpy.ones((4, 512, 64), "f4")
print(_core.attention(x, x, x, {"openmp": True, "threads": 2}).mean())
"""
    printed = run(code, OMP_NUM_THREADS="2", PYTHONWARNINGS="ignore")
    if printed == "absent":
        pytest.skip("needs GNU's OpenMP runtime")
    assert printed == "1.0"


@isolated
def test_a_fork_in_a_signal_handler_on_borrowed_threads():
    start_team(load_openmp(2))

    def make_call(tokens):
        x = normal(tokens, 64)
        return lambda: borrowing(2, (x, x, x))

    check_fork_in_a_handler(make_call)


@pytest.mark.parametrize("variable", ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"])
@isolated
def test_a_runtime_that_binds_the_main_thread_takes_no_cpus_from_us(variable):
    given, default = os.sched_getaffinity(0), fastattn.get_num_threads()
    value = {"OMP_PROC_BIND": "close", "OMP_PLACES": "threads"}.get(variable)
    load_openmp(2, **{variable: value or " ".join(map(str, given))})
    bound = os.sched_getaffinity(0)
    if bound == given:
        pytest.skip("needs two CPUs")
    assert fastattn.get_num_threads() == default
    before = other_threads()
    shared_work(2)
    (worker,) = other_threads() - before
    assert os.sched_getaffinity(worker) == given - bound
    assert os.sched_getaffinity(0) == bound


@isolated
def test_binding_never_gains_cpus_that_the_process_was_not_given():
    only = {max(os.sched_getaffinity(0))}
    os.sched_setaffinity(0, only)
    load_openmp(2, OMP_PROC_BIND="close")
    assert fastattn.get_num_threads() == 1
    shared_work(2)
    assert all(os.sched_getaffinity(thread) == only for thread in other_threads())
