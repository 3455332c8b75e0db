"""No byte outside an array is touched, and no address is worked out in 32 bits."""

import ctypes
import itertools
import mmap
import os

import numpy as np
import pytest
from children import isolated, linux_only
from support import (
    F16,
    F32,
    PATHS,
    TYPES,
    assert_same,
    each_target,
    every_type,
    everything,
    inputs,
    normal,
    options_for,
    two_paths,
)

import fastattn

ARRAYS = ["mask", "key_mask", "bias", "q_offset", "kv_lengths", "alibi_slopes", "sinks"]


def make_unreadable(address, size):
    if os.name == "nt":
        no_access, before = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, before)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def fenced(x, side, beyond=0):
    """Copy `x` so that it begins or ends at `beyond` bytes, or more, of unreadable pages."""
    inner, fence = (-(-max(n, 1) // mmap.PAGESIZE) * mmap.PAGESIZE for n in (x.nbytes, beyond))
    memory = np.frombuffer(mmap.mmap(-1, fence + inner + fence), np.uint8)
    for start in (0, fence + inner):
        make_unreadable(ctypes.c_void_p(memory.ctypes.data + start), ctypes.c_size_t(fence))
    copy = np.ndarray(x.shape, x.dtype, memory, fence + (inner - x.nbytes) * (side == "end"))
    copy[...] = x
    return copy


def every_function(place, q, k, v, **options):
    """Return the results of each function, with every array where `place` puts it."""
    q, k, v = map(place, (q, k, v))
    options = {name: place(x) if name in ARRAYS else x for name, x in options.items()}
    out, pullback = fastattn.attention_vjp(q, k, v, **options)
    d_out = place(normal(*out.shape, dtype=out.dtype))
    wrt = ("q", "k", "v", *(name for name in ("bias", "sinks") if name in options))
    cache = fastattn.KVCache(len(k), k.shape[1], k.shape[3], value_dim=v.shape[3], dtype=F16)
    cache.append(k, v)
    packed = [x[-1].swapaxes(0, 1) for x in (q, k, v)]
    return [
        fastattn.attention(q, k, v, out=place(np.zeros_like(out)), **options),
        *pullback(d_out, wrt=wrt),
        fastattn.attention_weights(q, k, **options),
        fastattn.attention_varlen(*packed, *(place(np.array([0, 1, len(x)])) for x in packed[:2])),
        cache.attend(q, causal=False),
    ]


@pytest.mark.parametrize("side", ["start", "end"])
@isolated
def test_arrays_next_to_unreadable_pages(side):
    def place(x):
        return fenced(x, side)

    def place_transposed(x):
        return fenced(x.T, side).T

    shapes = [(37, 131, 19, 3), (3, 131, 3, 19), (1, 1, 1, 1), (2, 517, 17, 33), (17, 7, 16, 8)]
    for dtype, (L, S, D, Dv), names in itertools.product(TYPES, shapes, [["causal"], ARRAYS]):
        q, k, v = inputs(dtype=dtype, L=L, S=S, D=D, Dv=Dv)
        options = options_for(names, q, k)
        if "kv_lengths" in options:
            options["kv_lengths"][:] = S
        for _ in each_target():
            want = every_function(np.copy, q, k, v, **options)
            for where in (place, place_transposed):
                assert_same(every_function(where, q, k, v, **options), want)


@isolated
def test_keys_past_a_length_are_never_read():
    def with_unreadable_tail(x, S):
        copy = fenced(x, "end", beyond=S * x.strides[-2])
        return np.ndarray((1, 1, S, x.shape[-1]), x.dtype, copy.base, offset_of(copy))

    def offset_of(x):
        return x.ctypes.data - x.base.ctypes.data

    for dtype, (L, S), length in itertools.product(TYPES, PATHS.values(), [0, 1, 77, 129]):
        length += 1024 * (S > 2000)
        q, k, v = inputs(dtype=dtype, batch=(1,), L=L, S=S, D=5)
        # A NaN sends the kernels over the keys a second time.
        v[:, :, 0] = np.nan
        options = {"kv_lengths": length, "mask": np.arange(S) > 0}
        short_k, short_v = (with_unreadable_tail(x[:, :, :length], S) for x in (k, v))
        for _ in each_target():
            assert_same(everything(q, short_k, short_v, **options), everything(q, k, v, **options))
            want = fastattn.attention_weights(q, k, **options)
            assert_same(fastattn.attention_weights(q, short_k, **options), want)
        cache = fastattn.KVCache(1, 1, 5, dtype=F32)
        cache.append(short_k, short_v, [length])
        assert cache.lengths == length


def spread(x, axis):
    """Copy `x` into a sparse map, where `axis` spans more than 2**32 elements."""
    if x.ndim < 4:
        return x
    rest = np.empty_like(x.take(0, axis))
    strides = list(rest.strides)
    strides.insert(axis, (2**32 // (x.shape[axis] - 1) + 1) * x.itemsize)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000)
    try:
        size = strides[axis] * (x.shape[axis] - 1) + rest.nbytes
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve)
        memory.madvise(mmap.MADV_NOHUGEPAGE)
    except OSError as error:
        pytest.skip(f"no sparse map of {size >> 30} GiB: {error}")
    copy = np.ndarray(x.shape, x.dtype, memory, strides=strides)
    copy[...] = x
    return copy


@linux_only
@every_type
@two_paths
@pytest.mark.parametrize("axis", range(4))
def test_strides_and_offsets_past_32_bits(axis, path, dtype, target):
    q, k, v = inputs(path, dtype, H=2, Hkv=2, L=20 if path == "many" else 2, S=20, D=2)
    options = options_for(["mask", "bias"], q, k)
    got = every_function(lambda x: spread(x, axis), q, k, v, **options)
    assert_same(got, every_function(np.copy, q, k, v, **options))


@every_type
@two_paths
def test_key_numbers_past_32_bits(path, dtype, target):
    """A window at the far end of 2**32 + 100 equal keys sees 41 of them."""
    q, k, v = inputs(path, dtype, S=1, D=4)
    L = q.shape[2]

    def call(S):
        far_k, far_v = (np.broadcast_to(x, (2, 1, S, 4)) for x in (k, v))
        return fastattn.attention(q, far_k, far_v, window=(40, 0), scale=0, return_lse=True)

    out, lse = call(2**32 + 100)
    np.testing.assert_allclose(lse, np.full((2, 2, L), np.log(41)), rtol=1e-6)
    np.testing.assert_allclose(out.astype(float), np.broadcast_to(v, q.shape).astype(float), 1e-5)
