"""The Transformers models and caches that a release pickles, and what is asked of each."""

import functools

import torch
import transformers
from stored_objects import numbers

import fastattn.transformers
from fastattn.transformers import FastattnCache

SIZES = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
TEXT = SIZES | {"vocab_size": 12, "intermediate_size": 4, "max_position_embeddings": 160}
DECODER = TEXT | {"num_key_value_heads": 1, "eos_token_id": None}
T5 = {"vocab_size": 12, "d_model": 8, "d_kv": 4, "d_ff": 4, "num_layers": 1, "num_heads": 2}
T5 |= {"num_decoder_layers": 1, "relative_attention_num_buckets": 8, "eos_token_id": None}
T5 |= {"relative_attention_max_distance": 9, "decoder_start_token_id": 0}
SAM = SIZES | {"image_size": 6, "patch_size": 1, "window_size": 4, "global_attn_indexes": [0]}
SAM |= {"mlp_dim": 4, "output_channels": 4}

# Over 32 tokens, so that masks and biases stay structures. The prompt fills two pages.
PROMPT = torch.arange(2 * 132).reshape(2, -1) ** 2 % 7 + 3
IDS = PROMPT[:, :36]
PADDED = {
    "input_ids": IDS,
    "attention_mask": (torch.arange(36) < torch.tensor([[36], [20]])).long(),
}
PAIRS = PADDED | {"decoder_input_ids": IDS.flip(1)}
IMAGE = {"pixel_values": torch.from_numpy(numbers(1, 3, 6, 6))}

# Each model's class, settings, implementation and inputs. Falcon gets a hook, which pickles name.
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER, "fastattn", PADDED),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 80}, "fastattn", PADDED),
    "bert": ("BertModel", TEXT, "fastattn_high", PADDED),
    "falcon": ("FalconModel", SIZES | {"vocab_size": 12}, "fastattn_low", PADDED),
    "t5": ("T5ForConditionalGeneration", T5, "fastattn", PAIRS),
    "mt5": ("MT5Model", T5, "fastattn", PAIRS),
    "mpnet": ("MPNetModel", TEXT, "fastattn", PADDED),
    "sam": ("SamVisionModel", SAM, "fastattn", IMAGE),
    "sam_hq": ("SamHQVisionModel", SAM, "fastattn", IMAGE),
}


def build(name):
    fastattn.transformers.register()
    title, settings, implementation, _ = MODELS[name]
    kind = getattr(transformers, title)
    model = kind._from_config(kind.config_class(**settings), attn_implementation=implementation)
    for seed, (_, weight) in enumerate(sorted(model.named_parameters())):
        weight.data = torch.from_numpy(numbers(*weight.shape, seed=seed) / 2)
    return model.eval()


def _use_model(name, model):
    """A call that needs gradients is exact at every precision."""
    *_, implementation, inputs = MODELS[name]
    assert model.config._attn_implementation == implementation
    return [model(**inputs)[0].detach().numpy()]


def _used(name):
    model = build(name)
    _use_model(name, model)
    return model


def _generated(name, dtype=None, **settings):
    """Return the cache that `generate` does: its own, or for a `dtype` one that it was given."""
    model = build(name)
    if dtype:
        settings["cache"] = FastattnCache(model.config, dtype=dtype)
    out = model.generate(PROMPT, max_new_tokens=3, return_dict_in_generate=True, **settings)
    assert isinstance(getattr(out.cache, "self_attention_cache", out.cache), FastattnCache)
    return out.cache


def _filled(name):
    model = build(name)
    with torch.no_grad():
        return model(PROMPT, cache=FastattnCache(model.config)).cache


def _opened(name):
    """Return an integer cache whose keys have been looked at, so that it also holds copies."""
    cache = _generated(name, "int8")
    assert cache.layers[0].keys is not None
    return cache


@torch.no_grad()
def _use_cache(name, cache):
    """Take a step, swap the sequences, take another, and read the keys and values."""
    model, layer = build(name), getattr(cache, "self_attention_cache", cache).layers[0]
    step = {"input_ids": IDS[:, :1]}
    if name == "t5":
        step = {"input_ids": PROMPT, "decoder_input_ids": IDS[:, :1]}
    first = model(**step, cache=cache).logits
    cache.reorder_cache(torch.tensor([1, 0]))
    second = model(**step, cache=cache).logits
    length = torch.tensor(cache.get_seq_length())
    return [x.numpy() for x in (first, second, length, layer.keys, layer.values)]


def _entry(make, use, name, *arguments):
    return functools.partial(make, name, *arguments), functools.partial(use, name)


# As in stored_objects.py.
OBJECTS = {f"transformers_{name}": _entry(_used, _use_model, name) for name in MODELS} | {
    "transformers_cache": _entry(_filled, _use_cache, "llama"),
    "transformers_cache_generated": _entry(_generated, _use_cache, "llama"),
    "transformers_cache_generated_sliding": _entry(_generated, _use_cache, "mistral"),
    "transformers_cache_generated_t5": _entry(_generated, _use_cache, "t5"),
    "transformers_cache_float16": _entry(_generated, _use_cache, "llama", "float16"),
    "transformers_cache_int8": _entry(_generated, _use_cache, "llama", "int8"),
    "transformers_cache_int8_opened": _entry(_opened, _use_cache, "llama"),
    "transformers_cache_int4_sliding": _entry(_generated, _use_cache, "mistral", "int4"),
}


class _Logits(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.model = build(name)

    def forward(self, input_ids, attention_mask):
        """The second row holds two packed documents."""
        bounds = torch.tensor([0, 36, 50, 72])
        packing = {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
        return self.model(input_ids, attention_mask, use_cache=False, **packing).logits


PROGRAMS = {"transformers_graph": functools.partial(_Logits, "llama")}


def inputs(seed):
    return (IDS + seed) % 12, torch.ones_like(IDS)


@torch.no_grad()
def use_graph(name, graph):
    return [graph(*inputs(20)).numpy()]
