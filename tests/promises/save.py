"""Saves what a release stores, and its interface, for later releases to be tested against.

Run it once for each release, on a built checkout of that release, and never change the files:

    PYTHONPATH=CHECKOUT python tests/promises/save.py

The folder 0.1.0 is from commit 3b829e3.
"""

import json
import pickle
import zipfile
from pathlib import Path

import numpy as np
import torch
from interface import MODULES, describe, describe_command, describe_module
from stored_graphs import PROGRAMS, inputs, use_graph
from stored_objects import OBJECTS

import fastattn
from fastattn import _core

ROOT = Path(fastattn.__file__).parents[1]
FOLDER = Path(__file__).parent / fastattn.__version__


def save_pickles():
    results = {}
    # Spare capacity would hold whatever was on the heap.
    _core.empty = np.zeros
    for name, (make, use) in OBJECTS.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(make(), 4))
        buffers = []
        head = pickle.dumps(make(), 5, buffer_callback=buffers.append)
        parts = [head, *(bytes(buffer.raw()) for buffer in buffers)]
        (FOLDER / f"{name}.buffers").write_bytes(pickle.dumps(parts, 4))
        results[name] = use(make())
    return results


def save_graphs():
    results = {}
    for name, program in PROGRAMS.items():
        # Without `strict`, the drop-in exports as the operator of PyTorch.
        exported = torch.export.export(program(), inputs(0), strict=name == "drop_in")
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(exported, FOLDER / f"{name}.pt2")
        torch.jit.trace(program(), inputs(0)).save(FOLDER / f"{name}.pt")
        for suffix in ".pt2", ".pt":
            compress_without_paths(FOLDER / f"{name}{suffix}")
        results[name] = use_graph(program())
    return results


def compress_without_paths(path):
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith(".debug_pkl")]
        parts = {name: archive.read(name) for name in names}
    assert any(b"fastattn.attention" in part for part in parts.values())
    assert not any(b".py" in part for part in parts.values())
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part)


def save_interface():
    scripts = sorted([*ROOT.glob("bench/*.py"), *ROOT.glob("examples/*.py")])
    commands = [x.relative_to(ROOT).as_posix() for x in scripts if "__main__" in x.read_text()]
    operators = torch.ops.fastattn.attention, torch.ops.fastattn.attention_backward
    interface = {
        "modules": {f"fastattn{name}": describe_module(f"fastattn{name}") for name in MODULES},
        "decoder state": describe(type(OBJECTS["decoder_and_state"][0]()[1])),
        "commands": {path: describe_command(ROOT, path) for path in commands},
        "operators": [str(operator.default._schema) for operator in operators],
        "torch": torch.__version__.partition("+")[0],
    }
    del interface["decoder state"]["__init__"]  # Only `DecoderLayer.start` makes one.
    (FOLDER / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir()
    save_interface()
    results = save_pickles() | save_graphs()
    flat = {f"{name}.{i}": x for name, arrays in results.items() for i, x in enumerate(arrays)}
    np.savez_compressed(FOLDER / "results.npz", **flat)
