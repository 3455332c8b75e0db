"""Every function's options are rows of the core's one table, and mean the same in each."""

import importlib
import inspect
from typing import NamedTuple

import numpy as np
import pytest

import fastattn
from fastattn import _core
from fastattn._options import DEFAULTS

TABLE = {option.name.lower() for option in _core.Option}
X = np.random.default_rng(0).standard_normal((3, 1, 4, 4, 8))  # as many heads as tokens
SQUARE = np.tri(4, dtype=bool)

#: For each option, a value that must change the result, and values that must be refused.
VALUES = {
    "causal": ("the opposite", ["yes", 2, None]),
    "scale": (0.9, ["1", float("nan")]),
    "mask": (np.eye(4, dtype=bool), [np.ones((4, 4)), np.ones((3, 3), bool)]),
    "key_mask": (SQUARE[1], [np.ones(3, bool)]),
    "bias": (np.eye(4), [SQUARE, np.ones((3, 3))]),
    "window": ((0, 0), [3, (-1, 0), (1, 2, 3)]),
    "q_offset": (-1, [0.5]),
    "kv_lengths": (2, [1.5]),
    "softcap": (0.5, [0.0, -1.0]),
    "alibi_slopes": (np.array(0.5), [np.ones(3)]),
    "sinks": (np.array(0.5), [np.ones(3)]),
    "dropout": (0.5, [1.0, -0.1]),
    "seed": (2, [-1, 2**64]),
    "layout": ("LHD", ["BHLD"]),
    "precision": (None, ["medium", 8]),  # a ceiling, so it need change nothing
    "return_lse": (True, ["yes"]),
    "out": (None, [np.empty(3)]),
    "threads": (None, [0, 1.5]),
    "rows": ([0], [[4]]),
}
#: What an option needs in order to have an effect.
COMPANY = {
    "q_offset": {"causal": True},
    "seed": {"dropout": 0.5, "seed": 1},
    "dropout": {"seed": 1},
}


class Entry(NamedTuple):
    module: str
    name: str
    operands: tuple


def filled_cache():
    cache = fastattn.KVCache(1, 4, 8, dtype="float64")
    cache.append(X[1], X[2])
    return cache


BOUNDS, W = np.array([0, 4]), X[0, 0, 0, 0]
ENTRIES = [
    Entry("fastattn", "attention", tuple(X)),
    Entry("fastattn", "attention_varlen", (*X[:, 0], BOUNDS)),
    Entry("fastattn", "attention_paged", (*X, [[0]], [4])),
    Entry("fastattn", "attention_weights", tuple(X[:2])),
    Entry("fastattn", "attention_vjp", tuple(X)),
    Entry("fastattn", "additive_attention", (*X[:, 0], W)),
    Entry("fastattn", "additive_attention_weights", (*X[:2, 0], W)),
    Entry("fastattn", "KVCache.attend", (filled_cache(), X[0])),
    Entry("fastattn.torch", "attention", tuple(X)),
    Entry("fastattn.torch", "attention_varlen", (*X[:, 0], BOUNDS)),
    Entry("fastattn.jax", "attention", tuple(X.astype(np.float32))),
]
each_entry = pytest.mark.parametrize("entry", ENTRIES, ids=lambda x: f"{x.module}.{x.name}")


def function_of(module, name):
    if module.endswith(("torch", "jax")):
        pytest.importorskip(module.removeprefix("fastattn."))
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    return found


def defaults_of(function):
    parameters = inspect.signature(function).parameters.values()
    return {x.name: x.default for x in parameters if x.kind == x.KEYWORD_ONLY}


def call(entry, **options):
    """Return the results as one flat array."""

    def native(x):
        if isinstance(x, np.ndarray) and entry.module == "fastattn.torch":
            return importlib.import_module("torch").from_numpy(x)
        return x

    options = {name: native(x) for name, x in options.items()}
    result = function_of(entry.module, entry.name)(*map(native, entry.operands), **options)
    parts = result if isinstance(result, tuple) else [result]
    return np.concatenate([np.asarray(x).ravel() for x in parts if not callable(x)])


def test_attention_has_every_option_that_this_file_knows():
    assert list(defaults_of(fastattn.attention).items()) == list(DEFAULTS.items())
    assert set(DEFAULTS) == set(VALUES) - {"rows"} <= TABLE


@pytest.mark.parametrize(
    ("module", "name"),
    [
        *(entry[:2] for entry in ENTRIES),
        ("fastattn.reference", "attention"),
        ("fastattn.torch", "ring_attention"),
    ],
)
def test_names_order_and_defaults(module, name):
    ours, plain = defaults_of(function_of(module, name)), dict(DEFAULTS)
    assert set(ours) - {"group", "balanced"} <= TABLE
    if name == "KVCache.attend":
        plain["causal"] = True
    shared = [(option, default) for option, default in ours.items() if option in plain]
    assert shared == [(option, default) for option, default in plain.items() if option in ours]


@pytest.mark.parametrize(
    ("name", "lacks", "adds"),
    [
        ("attention", "", ""),
        ("attention_varlen", "mask key_mask bias kv_lengths layout", ""),
        ("attention_paged", "kv_lengths", "cu_seqlens_q"),
        ("attention_weights", "dropout seed return_lse out", "rows"),
        ("attention_vjp", "return_lse out", ""),
        ("KVCache.attend", "kv_lengths", ""),
        ("reference.attention", "out threads", ""),
    ],
)
def test_signatures_spell_out_their_options(name, lacks, adds):
    parameters = inspect.signature(function_of("fastattn", name)).parameters.values()
    keywords = {x.name for x in parameters if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD)}
    assert keywords == set(DEFAULTS) - set(lacks.split()) | set(adds.split())


@each_entry
def test_each_option_is_honoured(entry):
    defaults = defaults_of(function_of(entry.module, entry.name))
    for name in defaults.keys() & VALUES:
        if (value := VALUES[name][0]) is None:
            continue
        value = not defaults[name] if name == "causal" else value
        company = COMPANY.get(name, {})
        without, given = call(entry, **company), call(entry, **company | {name: value})
        assert without.shape != given.shape or abs(without - given).max() > 1e-3, name


@each_entry
def test_each_option_is_checked_alike(entry):
    for name in defaults_of(function_of(entry.module, entry.name)).keys() & VALUES:
        for value in VALUES[name][1]:
            options = COMPANY.get(name, {}) | {name: value}
            with pytest.raises((TypeError, ValueError), match=name) as refusal:
                call(entry, **options)
            if name != "rows":
                with pytest.raises(refusal.type):
                    fastattn.attention(*X, **options)


def test_the_core_refuses_a_name_that_is_not_in_the_table():
    with pytest.raises(TypeError, match="'casual' is not an option"):
        _core.check_options({"casual": True})
