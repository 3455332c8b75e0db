"""Embed sentences with all-MiniLM-L6-v2, without PyTorch, and print how alike they are.

Run it as: python examples/embed.py "A first sentence." "A second one." --map attention.png
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from safetensors.numpy import load_file
from tokenizers import Encoding, Tokenizer

from fastattn.layers import EncoderLayer

Array = NDArray[Any]
REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 256  # tokens; the model's publishers cut a text here
SENTENCES = [
    "The cat chased the mouse because it was hungry.",
    "A kitten hunts for its dinner.",
    "Interest rates rose again in March.",
]
# PyTorch's name for each part of a layer, and BERT's.
NAMES = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


def bert_layer(weights: dict[str, Array], prefix: str, config: dict[str, Any]) -> EncoderLayer:
    renamed = {}
    for kind in "weight", "bias":
        qkv = [weights[f"{prefix}attention.self.{n}.{kind}"] for n in ("query", "key", "value")]
        renamed[f"self_attn.in_proj_{kind}"] = np.concatenate(qkv)
        renamed |= {f"{new}.{kind}": weights[f"{prefix}{old}.{kind}"] for new, old in NAMES.items()}
    return EncoderLayer.from_state_dict(
        renamed,
        num_heads=config["num_attention_heads"],
        norm_first=False,
        activation=config["hidden_act"],
        eps=config["layer_norm_eps"],
    )


class MiniLM:
    def __init__(self) -> None:
        config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()
        self.tokenizer.enable_truncation(LONGEST)
        weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
        self.tables = {k.removeprefix("embeddings."): weights[k] for k in weights if "embed" in k}
        self.eps = config["layer_norm_eps"]
        self.layers = [
            bert_layer(weights, f"encoder.layer.{i}.", config)
            for i in range(config["num_hidden_layers"])
        ]

    def inputs(self, encodings: list[Encoding]) -> Array:
        """Return the vectors that enter the first layer."""
        ids, tables = np.array([e.ids for e in encodings]), self.tables
        x = tables["word_embeddings.weight"][ids] + tables["token_type_embeddings.weight"][0]
        x += tables["position_embeddings.weight"][: ids.shape[1]]
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + self.eps)
        return x * tables["LayerNorm.weight"] + tables["LayerNorm.bias"]

    def embed(self, sentences: list[str]) -> Array:
        """Return a unit vector for each sentence: the direction of its tokens' mean."""
        encodings = self.tokenizer.encode_batch(sentences)
        x, real = self.inputs(encodings), np.array([e.attention_mask for e in encodings], bool)
        for layer in self.layers:
            x = layer(x, key_mask=real)
        total = x.sum(axis=1, where=real[..., None])
        return total / np.linalg.norm(total, axis=1, keepdims=True)

    def attention(self, sentence: str) -> tuple[list[str], Array]:
        """Return a sentence's tokens, and the weights as (layers, heads, tokens, tokens)."""
        encoding = self.tokenizer.encode(sentence)
        x, maps = self.inputs([encoding])[0], []
        for layer in self.layers:
            x, weights = layer(x, return_weights=True)
            maps.append(weights)
        return encoding.tokens, np.stack(maps)


def draw(model: MiniLM, sentence: str, path: str) -> None:
    """Save a picture of some (layer, head) pairs."""
    from fastattn.plot import attention_map

    heads = (0, 2), (2, 1), (5, 11)
    tokens, maps = model.attention(sentence)
    titles = [f"layer {layer}, head {head}" for layer, head in heads]
    figure = attention_map([maps[h] for h in heads], tokens, tokens, head_titles=titles, columns=3)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    parser.add_argument("--map", metavar="FILE", help="draw three heads on the first sentence")
    args = parser.parse_args()
    try:
        model = MiniLM()
    except OSError as error:
        sys.exit(f"cannot fetch {REPOSITORY}: {error}")
    vectors = model.embed(args.sentences)
    print("cosine similarities:")
    for sentence, row in zip(args.sentences, vectors @ vectors.T, strict=True):
        print(*(f"{x:6.3f}" for x in row), "", sentence)
    if args.map:
        draw(model, args.sentences[0], args.map)


if __name__ == "__main__":
    main()
