"""Generate text greedily with a small language model, using NumPy and fastattn's KV cache.

Run it as: python examples/generate.py "Why is the sky blue?" --cache int8 --continuations 3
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
from numpy.typing import ArrayLike, NDArray
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from fastattn import KVCache

Array = NDArray[Any]
CACHE_TYPES = ("float32", "float16", "bfloat16", "int8", "int4")


class SmolLM2:
    """The Llama architecture: grouped-query attention, rotary positions, RMS norm and SwiGLU."""

    repository = "HuggingFaceTB/SmolLM2-135M-Instruct"
    template = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    )

    def __init__(
        self, config: dict[str, Any], weights: dict[str, Array], cache: str = "float32"
    ) -> None:
        self.weights = {name.removeprefix("model."): w for name, w in weights.items()}
        self.eps, self.longest = config["rms_norm_eps"], config["max_position_embeddings"]
        self.head_dim = D = config["hidden_size"] // config["num_attention_heads"]
        self.frequencies = config["rope_theta"] ** (-np.arange(0, D, 2) / D)
        kv_heads, layers = config["num_key_value_heads"], config["num_hidden_layers"]
        self.caches = [KVCache(1, kv_heads, D, dtype=cache) for _ in range(layers)]

    def linear(self, x: Array, name: str) -> Array:
        return x @ self.weights[f"{name}.weight"].T

    def norm(self, x: Array, name: str) -> Array:
        rms = np.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        return x / rms * self.weights[f"{name}.weight"]

    def __call__(self, tokens: ArrayLike, positions: Array) -> Array:
        """Add `tokens`, (n,) or (batch, n), to the caches. Return the scores of the next token."""
        tokens, n = np.asarray(tokens), len(positions)
        angles = positions[:, None, None] * self.frequencies
        cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

        def rotate(x: Array) -> Array:
            a, b = x[..., : self.head_dim // 2], x[..., self.head_dim // 2 :]
            return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        x = self.weights["embed_tokens.weight"][tokens.ravel()]
        for i, cache in enumerate(self.caches):
            at, heads = f"layers.{i}", (len(x) // n, n, -1, self.head_dim)
            h = self.norm(x, f"{at}.input_layernorm")
            q, k, v = (self.linear(h, f"{at}.self_attn.{n}_proj").reshape(heads) for n in "qkv")
            cache.append(rotate(k), v, layout="LHD")
            mixed = cache.attend(rotate(q), layout="LHD")
            x += self.linear(mixed.reshape(x.shape), f"{at}.self_attn.o_proj")
            h = self.norm(x, f"{at}.post_attention_layernorm")
            gate, up = (self.linear(h, f"{at}.mlp.{n}_proj") for n in ("gate", "up"))
            silu = gate / 2 * (1 + np.tanh(gate / 2))  # gate * sigmoid(gate), with no overflow
            x += self.linear(silu * up, f"{at}.mlp.down_proj")
        last = x.reshape(*tokens.shape, -1)[..., -1, :]
        return self.linear(self.norm(last, "norm"), "embed_tokens")


class DistilGPT2:
    """The GPT-2 architecture. It continues a text and does not chat."""

    repository, template = "distilbert/distilgpt2", "{}"

    def __init__(
        self, config: dict[str, Any], weights: dict[str, Array], cache: str = "float32"
    ) -> None:
        self.weights = {name.removeprefix("transformer."): w for name, w in weights.items()}
        self.eps, self.longest = config["layer_norm_epsilon"], config["n_positions"]
        self.heads = H = config["n_head"]
        D, layers = config["n_embd"] // H, config["n_layer"]
        self.caches = [KVCache(1, H, D, dtype=cache) for _ in range(layers)]

    def linear(self, x: Array, name: str) -> Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def norm(self, x: Array, name: str) -> Array:
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.eps)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def __call__(self, tokens: ArrayLike, positions: Array) -> Array:
        tokens, n = np.asarray(tokens), len(positions)
        x = self.weights["wte.weight"][tokens] + self.weights["wpe.weight"][positions]
        x = x.reshape(tokens.size, -1)
        for i, cache in enumerate(self.caches):
            qkv = self.linear(self.norm(x, f"h.{i}.ln_1"), f"h.{i}.attn.c_attn")
            q, k, v = np.split(qkv.reshape(len(x) // n, n, 3 * self.heads, -1), 3, axis=2)
            cache.append(k, v, layout="LHD")
            x += self.linear(cache.attend(q, layout="LHD").reshape(x.shape), f"h.{i}.attn.c_proj")
            h = self.linear(self.norm(x, f"h.{i}.ln_2"), f"h.{i}.mlp.c_fc")
            gelu = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
            x += self.linear(gelu, f"h.{i}.mlp.c_proj")
        last = x.reshape(*tokens.shape, -1)[..., -1, :]
        return self.norm(last, "ln_f") @ self.weights["wte.weight"].T


MODELS = {"smollm2": SmolLM2, "distilgpt2": DistilGPT2}


def as_float32(tensor: dict[str, Any]) -> Array:
    if tensor["dtype"] == "BF16":  # NumPy lacks this type, which is the top half of a float32.
        bits = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).reshape(tensor["shape"])
    return np.frombuffer(tensor["data"], np.float32).reshape(tensor["shape"])


def load(name: str, cache: str = "float32") -> tuple[SmolLM2 | DistilGPT2, Tokenizer, int]:
    """Return a model, its tokenizer and the token that ends a text."""
    config, tokenizer, weights = (
        Path(hf_hub_download(MODELS[name].repository, file)).read_bytes()
        for file in ("config.json", "tokenizer.json", "model.safetensors")
    )
    config = json.loads(config)
    weights = {key: as_float32(tensor) for key, tensor in safetensors.deserialize(weights)}
    model = MODELS[name](config, weights, cache)
    return model, Tokenizer.from_buffer(tokenizer), config["eos_token_id"]


def continue_several(
    model: SmolLM2 | DistilGPT2, tokens: list[int], count: int, end: int, continuations: int
) -> Iterator[dict[int, int]]:
    """For up to `count` steps, yield the next token of each continuation that has not ended.

    They start with the likeliest first tokens, and go on greedily. The prompt is read once, and
    they all share its pages.
    """
    for cache in model.caches:
        cache.reorder([0])
        cache.truncate(0)
    chosen = np.argsort(-model(tokens, np.arange(len(tokens))), kind="stable")[:continuations]
    numbers, parents = np.arange(len(chosen)), np.zeros(len(chosen), int)
    last = min(len(tokens) + count, model.longest) - 1
    for position in range(len(tokens), last + 1):
        yield dict(zip(numbers.tolist(), chosen.tolist(), strict=True))
        going = chosen != end
        if position == last or not going.any():
            return
        for cache in model.caches:
            cache.reorder(parents[going])  # forks the prompt, and later drops what has ended
        chosen = model(chosen[going, None], np.array([position])).argmax(-1)
        numbers, parents = numbers[going], np.arange(len(chosen))


def generate(model: SmolLM2 | DistilGPT2, tokens: list[int], count: int, end: int) -> Iterator[int]:
    """Yield up to `count` tokens that follow `tokens`. Only the first step reads all of those."""
    for step in continue_several(model, tokens, count, end, 1):
        yield step[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", choices=MODELS, default="smollm2", help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=100, help="at most; default: %(default)s")
    parser.add_argument("--cache", choices=CACHE_TYPES, default="float32", help="its type")
    parser.add_argument("--continuations", type=int, default=1, help="default: %(default)s")
    args = parser.parse_args()
    for name in ("tokens", "continuations"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1, not {getattr(args, name)}")
    try:
        model, tokenizer, end = load(args.model, args.cache)
    except OSError as error:
        sys.exit(f"cannot fetch {MODELS[args.model].repository}; try another --model: {error}")
    prompt = tokenizer.encode(model.template.format(args.prompt)).ids
    if not 0 < len(prompt) < model.longest:
        parser.error(f"the prompt has {len(prompt)} tokens, but must have 1 to {model.longest - 1}")

    stream = DecodeStream(skip_special_tokens=True)  # Holds back a character until it is whole.
    texts: dict[int, list[int]] = {}
    times = [time.perf_counter()]
    for step in continue_several(model, prompt, args.tokens, end, args.continuations):
        times.append(time.perf_counter())
        for number, token in step.items():
            texts.setdefault(number, []).append(token)
        if 0 in step:  # the first is shown as it grows
            print(stream.step(tokenizer, step[0]) or "", end="", flush=True)
    for number in range(1, len(texts)):
        print(f"\n\n--- continuation {number + 1}\n{tokenizer.decode(texts[number])}", end="")
    print(f"\n\nprompt: {len(prompt)} tokens in {times[1] - times[0]:.2f} s")
    if later := sum(len(text) - 1 for text in texts.values()):
        print(f"generation: {later / (times[-1] - times[1]):.1f} tokens/s")
    print(f"cache: {sum(cache.nbytes for cache in model.caches) / 1e6:.1f} MB of {args.cache}")


if __name__ == "__main__":
    main()
