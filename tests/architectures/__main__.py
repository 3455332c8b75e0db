"""Compare a shrunken copy of each model type in the installed Transformers with "eager".

Each type runs with no mask, with padding, generating, with a cache of another type, in
generate_batch and on packed documents, as far as it can.
It lists the refused types, and fails if one differs, raises an unclear error, never reaches the
kernel, or needs an entry that fastattn/transformers/_tables.py lacks.
"""

import argparse
import collections
import json
import logging
import multiprocessing
import os
import resource
import sys
import warnings
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations name a backbone to download
sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
import transformers

import fastattn.transformers

from . import compare, shrink, tables

CPU_SECONDS, BYTES = 60, 6 << 30  # for one type


def child(model_type, learns, pipe):
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    pipe.send(compare.verdict(model_type, learns))


def isolated(model_type, learns):
    """Judge a type in a process of its own, which may run out of time or memory."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=child, args=(model_type, learns, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        killed = process.exitcode == -9
        return compare.UNBUILT if killed else compare.BREAKS, f"exit code {process.exitcode}", []
    finally:
        process.join()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.architectures", description=__doc__)
    parser.add_argument("types", nargs="*", help="such as llama; default: all")
    parser.add_argument(
        "--results", type=Path, help="a JSON file to keep outcomes in, and resume from"
    )
    parser.add_argument(
        "--write-tables",
        action="store_true",
        help="rewrite _tables.py from the outcomes; with chosen types, only add to it",
    )
    args = parser.parse_args()
    if unknown := set(args.types) - set(shrink.model_types()):
        parser.error(f"Transformers has no model type {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    fastattn.transformers.register()
    compare.verdict("llama")  # loads what every child would load

    resumes = args.results and args.results.exists()
    results = json.loads(args.results.read_text(encoding="utf-8")) if resumes else {}
    for model_type in args.types or [x for x in shrink.model_types() if x not in results]:
        results[model_type] = outcome, detail, _ = isolated(model_type, args.write_tables)
        print(f"{model_type:32} {outcome:17} {detail}", flush=True)
        if args.results:
            args.results.write_text(json.dumps(results, indent=0), encoding="utf-8")

    if args.write_tables:
        found = {tuple(entry) for _, _, entries in results.values() for entry in entries}
        tables.write(found | tables.keywords() | (tables.shipped() if args.types else set()))

    by_outcome = collections.defaultdict(list)
    for model_type in args.types or sorted(results):
        by_outcome[results[model_type][0]].append(model_type)
    print(f"\nTransformers {transformers.__version__}")
    for outcome, types in sorted(by_outcome.items()):
        listed = outcome == compare.REFUSED or outcome in compare.FAILURES
        print(f"{len(types):4} {outcome}" + f": {', '.join(types)}" * listed)
    sys.exit(any(outcome in by_outcome for outcome in compare.FAILURES))


if __name__ == "__main__":
    main()
