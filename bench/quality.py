"""What the lower precisions and the integer caches do to each layer, and to a whole model.

A layer's error is the root mean square of its attention's difference from the exact one, on the
exact model's q, k and v, over the root mean square of the result. "bfloat16" there rounds q, k and
v; in the whole model it rounds every weight and activation. KL is the mean over tokens, in nats,
from the exact float32 model. A cache is read by a prompt, and then by single steps. The inputs are
in bench/lib/samples.py, and the models are downloaded from Hugging Face.
"""

from __future__ import annotations

import argparse
import statistics
from collections import defaultdict
from typing import Any

import numpy as np

import fastattn

from . import targets
from .lib import command

SMOLLM2 = "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M"
# Each row's model, and its tokens.
ROWS = {
    "precision-smollm2": (*SMOLLM2, 4096),
    "precision-minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", 512),
    "precision-whisper": ("AutoModelForSpeechSeq2Seq", "openai/whisper-tiny", 448),
    "precision-dinov2": ("AutoModel", "facebook/dinov2-small", 1370),
    "cache-smollm2": (*SMOLLM2, 2048),
    "cache-distilgpt2": ("AutoModelForCausalLM", "distilbert/distilgpt2", 1024),
}
PRECISIONS, CACHES, STEPS = ("high", "low"), ("int8", "int4"), 128

MOST_ERROR = targets.PRECISION_CEILINGS | {"int8": 1.2e-2, "int4": 0.18}
MOST_KL = {"high": 2e-5, "int8": 1.5e-4, "int4": 3e-2}
LOW_OVER_BFLOAT16 = 1.5  # in KL

Layers = dict[str, dict[str, list[float]]]  # by arithmetic, then "error" or "lse", then layer
Effects = dict[str, dict[str, float]]


def _note(layers: Layers, name: str, got: Any, out: Any, lse: Any) -> None:
    layers[name]["error"].append(float(np.linalg.norm(got[0] - out) / np.linalg.norm(out)))
    layers[name]["lse"].append(float(np.sqrt(np.mean((got[1] - lse) ** 2))))


def _precisions(model: Any, inputs: Any, layers: Layers) -> Effects:
    from .lib import quality_models as models

    def watch(q: Any, k: Any, v: Any, options: Any, *exact: Any) -> None:
        options = options | {"return_lse": True}
        for name in PRECISIONS:
            _note(layers, name, fastattn.attention(q, k, v, precision=name, **options), *exact)
        rounded = (x.bfloat16().float() for x in (q, k, v))
        _note(layers, "bfloat16", fastattn.attention(*rounded, **options), *exact)

    exact = models.watched(model, inputs, watch)
    effects = {
        name: models.effect(model, models.hidden_states(model, inputs, f"fastattn_{name}"), exact)
        for name in PRECISIONS
    }
    hidden, head = models.in_bfloat16(model, inputs)
    return effects | {"bfloat16": models.effect(model, hidden, exact, head)}


def _caches(model: Any, inputs: Any, layers: Layers) -> Effects:
    from .lib import quality_models as models

    ids = inputs["input_ids"]
    first = ids.shape[1] - STEPS
    parts = {"prompt": slice(first), "steps": slice(first, None)}

    def watch(q: Any, k: Any, v: Any, options: Any, out: Any, lse: Any) -> None:
        for dtype in CACHES:
            cache, results = fastattn.KVCache(1, k.shape[1], k.shape[3], dtype=dtype), []
            for tokens in [parts["prompt"], *(slice(i, i + 1) for i in range(first, ids.shape[1]))]:
                cache.append(k[:, :, tokens], v[:, :, tokens])
                results.append(cache.attend(q[:, :, tokens], return_lse=True, **options))
            whole = [np.concatenate(x, axis=2) for x in zip(*results, strict=True)]
            for name, tokens in parts.items():
                got = [x[:, :, tokens] for x in whole]
                _note(layers, f"{dtype}, {name}", got, out[:, :, tokens], lse[:, :, tokens])

    exact = models.watched(model, inputs, watch)
    return {
        f"{dtype}, {name}": models.effect(model, got, exact[parts[name]])
        for dtype in CACHES
        for name, got in zip(parts, models.generated(model, ids, STEPS, dtype), strict=True)
    }


def _verdicts(name: str, layers: Layers, effects: Effects) -> str:
    kind, checks = name.partition(",")[0], []
    if kind in MOST_ERROR:
        checks.append(("error", max(layers[name]["error"]), MOST_ERROR[kind]))
    if kind in PRECISIONS:
        checks.append(("lse", max(layers[name]["lse"]), MOST_ERROR[kind]))
    if kind in MOST_ERROR and "KL" in effects[name]:
        most = MOST_KL.get(kind) or LOW_OVER_BFLOAT16 * effects["bfloat16"]["KL"]
        checks.append(("KL", effects[name]["KL"], most))
    return ", ".join(
        f"{what} {most:.1e} {'met' if figure <= most else 'MISSED'}"
        for what, figure, most in checks
    )


def _row(name: str, args: argparse.Namespace) -> command.Record:
    import torch

    from .lib import quality_models as models

    torch.set_num_threads(args.threads)
    kind, source, tokens = ROWS[name]
    model = models.load(kind, source)
    inputs = models.inputs_for(model, min(tokens, args.tokens or tokens))
    layers: Layers = defaultdict(lambda: defaultdict(list))
    effects = (_caches if name.startswith("cache") else _precisions)(model, inputs, layers)
    return {"name": name, "layers": layers, "model": effects}


def _summary(records: list[command.Record]) -> str:
    rows = []
    for record in records:
        for name, effect in record["model"].items():
            errors, lses = (record["layers"][name][what] for what in ("error", "lse"))
            row = {"row": record["name"], "arithmetic": name}
            row["median layer"] = f"{statistics.median(errors):.1e}"
            row["worst layer"], row["worst lse"] = f"{max(errors):.1e}", f"{max(lses):.1e}"
            for what in "output error", "1 - cosine", "KL":
                row[what] = f"{effect[what]:.1e}" if what in effect else ""
            row["same top token"] = f"{effect['same top token']:.1%}" if "KL" in effect else ""
            rows.append(row | {"ceilings": _verdicts(name, record["layers"], record["model"])})
    return command.table(rows)


def _every_layer(record: command.Record) -> str:
    columns = {name: figures["error"] for name, figures in record["layers"].items()}
    rows = [
        {record["name"]: f"attention {i}"}
        | dict(zip(columns, map("{:.1e}".format, errors), strict=True))
        for i, errors in enumerate(zip(*columns.values(), strict=True))
    ]
    return command.table(rows)


def main() -> None:
    parser = command.parser(__doc__, ROWS)
    parser.add_argument("--tokens", type=command.positive(int), help="at most this many, for haste")
    args = parser.parse_args()
    if args.tokens and args.tokens <= STEPS:
        parser.error(f"--tokens must be above the {STEPS} steps")
    command.start(args)
    command.require("torch", "transformers", "matplotlib")
    records = command.each(args.rows, lambda name: _row(name, args))
    command.report(args, records, *map(_every_layer, records), _summary(records))


if __name__ == "__main__":
    main()
