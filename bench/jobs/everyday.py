"""Embedding, reranking and training on short texts of mixed lengths, with `enable` and without.

Beside a padded batch stands the best that a user can do without us: sorted batches of 4.
"""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import transformers

import fastattn.transformers

from .. import targets
from ..lib import pretrained, samples
from ..lib.rows import Group, Result, Settings
from .measure import Calls, measure

BATCH, SMALL_BATCH = 32, 4
MEDIAN, LONGEST = 50, 256  # tokens; all-MiniLM-L6-v2 cuts a longer text
QUERY = "how does python find the value of a name"


def mixed(count: int, spread: float) -> list[int]:
    """Return rising lengths: the quantiles of a log-normal distribution."""
    quantiles = map(statistics.NormalDist(0, spread).inv_cdf, (np.arange(count) + 0.5) / count)
    return [min(round(MEDIAN * np.exp(x)), LONGEST) for x in quantiles]


def padding(lengths: Sequence[int]) -> float:
    batches = [lengths[i : i + BATCH] for i in range(0, len(lengths), BATCH)]
    return 1 - sum(lengths) / sum(len(batch) * max(batch) for batch in batches)


def _texts(tokenizer: Any, lengths: Sequence[int], spare: int = 2) -> list[str]:
    """Return texts that have those lengths once `spare` other tokens are added."""
    vocabulary = tokenizer.get_vocab()
    words = [x for x in samples.text().lower().split() if x.isalpha() and x in vocabulary]
    starts = np.random.default_rng(0).integers(len(words) - LONGEST, size=len(lengths))
    return [" ".join(words[i : i + n - spare]) for i, n in zip(starts, lengths, strict=True)]


def _each(
    model: Any, run: Callable[[Any, int], Any], warm: Callable[[Any], Any], is_padded: bool
) -> Calls:
    """`run` takes a model and a batch size. `warm` loads the code and weights of a model."""
    ours = fastattn.transformers.enable(pretrained.twin(model))
    warm(ours), warm(model)
    calls = {"fastattn": (ours, BATCH), "PyTorch: default": (model, BATCH)}
    calls |= {"sorted: batches of 4": (model, SMALL_BATCH)} if is_padded else {}
    return {name: functools.partial(run, *arguments) for name, arguments in calls.items()}


def embed(lengths: Sequence[int]) -> Calls:
    from sentence_transformers import SentenceTransformer

    model = pretrained.download(SentenceTransformer, "minilm", device="cpu")
    texts = _texts(model.tokenizer, lengths)

    def run(model: Any, batch: int) -> Any:
        return model.encode(texts, batch_size=batch)

    return _each(model, run, lambda model: model.encode([QUERY, "a"]), len(texts) > 1)


def rerank(lengths: Sequence[int]) -> Calls:
    from sentence_transformers import CrossEncoder

    model = pretrained.download(CrossEncoder, "reranker", device="cpu")
    spare = len(model.tokenizer(QUERY).input_ids) + 1
    pairs = [(QUERY, text) for text in _texts(model.tokenizer, lengths, spare)]

    def run(model: Any, batch: int) -> Any:
        return model.predict(pairs, batch_size=batch)

    return _each(model, run, lambda model: model.predict(pairs[:2]), True)


def train(lengths: Sequence[int]) -> Calls:
    """Both passes of a classifier. It has no dropout, which would send "sdpa" to a slower path."""
    torch.manual_seed(0)
    kind = transformers.AutoModelForSequenceClassification
    settings = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = pretrained.download(kind.from_pretrained, "minilm", **settings).train()
    tokenizer = pretrained.download(transformers.AutoTokenizer.from_pretrained, "minilm")
    texts = _texts(tokenizer, lengths)

    def run(model: Any, batch: int, texts: list[str] = texts) -> Any:
        model.zero_grad()
        for first in range(0, len(texts), batch):
            inputs = tokenizer(texts[first : first + batch], padding=True, return_tensors="pt")
            labels = inputs.attention_mask.sum(1) % 2
            (model(**inputs, labels=labels).loss * len(labels) / len(texts)).backward()
        return model.base_model.embeddings.position_embeddings.weight.grad

    return _each(model, run, lambda model: run(model, 2, texts[:2]), True)


def deberta(lengths: Sequence[int]) -> Calls:
    """The layers of DeBERTa-v3-base, with random weights and a small vocabulary."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 3072, "vocab_size": 1000}
    sizes |= {"num_hidden_layers": 12, "num_attention_heads": 12, "position_buckets": 256}
    config = transformers.DebertaV2Config(
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        share_att_key=True,
        norm_rel_ebd="layer_norm",
        position_biased_input=False,
        **sizes,
    )
    model = transformers.DebertaV2Model(config).eval().requires_grad_(False)
    ids = torch.randint(1, 1000, (1, *lengths))
    return _each(model, lambda model, _: model(ids)[0], lambda model: model(ids[:, :8]), False)


JOBS: dict[str, tuple[Callable[[Sequence[int]], Calls], list[int]]] = {
    "embed": (embed, mixed(BATCH, 0.68)),
    "rerank": (rerank, mixed(BATCH, 0.48)),
    "train": (train, mixed(BATCH, 0.68)),
    "corpus": (embed, mixed(15 * BATCH, 0.68)),
    "query": (embed, [12]),
    "deberta-512": (deberta, [512]),
    "deberta-2048": (deberta, [2048]),
}


def _row(name: str, settings: Settings) -> list[Result]:
    job, lengths = JOBS[name]
    make = functools.partial(job, lengths)
    (result,) = measure(make, settings, lambda _: targets.EVERYDAY[name], {"fastattn": 1e-3})
    result.figures["share: padding"] = padding(lengths)
    return [result]


GROUPS = {
    "everyday": Group(
        "Short texts of mixed lengths, with enable(), against Transformers' default attention.",
        {name: functools.partial(_row, name) for name in JOBS},
        quick="embed rerank query",
        seconds=6,
        rounds=2,
    )
}
