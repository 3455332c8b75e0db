"""What a release stored keeps opening, and gives the results that it gave then."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from stored_objects import OBJECTS

from fastattn import KVCache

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


def opened(path):
    if "bfloat16" in path.stem:
        pytest.importorskip("ml_dtypes")
    data = pickle.loads(path.read_bytes())
    # The buffers of protocol 5 are bytes here, so they are read-only, as a mapped file's are.
    return data if path.suffix == ".pickle" else pickle.loads(data[0], buffers=data[1:])


@stored(".pickle", ".buffers")
def test_a_pickle_opens(path):
    has_cache = path.stem.startswith(("cache", "decoder_and"))
    if path.suffix == ".buffers" and has_cache and not hasattr(KVCache, "nbytes"):
        pytest.skip("the cache writes to the buffers that it was opened on")
    assert_as_recorded(path, OBJECTS[path.stem][1](opened(path)))


@stored(".pickle")
def test_an_opened_pickle_can_be_stored_again(path):
    again = pickle.loads(pickle.dumps(opened(path)))
    assert_as_recorded(path, OBJECTS[path.stem][1](again))


@stored(".pt2", ".pt")
@pytest.mark.filterwarnings("ignore:.*torch.jit.load.*deprecated")
def test_a_graph_opens(path):
    torch = pytest.importorskip("torch")
    from stored_graphs import use_graph

    saved_by = json.loads(path.with_name("interface.json").read_text())["torch"]
    if path.suffix == ".pt2" and torch.__version__ < saved_by:
        pytest.skip("PyTorch does not open the exports of its later versions")
    graph = torch.jit.load(path) if path.suffix == ".pt" else torch.export.load(path).module()
    assert_as_recorded(path, use_graph(graph))
