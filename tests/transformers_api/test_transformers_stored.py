"""`FastattnCache` in another type than the model's, which attention reads in place."""

import copy
import pickle
from unittest import mock

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from model_support import pair, saved_and_loaded  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_support import small_model  # noqa: E402
from transformers import DynamicCache, EncoderDecoderCache  # noqa: E402

from fastattn import KVCache  # noqa: E402
from fastattn.transformers import FastattnCache  # noqa: E402

TOKENS = torch.arange(2 * 90).reshape(2, -1) ** 2 % 47 + 3  # more than a page
LEFT_PADDED = (torch.arange(90) >= torch.tensor([[7], [0]])).long()
GREEDY = {"max_new_tokens": 5, "min_new_tokens": 5, "return_dict_in_generate": True}
GREEDY |= {"output_logits": True}
NEAR = {"rtol": 2e-4, "atol": 2e-4}


def cached(model, dtype):
    cache = FastattnCache(model.config, dtype=dtype)
    if model.config.is_encoder_decoder:
        cache = EncoderDecoderCache(cache, DynamicCache(config=model.config))
    return {"cache": cache}


def counting_copies():
    return mock.patch.object(KVCache, "read", autospec=True, side_effect=KVCache.read)


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_wider_type_gives_the_same_logits_in_place(name, beams):
    model = small_model(name)
    settings = GREEDY | {"attention_mask": LEFT_PADDED, "num_beams": beams}
    with counting_copies() as read:
        given = model.generate(TOKENS, **settings, **cached(model, torch.float64))
    wanted = model.generate(TOKENS, **settings, cache_implementation="dynamic")
    assert torch.equal(given.sequences, wanted.sequences)
    assert_close(given.logits, wanted.logits, **NEAR)
    assert not read.called


@pytest.mark.parametrize(
    ("dtype", "ceiling"),
    [("float32", 1e-5), (torch.float16, 3e-3), ("bfloat16", 3e-2), ("int8", 5e-2), ("int4", 0.5)],
)
@torch.no_grad()
def test_each_type_is_as_close_as_its_rounding(dtype, ceiling):
    model = small_model("gemma2", initializer_range=0.1)
    cache, wanted = cached(model, dtype), model(TOKENS, LEFT_PADDED).logits[:, 80:]
    with counting_copies() as read:
        parts = [
            model(TOKENS[:, start:end], LEFT_PADDED[:, :end], **cache).logits
            for start, end in ((0, 80), (80, 81), (81, 89), (89, 90))
        ]
    assert not read.called
    assert (torch.cat(parts[1:], dim=1) - wanted).norm() <= ceiling * wanted.norm()


