"""Pretrained Transformers models, which are downloaded from Hugging Face, and text for them."""

from __future__ import annotations

import copy
import functools
import importlib.metadata
from pydoc_data.topics import topics
from typing import Any

from . import command

MODELS = {
    "minilm": ("BertModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "distilgpt2": ("GPT2LMHeadModel", "distilbert/distilgpt2"),
    "smollm2": ("LlamaForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "t5": ("T5ForConditionalGeneration", "google-t5/t5-small"),
    "whisper": ("WhisperModel", "openai/whisper-tiny"),
    "dinov2": ("Dinov2Model", "facebook/dinov2-small"),
    "modernbert": ("ModernBertModel", "answerdotai/ModernBERT-base"),
    "mpnet": ("MPNetModel", "sentence-transformers/all-mpnet-base-v2"),
    "sam": ("SamModel", "facebook/sam-vit-base"),
}


def start(threads: int) -> dict[str, str]:
    """Register fastattn, set PyTorch's threads, and return the libraries' versions."""
    command.require("torch", "transformers")
    import torch
    import transformers

    import fastattn.transformers

    fastattn.transformers.register()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    return {name: importlib.metadata.version(name) for name in ("torch", "transformers")}


@functools.lru_cache(maxsize=1)
def _weights(name: str) -> Any:
    import torch
    import transformers

    kind, source = MODELS[name]
    return getattr(transformers, kind).from_pretrained(source, dtype=torch.float32)


def load(name: str, implementation: str | None) -> Any:
    """Return a float32 model, on the implementation that Transformers picks if none is given.

    All share one copy of the weights: where they lie in memory affects speed.
    """
    model = _weights(name)
    model = copy.deepcopy(model, {id(x): x for x in model.parameters()})
    if implementation:
        model.set_attn_implementation(implementation)
    return model


def tokens(name: str, count: int) -> Any:
    """Return the first `count` tokens of Python's own manual."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[name][1])
    words = " ".join([topics["execmodel"], topics["specialnames"], *topics.values()]).split()
    text = " ".join(words[: 2 * count])
    return tokenizer(text, truncation=True, max_length=count, return_tensors="pt").input_ids[0]
