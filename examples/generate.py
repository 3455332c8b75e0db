"""Generate text greedily with a small language model, using NumPy and fastattn's KV cache.

Run it as: python examples/generate.py "Why is the sky blue?"
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from fastattn import KVCache

Array = NDArray[Any]


class SmolLM2:
    """The Llama architecture: grouped-query attention, rotary positions, RMS norm and SwiGLU."""

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    template = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    )

    def __init__(self, config: dict[str, Any], weights: dict[str, Array]) -> None:
        self.weights = {name.removeprefix("model."): w for name, w in weights.items()}
        self.eps, self.longest = config["rms_norm_eps"], config["max_position_embeddings"]
        self.head_dim = D = config["hidden_size"] // config["num_attention_heads"]
        self.frequencies = config["rope_theta"] ** (-np.arange(0, D, 2) / D)
        kv_heads, layers = config["num_key_value_heads"], config["num_hidden_layers"]
        self.caches = [KVCache(1, kv_heads, D) for _ in range(layers)]

    def linear(self, x: Array, name: str) -> Array:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x: Array, name: str) -> Array:
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        return x / rms * self.weights[f"{name}.weight"]

    def __call__(self, tokens: list[int], positions: Array) -> Array:
        """Add `tokens` to the caches, and return the scores of the next token."""
        angles = positions[:, None, None] * self.frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        def rotate(x: Array) -> Array:
            a, b = x[..., : self.head_dim // 2], x[..., self.head_dim // 2 :]
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        x = self.weights["embed_tokens.weight"][tokens]
        for i, cache in enumerate(self.caches):
            at, heads = f"layers.{i}", (1, len(x), -1, self.head_dim)
            h = self.norm(x, f"{at}.input_layernorm")
            q, k, v = (self.linear(h, f"{at}.self_attn.{n}_proj").reshape(heads) for n in "qkv")
            cache.append(rotate(k), v, layout="LHD")
            mixed = cache.attend(rotate(q), layout="LHD")
            x += self.linear(mixed.reshape(x.shape), f"{at}.self_attn.o_proj")
            h = self.norm(x, f"{at}.post_attention_layernorm")
            gate, up = (self.linear(h, f"{at}.mlp.{n}_proj") for n in ("gate", "up"))
            silu = gate / 2 * (1 + np.tanh(gate / 2))  # gate * sigmoid(gate), with no overflow
            x += self.linear(silu * up, f"{at}.mlp.down_proj")
        return self.linear(self.norm(x[-1], "norm"), "embed_tokens")


class DistilGPT2:
    """The GPT-2 architecture. It continues a text and does not chat."""

    repository, template = "distilbert/distilgpt2", "{}"

    def __init__(self, config: dict[str, Any], weights: dict[str, Array]) -> None:
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
        self.eps, self.longest = config["layer_norm_epsilon"], config["n_positions"]
        self.heads = H = config["n_head"]
        self.caches = [KVCache(1, H, config["n_embd"] // H) for _ in range(config["n_layer"])]

    def linear(self, x: Array, name: str) -> Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.eps)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def __call__(self, tokens: list[int], positions: Array) -> Array:
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        for i, cache in enumerate(self.caches):
            qkv = self.linear(self.norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            q, k, v = np.split(qkv.reshape(1, len(x), 3 * self.heads, -1), 3, axis=2)
            cache.append(k, v, layout="LHD")
            x += self.linear(cache.attend(q, layout="LHD").reshape(x.shape), f"h.{i}.attn.c_proj")
            h = self.linear(self.norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            gelu = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
            x += self.linear(gelu, f"h.{i}.mlp.c_proj")
        return self.weights["wte.weight"] @ self.norm(x[-1], "ln_f")


MODELS = {"smollm2": SmolLM2, "distilgpt2": DistilGPT2}


def as_float32(tensor: dict[str, Any]) -> Array:
    if tensor["dtype"] == "BF16":  # NumPy lacks this type, which is the top half of a float32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).reshape(tensor["shape"])
    return np.frombuffer(tensor["data"], np.float32).reshape(tensor["shape"])


def load(name: str) -> tuple[SmolLM2 | DistilGPT2, Tokenizer, int]:
    """Return a model, its tokenizer and the token that ends a text."""
    config, tokenizer, weights = (
        Path(hf_hub_download(MODELS[name].repository, file)).read_bytes()
        for file in ("config.json", "tokenizer.json", "model.safetensors")
    )
    config = json.loads(config)
    weights = {key: as_float32(tensor) for key, tensor in safetensors.deserialize(weights)}
    return MODELS[name](config, weights), Tokenizer.from_buffer(tokenizer), config["eos_token_id"]


def generate(model: SmolLM2 | DistilGPT2, tokens: list[int], count: int, end: int) -> Iterator[int]:
    """Yield up to `count` tokens that follow `tokens`. Only the first step reads all of those."""
    for cache in model.caches:
        cache.truncate(0)
    done = 0
    for _ in range(min(count, model.longest - len(tokens))):
        best = int(model(tokens, done + np.arange(len(tokens))).argmax())
        yield best
        if best == end:
            return
        done, tokens = done + len(tokens), [best]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", choices=MODELS, default="smollm2", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=100, help="at most; default: %(default)s")
    args = parser.parse_args()
    if args.tokens < 1:
        parser.error(f"--tokens must be at least 1, not {args.tokens}")
    try:
        model, tokenizer, end = load(args.model)
    except OSError as error:
        sys.exit(f"cannot fetch {MODELS[args.model].repository}; try another --model: {error}")
    prompt = tokenizer.encode(model.template.format(args.prompt)).ids
    if not 0 < len(prompt) < model.longest:
        parser.error(f"the prompt has {len(prompt)} tokens, but must have 1 to {model.longest - 1}")

    stream = DecodeStream(skip_special_tokens=True)  # Holds back a character until it is whole.
    times = [time.perf_counter()]
    for token in generate(model, prompt, args.tokens, end):
        times.append(time.perf_counter())
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print(f"\n\nprompt: {len(prompt)} tokens in {times[1] - times[0]:.2f} s")
    if later := len(times) - 2:
        print(f"generation: {later / (times[-1] - times[1]):.1f} tokens/s")


if __name__ == "__main__":
    main()