@pytest.mark.parametrize("dtype", ["int4", "int8"])
@pytest.mark.parametrize("ends", [(270,), (20, 100, 270)], ids=["whole", "in chunks"])
@torch.no_grad()
def test_a_left_padded_row_is_stored_as_without_padding(dtype, ends):
    model, ids = small_model("mistral", sliding_window=None), TOKENS.repeat(1, 4)
    mask = torch.arange(360) >= torch.tensor([[71], [3]])
    caches = cached(model, dtype), {"cache": DynamicCache(config=model.config)}
    for start, end in zip((0, *ends), ends, strict=False):
        for cache in caches:
            model(ids[:, start:end], mask[:, :end], **cache)
    ours, exact = (cache["cache"].layers[0] for cache in caches)
    for row, first in enumerate((71, 3)):
        lone = KVCache(1, 2, 8, dtype=dtype)
        lone.append(exact.keys[None, row, :, first:], exact.values[None, row, :, first:])
        keys, values = (torch.as_tensor(x)[0] for x in lone.read())
        assert torch.equal(ours.keys[row, :, first:], keys)
        assert torch.equal(ours.values[row, :, first:], values)
        assert_close(ours.keys[row, :, first], exact.keys[row, :, first], rtol=1e-5, atol=1e-5)
        assert_close(ours.keys[row, :, :first], exact.keys[row, :, :first], rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma2", "gpt-oss", "chunks", "t5"])
@pytest.mark.parametrize("later", ["padding", "holes", "no mask"])
@torch.no_grad()
def test_rows_stored_without_their_padding_give_the_same_logits(name, later):
    """So few tokens are not rounded."""
    model = pair("Llama4ForCausalLM")[0] if name == "chunks" else small_model(name)
    mask = torch.arange(90) >= torch.tensor([[7], [2]])

    def run(cache):
        results = []
        for start, end in ((0, 4), (4, 9), (9, 10), (10, 50), (50, 51)):
            kept = mask[:, :end].clone()
            kept[:, 8:9] = not (later == "holes" and start > 8)
            given = None if later == "no mask" and start > 8 else kept
            inputs = {"input_ids": TOKENS[:, start:end], "attention_mask": given}
            if name == "t5":
                inputs = {f"decoder_{key}": x for key, x in inputs.items()} | {"input_ids": TOKENS}
            results.append(model(**inputs, **cache).logits[kept[:, start:]])
            if end == 10:
                cache["cache"].reorder_cache(torch.tensor([0, 1]))
                cache["cache"] = pickle.loads(pickle.dumps(cache["cache"]))
        return results

    with counting_copies() as read:
        assert_close(run(cached(model, "int4")), run(cached(model, None)), **NEAR)
    # A structured mask or bias cannot be shifted, and gets copies.
    assert name in ("chunks", "t5") or later == "no mask" or not read.called


@torch.no_grad()
def test_rows_stored_without_their_padding_can_be_reordered_and_cropped():
    model, order = small_model("mistral", sliding_window=None), torch.tensor([1, 0, 0])
    results = []
    for dtype in ("int4", None):
        cache = model(TOKENS[:, :20], LEFT_PADDED[:, :20], **cached(model, dtype)).cache
        cache.reorder_cache(order)
        cache.crop(-16)  # into the padding
        logits = model(TOKENS[order, 4:30], LEFT_PADDED[order, :30], cache=cache).logits
        results.append((logits[:, 3:], cache.layers[1].keys, cache.layers[1].values))
    assert_close(*results, **NEAR)


@pytest.mark.parametrize("model_type", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@torch.no_grad()
def test_a_model_in_a_half_type(model_type, dtype):
    model = small_model("mistral", initializer_range=0.1).to(model_type)
    cache = cached(model, dtype)
    model(TOKENS[:, :-1], **cache)
    given, wanted = model(TOKENS[:, -1:], **cache).logits, model(TOKENS).logits[:, -1:]
    assert given.dtype == cache["cache"].layers[0].keys.dtype == model_type
    assert (given - wanted).norm() < 0.05 * wanted.norm()


@pytest.mark.parametrize(
    "kind", ["Llama4ForCausalLM", "DiffLlamaForCausalLM", "DeepseekV3ForCausalLM"]
)
def test_chunks_and_models_that_work_on_their_cached_keys(kind):
    ours, eager = pair(kind)
    given = ours.generate(TOKENS, **GREEDY, **cached(ours, "float64"))
    assert_close(given.logits, eager.generate(TOKENS, **GREEDY).logits, **NEAR)


@pytest.mark.parametrize("dtype", [None, "int8", "int4"])
@torch.no_grad()
def test_every_copy_is_independent_and_keeps_the_bits(dtype):
    model = small_model("gemma2")
    cache = model(TOKENS[:, :80], **cached(model, dtype))["cache"]
    ways = copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded
    twins = [way(cache) for way in ways]
    wanted = model(TOKENS[:, 80:], cache=cache).logits
    for twin in twins:
        assert torch.equal(model(TOKENS[:, 80:], cache=twin).logits, wanted)


@pytest.mark.parametrize("then", ["eager", "sdpa"])
@torch.no_grad()
def test_another_implementation_reads_it(then):
    model = small_model("mistral")
    cache = model(TOKENS[:, :80], **cached(model, "float64"))["cache"]
    model.set_attn_implementation(then)
    given = model(TOKENS[:, 80:], cache=cache).logits
    assert_close(given, model(TOKENS).logits[:, 80:], **NEAR)


def test_a_refused_token_leaves_the_layer_as_it_was():
    cache = FastattnCache(transformers.Gemma2Config(num_hidden_layers=2), dtype="int8")
    for i in (0, 1):
        cache.update(*torch.ones(2, 1, 2, 3, 8), i)
        with pytest.raises(ValueError, match="finite"):
            cache.update(*torch.full((2, 1, 2, 1, 8), torch.nan), i)
        assert cache.get_seq_length(i) == cache.layers[i].keys.shape[2] == 3


@pytest.mark.parametrize("dtype", ["int2", torch.int32, 8])
def test_an_unknown_type_is_refused(dtype):
    with pytest.raises(TypeError, match="dtype"):
        FastattnCache(transformers.LlamaConfig(), dtype=dtype)


@pytest.mark.models
@torch.no_grad()
def test_smollm2_on_int8():
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(
        source, attn_implementation="fastattn", dtype=torch.float32
    )
    ids = transformers.AutoTokenizer.from_pretrained(source)(KVCache.__doc__, return_tensors="pt")
    ids, cache = ids.input_ids[:, :160], cached(model, "int8")
    with counting_copies() as read:
        given = torch.cat([model(part, **cache).logits for part in ids.split(40, dim=1)], dim=1)
    given, wanted = given.log_softmax(-1), model(ids).logits.log_softmax(-1)
    assert not read.called
    assert 0 < (wanted.exp() * (wanted - given)).sum(-1).mean() < 1.5e-4
