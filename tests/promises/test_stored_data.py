"""What a release stored keeps opening, and gives the results that it gave then."""

import importlib
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from children import run

HERE = Path(__file__).parent


def stored(*suffixes):
    paths = sorted(path for suffix in suffixes for path in HERE.glob(f"*/*{suffix}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}/{x.name}")


def assert_as_recorded(path, results):
    with np.load(path.with_name("results.npz")) as recorded:
        count = sum(name.startswith(f"{path.stem}.") for name in recorded)
        assert len(results) == count
        for i, got in enumerate(results):
            want = recorded[f"{path.stem}.{i}"]
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            # Kernel sets and BLAS libraries round differently.
            relative = 1e-12 if want.dtype == np.float64 else 1e-5
            np.testing.assert_allclose(got, want, 0, relative * np.abs(want).max(initial=0))


def source_of(path):
    """Return the module that made a file, or skip if the packages here cannot open it."""
    saved_by = json.loads(path.with_name("interface.json").read_text())
    if "bfloat16" in path.stem:
        pytest.importorskip("ml_dtypes")
    if path.suffix == ".buffers":
        pytest.importorskip("numpy", "2")  # NumPy 1 cannot open NumPy 2's arrays in that protocol
    # Neither PyTorch nor Transformers opens what its later releases stored.
    if path.stem.startswith("transformers"):
        pytest.importorskip("torch", saved_by["torch"])
        pytest.importorskip("transformers", saved_by["transformers"])
        return importlib.import_module("stored_models")
    if path.stem.startswith("torch") or path.suffix in (".pt", ".pt2"):
        pytest.importorskip("torch", None if path.suffix == ".pt" else saved_by["torch"])
        return importlib.import_module("stored_graphs")
    return importlib.import_module("stored_objects")


def opened(path):
    if path.suffix == ".pth":
        return importlib.import_module("torch").load(path, weights_only=False)
    data = pickle.loads(path.read_bytes())
    # The buffers of protocol 5 are bytes here, so they are read-only, as a mapped file's are.
    return pickle.loads(data[0], buffers=data[1:]) if path.suffix == ".buffers" else data


@stored(".pickle", ".buffers", ".pth")
def test_a_pickle_opens(path):
    _, use = source_of(path).OBJECTS[path.stem]
    assert_as_recorded(path, use(opened(path)))


@stored(".pickle")
def test_an_opened_pickle_can_be_stored_again(path):
    _, use = source_of(path).OBJECTS[path.stem]
    assert_as_recorded(path, use(pickle.loads(pickle.dumps(opened(path)))))


@stored(".pt2", ".pt")
@pytest.mark.filterwarnings("ignore:.*torch.jit.load.*deprecated")
def test_a_graph_opens(path):
    use = source_of(path).use_graph
    import torch

    graph = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
    assert_as_recorded(path, use(path.stem, graph))


FRESH = """
import pickle, sys
from pathlib import Path
folder = Path({folder!r})
sys.path.append(str(folder.parent))

import torch, fastattn.torch
graphs = {{path: torch.export.load(path).module() for path in folder.glob("*.pt2")}}
assert "fastattn.transformers" not in sys.modules
paths = [path for path in sorted(folder.glob("transformers_*.pickle")) if "cache" not in path.stem]
models = {{path: pickle.loads(path.read_bytes()) for path in paths}}

import stored_models
from test_stored_data import assert_as_recorded, source_of
for path, model in models.items():
    assert_as_recorded(path, stored_models.OBJECTS[path.stem][1](model))
for path, graph in graphs.items():
    assert_as_recorded(path, source_of(path).use_graph(path.stem, graph))
print(len(models), len(graphs))
"""


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(HERE.glob("*/transformers_llama.pickle")))
def test_models_and_graphs_open_in_a_process_that_never_registered_or_built_one(path):
    source_of(path)
    assert min(map(int, run(FRESH.format(folder=str(path.parent))).split())) > 0
