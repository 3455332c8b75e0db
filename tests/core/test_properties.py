"""Random problems: any shapes, strides, layouts, types and options, against the reference."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Dense
from support import OPTIONS, TYPES, assert_same, check, each_target, everything
from views import VIEWS

any_type = st.sampled_from(TYPES)


@st.composite
def problems(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))

    def laid_out(x):
        return VIEWS[draw(st.sampled_from(list(VIEWS)))](np.asarray(x))

    def broadcasting_to(*shape):
        shape = [n if draw(st.integers(0, 3)) else 1 for n in shape]
        return tuple(shape[draw(st.sampled_from([0, 0, *range(len(shape) + 1)])) :])

    def floats(shape, spread=1.0):
        return np.asarray(spread * rng.standard_normal(shape)).astype(draw(any_type))

    Hkv, group = draw(st.integers(1, 2)), draw(st.sampled_from([1, 1, 2, 3, 5]))
    L = draw(st.integers(0, 5) | st.integers(6, 80))
    S = draw(st.integers(0, 20) | st.integers(21, 300) | st.integers(0, 3000 // (L + 1)))
    D, Dv = draw(st.integers(1, 40)), draw(st.integers(1, 40))
    batch = draw(st.lists(st.integers(1, 2), max_size=2))
    types = [draw(any_type)] * 3 if draw(st.integers(0, 3)) else [draw(any_type) for _ in "qkv"]
    layout = draw(st.sampled_from(["HLD", "LHD"]))
    H = Hkv * group

    arguments = {"layout": layout}
    tails = {"q": (H, L, D), "k": (Hkv, S, D), "v": (Hkv, S, Dv)}
    for (name, tail), dtype in zip(tails.items(), types, strict=True):
        x = rng.standard_normal(broadcasting_to(*batch) + tail).astype(dtype)
        arguments[name] = laid_out(x.swapaxes(-3, -2) if layout == "LHD" else x)
    batch = np.broadcast_shapes(*(arguments[name].shape[:-3] for name in tails))

    def keeps(*shape):
        return rng.random(broadcasting_to(*shape)) < draw(st.sampled_from([0.02, 0.5, 0.98]))

    def bias():
        x = floats(broadcasting_to(*batch, H, L, S), 3)
        x[rng.random(x.shape) < draw(st.sampled_from([0, 0.3]))] = -np.inf
        return laid_out(x)

    side = st.none() | st.integers(0, S + 2)
    values = {
        "causal": lambda: True,
        "scale": lambda: draw(st.integers(-200, 200)) / 100,
        "mask": lambda: laid_out(keeps(*batch, H, L, S)),
        "key_mask": lambda: laid_out(rng.random((*broadcasting_to(*batch), S)) < 0.7),
        "bias": bias,
        "window": lambda: (draw(side), draw(side)),
        "q_offset": lambda: laid_out(rng.integers(-L - 2, S + 3, broadcasting_to(*batch))),
        "kv_lengths": lambda: laid_out(rng.integers(0, S + 1, broadcasting_to(*batch))),
        "softcap": lambda: draw(st.floats(0.5, 60)),
        "alibi_slopes": lambda: laid_out(floats(broadcasting_to(*batch, H), 0.1)),
        "sinks": lambda: laid_out(floats(broadcasting_to(*batch, H), 3)),
        "dropout": lambda: draw(st.floats(0, 0.9)),
    }
    names = {name for name in OPTIONS if draw(st.integers(0, 2)) == 2}
    if "kv_lengths" in names and L != 1 and names & {"causal", "window", "alibi_slopes"}:
        names.add("q_offset")
    if "dropout" in names:
        arguments["seed"] = draw(st.integers(0, 2**64 - 1))
    return arguments | {name: values[name]() for name in sorted(names)}


@settings(max_examples=3 * settings.default.max_examples)
@given(problems())
def test_any_problem_matches_the_reference(arguments):
    check(**arguments)


@given(problems(), st.integers(2, 9))
def test_any_problem_has_the_same_bits_on_any_thread_count(arguments, threads):
    for _ in each_target():
        assert_same(everything(**arguments, threads=threads), everything(**arguments, threads=1))


@given(problems(), st.sampled_from([np.nan, np.inf, -6e4]))
def test_in_any_problem_what_is_hidden_changes_nothing(arguments, poison):
    # With equal scores and values of zero, dv is positive at just the keys that some query sees.
    visibility = {"layout", "causal", "mask", "key_mask", "window", "q_offset", "kv_lengths"}
    options = {name: x for name, x in arguments.items() if name in visibility}
    if "bias" in arguments:
        options["bias"] = np.where(arguments["bias"] == -np.inf, -np.inf, 0)
    dense = Dense(*(np.zeros(arguments[name].shape) for name in "qkv"), **options)
    clean, spoilt = dict(arguments), dict(arguments)
    hidden = dense.gradients(np.ones(dense.out.shape))["v"][0] == 0
    clean["v"], spoilt["v"] = arguments["v"].copy(), arguments["v"].copy()
    spoilt["v"][hidden] = poison
    if arguments["k"].shape[:-1] == hidden.shape[:-1]:
        clean["k"], spoilt["k"] = arguments["k"].copy(), arguments["k"].copy()
        spoilt["k"][hidden[..., 0]] = poison
    for _ in each_target():
        assert_same(everything(**spoilt), everything(**clean))
