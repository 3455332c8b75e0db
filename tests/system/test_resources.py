"""Memory is linear in the inputs, a lack of it is a MemoryError, and nothing leaks."""

import contextlib
import ctypes
import gc
import sys

import numpy as np
import pytest
from children import isolated, linux_only, status
from foreign import Exporter
from support import BF16, F16, F32, OPTIONS, assert_same, everything, inputs, normal, options_for

import fastattn

resource = pytest.importorskip("resource")
pytestmark = linux_only
MB = 2**20


class MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped f g in_heap i j".split()]  # noqa: SIM905


def malloc_meter():
    """Return a function that counts the bytes which malloc has handed out."""
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    # A fixed M_MMAP_THRESHOLD: large blocks go back to the system, so a limit meets each one.
    libc.mallopt(-3, 2**17)
    libc.mallinfo2.restype = MallocInfo

    def in_use():
        gc.collect()
        info = libc.mallinfo2()
        return info.mapped + info.in_heap

    return in_use


@contextlib.contextmanager
def address_space_for(more):
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1024 * status("VmSize") + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@isolated
def test_memory_is_linear():
    """One bool for each query and key would take 16 MB."""
    n = 4096
    x, row = normal(n, 4), normal(n)
    options = {"mask": row > -1, "bias": row[:, None], "window": (500, 0), "key_mask": row < 1}
    options |= {"softcap": 5.0, "alibi_slopes": 0.1, "sinks": 1.0, "dropout": 0.1}
    calls = [
        lambda: fastattn.attention(x, x, x[:, ::2]),
        lambda: fastattn.attention(np.broadcast_to(x, (2, n, 4)), x[None], x[None], causal=True),
        lambda: fastattn.attention(x[None, None, None], x.astype(F16), x.astype(F16), causal=True),
        lambda: fastattn.attention_varlen(*[x[:, None]] * 3, [0, n], causal=True),
        lambda: everything(x, x, x, causal=True)[2],
        lambda: everything(x, x, x, **options)[2],
    ]
    fastattn.set_num_threads(1)
    for call in calls:
        with address_space_for(8 * MB):
            result = call()
        assert result.size >= n and np.isfinite(result).all()


@isolated
def test_any_allocation_may_fail():
    in_use = malloc_meter()
    q, k, v = inputs(dtype=F16, batch=(1,), L=20, S=16, D=8192)
    wide_q, long_k, long_v = inputs(batch=(1,), H=4, L=1, S=2**19, D=1, Dv=1)
    mask = normal(20, 16) > -1
    out, pullback = fastattn.attention_vjp(q, k, v, mask=mask, threads=2)
    long_v = np.broadcast_to(long_v[:, :, :1], (1, 1, 2**14, 8192))
    cache = fastattn.KVCache(1, 1, 8192, dtype=F32)
    cache.append(k[:, :, :1], v[:, :, :1])
    held = cache.attend(q[:, :, :1])

    more = np.broadcast_to(k[:, :, :1], (1, 1, 70, 8192))  # more than the first page has room for

    def grow():
        try:
            cache.append(more, more)
        except MemoryError:
            assert cache.lengths == 1
            raise
        cache.truncate(1)
        return held

    calls = {
        "many": lambda: fastattn.attention(q, k, v, mask=mask, threads=2),
        "few": lambda: fastattn.attention(wide_q, long_k[:, :, :2048], long_v[:, :, :2048]),
        "weights": lambda: fastattn.attention_weights(q, k, threads=2),
        "backward": lambda: pullback(out),
    }
    wanted = {name: call() for name, call in calls.items()} | {"append": held}
    for name, call in (calls | {"append": grow}).items():
        references, failures = sys.getrefcount(q), 0
        while True:
            before = in_use()
            try:
                with address_space_for(2**16 + failures * 2**18):
                    got = call()
                break
            except MemoryError:
                failures += 1
            assert in_use() - before < 2**15, f"{name} leaks on failure {failures}"
        assert failures, f"{name} never ran short"
        assert sys.getrefcount(q) == references
        assert_same(got, wanted[name])
    assert_same(cache.attend(q[:, :, :1], q_offset=0), held)


@isolated
def test_a_hundred_thousand_calls_do_not_grow_the_process():
    in_use = malloc_meter()
    q, k, v = inputs(L=2, S=3, D=2)
    many, half, token = normal(2, 2, 9, 2), k.astype(BF16), k[:, :, :1]
    options, cache = options_for(OPTIONS, q, k), fastattn.KVCache(2, 1, 2)
    packed, exported = normal(4, 1, 2), Exporter(q)

    def refused():
        with contextlib.suppress(ValueError):
            fastattn.attention(exported, k, v, bias=options["bias"], kv_lengths=[1, 4])

    calls = [
        lambda: fastattn.attention(q, k, v),
        lambda: fastattn.attention(many, half, half, return_lse=True),
        lambda: fastattn.attention(exported, k, v, **options),
        lambda: fastattn.attention_vjp(q, half, v)[1](q),
        lambda: fastattn.attention_weights(q, k, rows=[1]),
        lambda: fastattn.attention_varlen(packed, packed, packed, [0, 1, 4]),
        lambda: cache.append(token, token),
        lambda: cache.attend(token),
        lambda: cache.truncate(0),
        refused,
    ]

    def sizes_after(rounds):
        for _ in range(rounds):
            for call in calls:
                call()
        return np.array([in_use(), sys.getallocatedblocks(), sys.getrefcount(q), status("VmRSS")])

    before = sizes_after(200)
    growth = sizes_after(10_000) - before
    # The least leak, one block in one of the calls, would be 160,000 bytes or 10,000 objects.
    assert (growth < [50_000, 1000, 1, 2048]).all(), growth
