"""Builds a small model of any type, by rewriting its default configuration field by field."""

import copy
import importlib
import re

import torch
import transformers
from transformers.models.auto import configuration_auto, modeling_auto

WIDTH, HEADS, HEAD, VOCABULARY, WINDOW = 64, 4, 16, 160, 6
#: Token numbers from here up are special. Inputs use those below.
FIRST_SPECIAL = 100
MOST_PARAMETERS = 40_000_000

DEPTH = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|^(\w+_)?(depth|layers)$")
NOT_DEPTH = re.compile(
    r"shared|dense|nextn|mtp|conv|feature|channel|per_|residual|lstm|pos_|feat_extract"
)
LAYER_NUMBERS = re.compile(r"(layers?|indexes|indices|idxs?|layer_ids|blocks)$")
#: The first pattern that a field's name matches gives the most that the field may be.
LIMITS = [
    (r"vocab|^hash_", VOCABULARY),
    (r"^(sliding_window(_size)?|attention_chunk_size|local_attention)$", WINDOW),
    (r"^(mamba_n_heads|mamba_num_heads|n_mamba_heads)$", 2 * WIDTH // HEAD),
    (r"^mamba_d_ssm$", 2 * WIDTH),
    (r"^mamba_d_head$", HEAD),
    (r"^(attn_layer_period|num_layers_per_stack)$", 2),
    (r"^attn_layer_offset$", 1),
    (r"^index_topk$", 8),
    (r"^upsample_groups$", WIDTH),
    (r"heads?(_encoder|_decoder)?$|^num_heads", HEADS),
    (r"^(qk_rope_head_dim|rotary_dim|qk_nope_head_dim)$", HEAD // 2),
    (r"head_?dim|head_size|d_head|^d_kv$|kv_channels|state_size|d_state|chunk_size", HEAD),
    (r"per_tok|top_?k$|top_k_experts|selected_experts|^moe_k$|per_token$", 2),
    (r"^(n_group|topk_group|n_groups|mamba_n_groups|first_k_dense_replace|num_dense_layers)$", 1),
    (r"kv_shared_layers|nextn|mtp_num|num_mtp", 0),
    (r"experts$|^expert_num", 4),
    (r"^(max_source_positions)$", 20),
    (r"position|image|patch|mel|codebook|kernel|stride|fft|hop|seq|rate|window|length", None),
    (r"size|dim|width|channels|rank|^d_|^n_(embd|inner)$|_features$|^dff$", WIDTH),
]
#: Fields that some defaults leave as None, though their model needs them.
LEFT_OPEN = {
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": WIDTH,
    "num_key_value_heads": HEADS,
}
LEFT_OPEN |= {
    "n_shared_experts": 1,
    "pad_token_id": 0,
    "vocab_size": VOCABULARY,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "head_dim": HEAD,
}
#: What the rules above cannot know about a type.
PECULIAR = {
    "bamba": {"attn_layer_indices": [1]},
    "chameleon": {"vocabulary_map": {"<image>": VOCABULARY - 1}},
    "deepseek_v4": {"head_dim": 64, "o_groups": 2},
    "dory": {"num_hidden_layers": 3, "layer_types": None}
    | dict.fromkeys(["n_input_layers", "n_recurrent_layers", "n_output_layers"], 1),
    "esm": {"pad_token_id": 1, "mask_token_id": FIRST_SPECIAL},
    "falcon_h1": {"mamba_d_head": HEAD},
    "glm5_next_text": {"index_kpool": 2},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": HEAD // 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "recurrent_gemma": {"num_hidden_layers": 3, "attention_window_size": WINDOW},
    "step3p5": {"sliding_window": WINDOW},
}
#: In order of preference: the classes that can generate come first.
HEADS_OF_MODELS = ("IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "CAUSAL_LM")


def model_types():
    return sorted(configuration_auto.CONFIG_MAPPING_NAMES)


def model_class(model_type):
    """Return the class that shows the most of a type."""
    tables = [getattr(modeling_auto, f"MODEL_FOR_{x}_MAPPING_NAMES") for x in HEADS_OF_MODELS]
    if model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        tables.pop()  # an encoder, though it can be made a decoder
    tables.append(modeling_auto.MODEL_MAPPING_NAMES)
    tables += [x for name, x in vars(modeling_auto).items() if name.startswith("MODEL_FOR_")]
    config_class = transformers.CONFIG_MAPPING[model_type]
    names = [
        table[model_type]
        for table in tables
        if type(table).__name__ == "OrderedDict" and model_type in table
    ]
    kinds = [getattr(transformers, x if isinstance(x, str) else x[0]) for x in names]
    source = importlib.import_module(config_class.__module__.replace("configuration_", "modeling_"))
    kinds += [
        x for x in vars(source).values() if isinstance(x, type) and "PreTrained" not in x.__name__
    ]
    for kind in kinds:
        if getattr(kind, "config_class", None) is config_class:
            return kind
    raise LookupError("no model has this configuration")


def small_config(model_type, narrow=True, **changes):
    """Return a configuration with few layers and tokens, and if `narrow` with few features."""
    default = transformers.CONFIG_MAPPING[model_type]()
    return type(default)(**_shrink(default.to_dict(), narrow, {}) | changes)


def build(kind, config, implementation):
    """Return a model in evaluation mode, with the same weights each time."""
    config = copy.deepcopy(config)
    config._attn_implementation = implementation
    torch.manual_seed(0)
    model = kind(config).float().eval()
    # Larger weights than a fresh model's, or attention is nearly uniform and its gates are shut.
    with torch.no_grad():
        for weight in model.parameters():
            if weight.is_floating_point() and weight.numel():
                if weight.ndim > 1 and weight[0].numel() > 1:
                    weight.normal_(0, weight[0].numel() ** -0.5)
                else:
                    weight.add_(0.2 * torch.randn_like(weight))
    return model


def check_size(kind, config, implementation):
    """Raise MemoryError if a model is too large, and whatever its construction would raise."""
    config = copy.deepcopy(config)
    config._attn_implementation = implementation
    with torch.device("meta"):
        count = sum(x.numel() for x in kind(config).parameters())
    if count > MOST_PARAMETERS:
        raise MemoryError(f"it still has {count:,} parameters")


def _shrink(fields, narrow, specials):
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict) and (name.endswith("config") or "model_type" in value):
            small[name] = _shrink(value, narrow, specials)
        elif re.search(r"token_(id|index)s?$|_token$|padding_idx", name):
            small[name] = _renumber(value, specials)
        elif type(value) is int:
            small[name] = _limit(name, value, narrow)
        else:
            small[name] = LEFT_OPEN.get(name) if value is None else value
    _drop_layers(fields, small)
    heads = fields.get("num_attention_heads")
    for name in ("num_key_value_heads", "num_kv_heads"):
        if narrow and type(heads) is type(fields.get(name)) is int and fields[name] < heads:
            small[name] = min(fields[name], HEADS // 2)
    if type(small.get("image_size")) is type(small.get("patch_size")) is int and narrow:
        small["image_size"] = min(small["image_size"], 4 * small["patch_size"])
    if narrow:
        _split_rotations(small)
    if fields.get("qk_rope_head_dim"):
        small.pop("head_dim", None)  # which latent attention derives
    for name in ("suppress_tokens", "begin_suppress_tokens"):
        small.pop(name, None)
    return small | PECULIAR.get(fields.get("model_type"), {})


def _renumber(value, specials):
    if isinstance(value, list):
        return [_renumber(x, specials) for x in value]
    if type(value) is int and value >= FIRST_SPECIAL:
        return specials.setdefault(value, FIRST_SPECIAL + len(specials))
    return value


def _limit(name, value, narrow):
    if DEPTH.search(name) and not NOT_DEPTH.search(name):
        return min(value, 2)
    for pattern, most in LIMITS if narrow else LIMITS[:2]:
        if re.search(pattern, name):
            if most in (HEADS, WIDTH) and "head" in name and value == 3:
                return HEADS
            return value if most is None else min(value, most)
    return value


def _drop_layers(fields, small):
    """Keep one layer of each kind, and cut the lists that describe or number the layers."""
    if isinstance(fields.get("depths"), list):
        small["depths"] = [min(x, 2) for x in fields["depths"]]
        return
    name = next((x for x in ("num_hidden_layers", "depth", "num_layers") if x in fields), None)
    lists = {key: x for key, x in fields.items() if isinstance(x, list | tuple)}
    depth = fields[name] if name else len(lists.get("layers_block_type", ()))
    if type(depth) is not int or depth <= 2:
        return
    by_layer = {key: x for key, x in lists.items() if len(x) == depth}
    kinds = [[x[i] for key, x in by_layer.items() if "type" in key] for i in range(depth)]
    kept = [i for i, kind in enumerate(kinds) if kinds.index(kind) == i][:4]
    kept = kept if len(kept) > 1 else [0, 1]
    if name:
        small[name] = len(kept)
    for key, values in lists.items():
        if key in by_layer:
            small[key] = [values[i] for i in kept]
        elif key in ("out_features", "out_indices", "stage_names"):
            del small[key]
        elif LAYER_NUMBERS.search(key) and values and all(type(x) is int for x in values):
            small[key] = [x for x in values if x < len(kept)] or [len(kept) - 1]
    if isinstance(overrides := fields.get("per_layer_config"), dict):
        overrides = {int(i): x for i, x in overrides.items()}
        small["per_layer_config"] = {
            new: _shrink(overrides[i], True, {}) for new, i in enumerate(kept) if i in overrides
        }


def _split_rotations(small):
    """Multimodal models share a head's rotary pairs among three axes."""
    rope = small.get("rope_parameters")
    if isinstance(rope, dict) and "rope_type" in rope:
        pairs = int(HEAD * rope.get("partial_rotary_factor", 1)) // 2
        if "mrope_section" in rope or re.search(
            r"vl|omni|glm4v|ocr|qwen3_5", small.get("model_type", "")
        ):
            third = pairs // 3
            small["rope_parameters"] = rope | {"mrope_section": [third, third, pairs - 2 * third]}
