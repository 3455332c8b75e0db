"""Saves what a release stores, and its interface, for later releases to be tested against.

Run it once for each release, on a built checkout of that release, and never change the files:

    PYTHONPATH=CHECKOUT python tests/promises/save.py

The folder 0.1.0 is from commit 3b829e3, and 0.2.0 from e5152f1.
"""

import json
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import stored_graphs
import stored_models
import stored_objects
import torch
import transformers
from interface import MODULES, describe, describe_command, describe_module

import fastattn

ROOT = Path(fastattn.__file__).parents[1]
FOLDER = Path(__file__).parent / fastattn.__version__


def save_pickles():
    results = {}
    for name, (make, use) in stored_objects.OBJECTS.items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(make(), 4))
        buffers = []
        head = pickle.dumps(make(), 5, buffer_callback=buffers.append)
        parts = [head, *(bytes(buffer.raw()) for buffer in buffers)]
        (FOLDER / f"{name}.buffers").write_bytes(pickle.dumps(parts, 4))
        results[name] = use(make())
    for name, (make, use) in (stored_graphs.OBJECTS | stored_models.OBJECTS).items():
        (FOLDER / f"{name}.pickle").write_bytes(pickle.dumps(make(), 4))
        torch.save(make(), FOLDER / f"{name}.pth")
        compress(FOLDER / f"{name}.pth")
        results[name] = use(make())
    return results


def save_graphs(source):
    """Return the results of the programs in a module, and the operators that their graphs hold."""
    results, operators = {}, set()
    for name, program in source.PROGRAMS.items():
        # Without `strict`, the drop-in exports as the operator of PyTorch.
        exported = torch.export.export(program(), source.inputs(0), strict=name == "drop_in")
        nodes = [node for part in exported.graph_module.modules() for node in part.graph.nodes]
        for node in nodes:
            node.meta.pop("stack_trace", None)
        ours = {x.target for x in nodes if str(x.target).startswith("fastattn.")}
        assert ours, name
        torch.export.save(exported, FOLDER / f"{name}.pt2")
        compress(FOLDER / f"{name}.pt2")
        if name not in ("flex", "backward"):  # which `torch.jit.trace` cannot follow
            torch.jit.trace(program(), source.inputs(0)).save(FOLDER / f"{name}.pt")
            compress(FOLDER / f"{name}.pt")
        results[name] = source.use_graph(name, program())
        operators |= ours
    return results, operators


def compress(path):
    """Deflate an archive, and leave out the source lines, which name this machine's files."""
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if not name.endswith(".debug_pkl")]
        parts = {name: archive.read(name) for name in names}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            assert not names_a_path(part), (path, name)
            archive.writestr(name, part)


def names_a_path(data):
    return any(bytes(folder) in data for folder in (ROOT, FOLDER.parent, Path(sys.prefix)))


def save_interface(operators):
    scripts = sorted(ROOT.glob("examples/*.py"))
    commands = [x.relative_to(ROOT).as_posix() for x in scripts if "__main__" in x.read_text()]
    _, state = stored_objects.OBJECTS["decoder_and_state"][0]()
    interface = {
        "modules": {f"fastattn{name}": describe_module(f"fastattn{name}") for name in MODULES},
        "decoder state": describe(type(state)),
        "commands": {path: describe_command(ROOT, path) for path in commands},
        "operators": sorted(str(operator._schema) for operator in operators),
        "torch": torch.__version__.partition("+")[0],
        "transformers": transformers.__version__,
    }
    del interface["decoder state"]["__init__"]  # Only `DecoderLayer.start` makes one.
    (FOLDER / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


if __name__ == "__main__":
    FOLDER.mkdir()
    (FOLDER / ".gitattributes").write_text("* binary\n*.json -binary diff\n")
    results, operators = save_pickles(), set()
    for source in stored_graphs, stored_models:
        more, held = save_graphs(source)
        results, operators = results | more, operators | held
    save_interface(operators)
    flat = {f"{name}.{i}": x for name, arrays in results.items() for i, x in enumerate(arrays)}
    np.savez_compressed(FOLDER / "results.npz", **flat)
    assert not any(names_a_path(path.read_bytes()) for path in FOLDER.iterdir())
