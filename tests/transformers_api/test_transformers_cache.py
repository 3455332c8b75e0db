"""`FastattnCache` against the `DynamicCache` that it stands in for."""

import copy
import pickle
import random

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import LEFT_PADDED, TOKENS, pair  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import kernel_calls, small_model  # noqa: E402
from transformers import DynamicCache  # noqa: E402

from fastattn.transformers import FastattnCache  # noqa: E402

GREEDY = {"max_new_tokens": 6, "min_new_tokens": 6, "return_dict_in_generate": True}
# One sliding layer, then one full.
CONFIG = transformers.Gemma2Config(num_hidden_layers=2, sliding_window=5)
DTYPES = [None, "float16"]  # the second holds small integers exactly


def own_cache(out):
    return getattr(out["cache"], "self_attention_cache", out["cache"])


@pytest.mark.parametrize("name", ["gemma2", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_takes_it_and_gives_the_same_logits(name, beams):
    model = small_model(name)
    settings = GREEDY | {
        "attention_mask": LEFT_PADDED.long(),
        "num_beams": beams,
        "output_logits": True,
    }
    ours = model.generate(TOKENS, **settings)
    theirs = model.generate(TOKENS, cache_implementation="dynamic", **settings)
    assert (type(own_cache(ours)), type(own_cache(theirs))) == (FastattnCache, DynamicCache)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert_close(ours.logits, theirs.logits, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gpt2", "gemma2"])
@pytest.mark.parametrize("dtype", [None, "float64"])
def test_assisted_generation(name, dtype):
    model, assistant = small_model(name), small_model(name, initializer_range=0.25)
    prompt = torch.arange(90)[None] ** 2 % 47 + 3 if dtype else TOKENS[:1]  # more than a page
    wanted = model.generate(prompt, **GREEDY).sequences
    for help in ({"assistant_model": assistant}, {"prompt_lookup_num_tokens": 3}):
        cache = {"cache": FastattnCache(model.config, dtype=dtype)} if dtype else {}
        assert torch.equal(model.generate(prompt, **GREEDY, **help, **cache).sequences, wanted)


@pytest.mark.parametrize("then", ["fastattn", "eager", "sdpa"])
def test_what_generate_returns_can_be_continued(then):
    model = small_model("mistral")
    wanted = model.generate(TOKENS, max_new_tokens=12, min_new_tokens=12)
    with torch.inference_mode():
        first = model.generate(TOKENS, **GREEDY)
    model.set_attn_implementation(then)
    out = model.generate(first.sequences.clone(), **GREEDY, cache=first["cache"])
    assert torch.equal(out.sequences, wanted)


@pytest.mark.parametrize("why", ["sdpa", "compiled", "compiled part", "two types", "given"])
def test_generate_keeps_the_librarys_cache(why):
    model, extra = small_model("mistral", "sdpa" if why == "sdpa" else "fastattn"), {}
    if why == "compiled":
        model.forward = torch.compile(model.forward, backend="eager")
    elif why == "compiled part":
        model.model.layers[1].compile(backend="eager")
    elif why == "given":
        extra["cache"] = DynamicCache(config=model.config)
    with (
        torch.autocast("cpu", enabled=why == "two types"),
        torch.compiler.set_stance("force_eager"),
    ):
        cache = model.generate(TOKENS, **GREEDY, **extra)["cache"]
    assert type(cache) is DynamicCache and cache.get_seq_length() == 17
    assert all(type(layer).__module__.startswith("transformers") for layer in cache.layers)


def test_other_kinds_of_layer_stay_the_librarys():
    ours, eager = pair("Qwen3NextForCausalLM")
    given, wanted = (x.generate(TOKENS, num_beams=2, **GREEDY) for x in (ours, eager))
    assert torch.equal(given.sequences, wanted.sequences)
    assert [type(x) for x in given.cache.layers] == [type(x) for x in wanted.cache.layers]


@pytest.mark.parametrize("mode", ["last_loop", "per_loop"])
@pytest.mark.parametrize("beams", [1, 2])
def test_a_model_may_check_the_exact_types_of_its_layers(mode, beams):
    ours, eager = pair("DoryForCausalLM", recurrent_kv_cache_mode=mode)
    given, wanted = (x.generate(TOKENS, num_beams=beams, **GREEDY) for x in (ours, eager))
    assert torch.equal(given.sequences, wanted.sequences) and type(given.cache) is FastattnCache
    more = TOKENS.repeat(beams, 1).split(6, dim=1)
    cache = ours.generate(TOKENS, num_beams=beams, cache_implementation="dynamic", **GREEDY).cache
    wanted = [ours(part, cache=cache).logits for part in more]
    for way in (copy.copy, copy.deepcopy):
        cache = way(given.cache)
        assert_close([ours(part, cache=cache).logits for part in more], wanted, rtol=0, atol=0)


def test_updates_and_beams_move_no_buffer():
    cache, places = FastattnCache(CONFIG), set()
    cache.update(*torch.randn(2, 3, 2, 400, 8), 1)
    for _ in range(90):
        cache.update(*torch.randn(2, 3, 2, 2, 8), 1)
        cache.layers[1].crop(-1)
        cache.reorder_cache(torch.randint(3, (3,)))
        places.add(cache.layers[1].keys.data_ptr())
    assert len(places) == 1


def test_a_sliding_layer_lets_go_of_its_prompt():
    cache = FastattnCache(CONFIG)
    for tokens in (1000, 1):
        cache.update(*torch.randn(2, 1, 1, tokens, 1), 0)
    assert cache.layers[0].keys.untyped_storage().nbytes() < 4 * 50


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("seed", range(12))
def test_any_program_sees_what_a_dynamic_cache_shows(seed, dtype):
    """Every tensor that was ever given out is compared again at the end."""
    choose, seen, batch = random.Random(seed), [], 3
    caches = [FastattnCache(CONFIG, dtype=dtype), DynamicCache(config=CONFIG)]
    records, undoable = seed % 2, 0

    def look(ours, theirs):
        assert_close([x + 0 for x in ours], list(theirs), rtol=0, atol=0)
        if choose.random() < 0.1:
            seen.append((ours, [x.clone() for x in theirs]))

    for cache in caches if records else ():
        cache.activate_past_recording()
    for step in range(60):
        action = choose.choice(["add"] * 4 + ["crop", "beams"] * 2 + ["copy", "edit", "select"])
        order = torch.randint(batch, (batch if action == "beams" else choose.randint(2, 3),))
        if action == "add" or step == 0:
            new = torch.randint(99, (2, batch, 2, choose.choice([1, 1, 3, 40]), 4)).float()
            undoable += new.shape[3]
            for i in (0, 1):
                look(*(cache.update(*new, i) for cache in caches))
        elif action == "crop" and undoable > 1:
            count, undoable = choose.randrange(1, undoable), 0
            for cache in caches:
                (cache if records else cache.layers[1]).crop(-count)
        elif action == "beams":
            for cache in caches:
                cache.reorder_cache(order)
        elif action == "select":
            batch = len(order)
            for cache in caches:
                cache.batch_select_indices(order)
        elif action == "copy":
            how = choose.choice([copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
            original, caches[0] = caches[0], how(caches[0])
            original.update(*torch.ones(2, batch, 2, 1, 4), 1)
            seen.clear()
            original.layers[1].values.zero_()
        elif action == "edit":
            seen.clear()  # views show an edit
            for cache in caches:
                cache.layers[1].keys[0, :, 0] = step
                cache.layers[1].values = cache.layers[1].values.flip(2)
        for i in (0, 1):
            assert len({cache.get_seq_length(i) for cache in caches}) == 1
            if choose.random() < 0.3:
                look(*((cache.layers[i].keys, cache.layers[i].values) for cache in caches))
    for ours, theirs in seen:
        assert_close([x + 0 for x in ours], theirs, rtol=0, atol=0)


def test_a_pickle_holds_no_spare_room():
    caches = FastattnCache(CONFIG), DynamicCache(config=CONFIG)
    for cache in caches:
        cache.update(*torch.randn(2, 1, 4, 200, 16), 1)
    ours, theirs = (len(pickle.dumps(cache)) for cache in caches)
    assert ours < theirs + 200


@pytest.mark.parametrize("dtype", DTYPES)
def test_tokens_of_another_shape_are_refused(dtype):
    cache = FastattnCache(CONFIG, dtype=dtype)
    cache.update(*torch.ones(2, 2, 2, 3, 4), 1)
    with pytest.raises((RuntimeError, ValueError)):
        cache.update(*torch.ones(2, 1, 2, 1, 4), 1)
    assert cache.get_seq_length(1) == 3


@pytest.mark.parametrize("trained", ["q_proj", "k_proj"])
def test_gradients_flow_through_it(trained):
    def gradient(make):
        model = small_model("mistral").requires_grad_(False)
        weight = getattr(model.model.layers[1].self_attn, trained).weight.requires_grad_()
        cache = {"cache": make(config=model.config)}
        loss = sum(model(part, **cache).logits.sin().sum() for part in TOKENS.split(4, dim=1))
        return torch.autograd.grad(loss, weight)

    assert_close(gradient(FastattnCache), gradient(DynamicCache), rtol=0, atol=0)


def test_its_argument_must_be_a_configuration():
    with pytest.raises(TypeError, match="config"):
        FastattnCache(None)


@pytest.mark.parametrize("precision", ["high", "low"])
def test_each_name_has_its_precision(precision):
    with kernel_calls() as calls:
        out = small_model("mistral", f"fastattn_{precision}").generate(TOKENS, **GREEDY)
    assert {call["precision"] for call in calls} == {precision}
    assert type(out["cache"]) is FastattnCache
