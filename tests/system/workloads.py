"""Calls to run in unusual surroundings, and ways to make those."""

import ctypes
import functools
import os
import signal
import threading
import time
import warnings

import numpy as np
from support import F32, assert_same, everything, inputs

import fastattn
from fastattn import _core


@functools.cache
def shared_problems():
    return inputs(L=200, S=300, D=32), inputs(H=4, L=1, S=5000, D=32)


def shared_work(threads):
    """Run both kernels and the backward pass, on problems that are worth several threads."""
    return [x for arrays in shared_problems() for x in everything(*arrays, threads=threads)]


def ones(*shape):
    return np.broadcast_to(np.ones(shape[-1], F32), shape)


def endless(kind, threads):
    """Return a call that would compute for many seconds, in little memory."""
    x, keys, wide = ones(2**17, 16), ones(2**24, 16), ones(2**12, 2**13)
    options = {"threads": threads}
    if "interleaved" in kind:  # planning alone would take seconds
        x = ones(2**20, 4)
        options["mask"] = fastattn.Mask.documents(np.arange(len(x)) % 2)
    if "backward" in kind:
        # Made-up results of a forward pass, since the real one would take as long.
        saved = x, np.ones((len(x), 2), F32), x, None
        gradients = *(np.zeros(x.shape, F32) for _ in "qkv"), None, None
        return lambda: _core.backward(x, x, x, options, *saved, *gradients)
    mask = np.lib.stride_tricks.sliding_window_view(np.ones(2**18 - 1, bool), 2**17)
    function, arguments, more = {
        "many": (fastattn.attention, (x, keys, keys), {}),
        "few": (fastattn.attention, (ones(2**10, 1, 1, 16), keys, keys), {}),
        "one query": (fastattn.attention, (x[:1], *[ones(2**34, 16)] * 2), {}),
        "dense mask": (fastattn.attention, (ones(2, *x.shape), x, x), {"mask": mask}),
        "interleaved": (fastattn.attention, (x, x, x), {}),
        "weights": (fastattn.attention_weights, (wide, wide), {}),
        "additive": (fastattn.additive_attention, (x, keys, keys, x[0]), {}),
        "packed": (fastattn.attention_varlen, (*[x[:, None]] * 3, [0, 5, len(x)]), {}),
    }[kind]
    return lambda: function(*arguments, **options, **more)


def start_daemon(call):
    """Return once a new thread has spent a while inside `call`."""
    spent = time.process_time()
    threading.Thread(target=call, daemon=True).start()
    while time.process_time() < spent + 0.03:
        time.sleep(0.002)


def in_a_fork(call):
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    child = os.fork()
    if child == 0:
        signal.alarm(300)  # ends a child that hangs
        try:
            call()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def forbid_threads():
    """From now on pthread_create fails, for want of a stack."""
    libc, attributes = ctypes.CDLL(None), ctypes.create_string_buffer(256)
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(2**60))
    assert libc.pthread_setattr_default_np(attributes) == 0


def check_fork_in_a_handler(make_call):
    """Both processes must finish a call in which a signal handler forked, with the same bits.

    `make_call(n)` gives a call on n tokens, which is made longer until a handler runs inside it.
    """
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
    children = []

    def handle(*_):
        children.append((os.fork(), time.monotonic()))
        signal.alarm(300)  # ends a child that hangs

    signal.signal(signal.SIGUSR1, handle)
    tokens, took = 1024, 0.0
    while took < 0.15:  # three of the periods in which a call runs handlers
        tokens = tokens * 3 // 2
        call, start = make_call(tokens), time.process_time()
        want = call()
        took = (time.process_time() - start) / 2
    threading.Timer(0.02, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    code = 1
    try:
        got = call()
        ((child, forked_at),) = children
        assert time.monotonic() - forked_at > 0.01, "the handler ran after the call"
        assert_same(got, want)
        assert_same(shared_work(2), shared_work(1))
        code = 0
    finally:
        if children and children[0][0] == 0:
            os._exit(code)
    assert os.waitpid(child, 0)[1] == 0
