"""Pretrained Transformers models, which are downloaded from Hugging Face, and their inputs."""

import copy
import functools
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import fastattn.transformers

from . import samples
from .rows import Skipped

Inputs = dict[str, torch.Tensor]

MODELS = {
    "minilm": ("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "reranker": ("BertForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    "distilgpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2"),
    "smollm2": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "smollm2-base": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M"),
    "t5": ("T5ForConditionalGeneration", "google-t5/t5-small"),
    "whisper": ("WhisperForConditionalGeneration", "openai/whisper-tiny"),
    "dinov2": ("Dinov2Model", "facebook/dinov2-small"),
    "modernbert": ("ModernBertModel", "answerdotai/ModernBERT-base"),
    "mpnet": ("MPNetModel", "sentence-transformers/all-mpnet-base-v2"),
    "sam": ("SamModel", "facebook/sam-vit-base"),
}

fastattn.transformers.register()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
_unreachable: set[str] = set()  # without a network, each new try would wait again


def download(opener: Callable[..., Any], name: str, **settings: Any) -> Any:
    source = MODELS[name][1]
    if source not in _unreachable:
        try:
            return opener(source, **settings)
        except OSError:
            _unreachable.add(source)
    raise Skipped(f"{source} cannot be downloaded")


@functools.lru_cache(maxsize=1)
def _weights(name: str) -> Any:
    return download(
        getattr(transformers, MODELS[name][0]).from_pretrained, name, dtype=torch.float32
    )


def twin(model: Any) -> Any:
    """Return a copy that shares the weights: where they lie in memory affects speed."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def load(name: str, implementation: str | None = "fastattn") -> Any:
    """Return a float32 model. With None, it has the implementation that Transformers picks."""
    model = twin(_weights(name))
    if implementation:
        model.set_attn_implementation(implementation)
    return model


def tokens(name: str, count: int, text: str = "") -> torch.Tensor:
    """Return the first `count` tokens of a text: by default, of Python's own manual."""
    _weights(name)  # a missing model is a clearer reason to skip than a missing tokenizer
    words = (
        text or " ".join([topics["execmodel"], topics["specialnames"], *topics.values()])
    ).split()
    tokenizer, text = (
        download(transformers.AutoTokenizer.from_pretrained, name),
        " ".join(words[: 2 * count]),
    )
    return tokenizer(text, truncation=True, max_length=count, return_tensors="pt").input_ids[0]


def sample(name: str, count: int) -> Inputs:
    """Return a lifelike input of `count` tokens. For Whisper they are beside 30 s of sound."""
    if name == "dinov2":
        side = int(count**0.5) * _weights(name).config.patch_size
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return {"pixel_values": (torch.from_numpy(samples.photograph(side))[None] - mean) / spread}
    ids = tokens(name, count, samples.text())[None]
    if name != "whisper":
        return {"input_ids": ids}
    listen = download(transformers.AutoFeatureExtractor.from_pretrained, name)
    heard = listen(samples.babble(30), sampling_rate=samples.SAMPLE_RATE, return_tensors="pt")
    return {"input_features": heard.input_features, "decoder_input_ids": ids}


@torch.no_grad()
def hidden_states(model: Any, inputs: Inputs, implementation: str = "fastattn") -> torch.Tensor:
    model.set_attn_implementation(implementation)
    uncached = {"use_cache": False} if model.can_generate() else {}
    return model.base_model(**inputs, **uncached).last_hidden_state[0]


def watched(model: Any, inputs: Inputs, watch: Callable[..., None]) -> torch.Tensor:
    """Run the exact model, and show `watch` each attention's q, k, v, options, result and lse."""

    def attend(module: Any, q: Any, k: Any, v: Any, mask: None, **given: Any) -> Any:
        options = {"causal": module.is_causal, "scale": given.get("scaling")}
        out, lse = fastattn.attention(q, k, v, return_lse=True, **options)
        watch(q, k, v, options, out, lse)
        return torch.from_numpy(out).transpose(1, 2).contiguous(), None

    transformers.AttentionInterface.register("watched", attend)
    return hidden_states(model, inputs, "watched")
