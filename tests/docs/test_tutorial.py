"""Runs the code in the tutorial, the layers page and the docstrings of the layers and the plot."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from fastattn import layers

DOCS = Path(__file__).parents[2] / "docs"
MODULES = [
    *(module.name for module in pkgutil.iter_modules(layers.__path__, "fastattn.layers.")),
    "fastattn.plot",
]


@pytest.fixture(autouse=True)
def no_trace(tmp_path, monkeypatch):
    """Keep saved pictures out of the checkout, and open no window."""
    monkeypatch.chdir(tmp_path)
    pytest.importorskip("matplotlib").use("agg")
    yield
    importlib.import_module("matplotlib.pyplot").close("all")


def run(tests):
    runner, report = doctest.DocTestRunner(verbose=False), []
    for test in tests:
        runner.run(test, out=report.append)
    assert not runner.failures, "".join(report)
    return runner.tries


@pytest.mark.parametrize("page", ["tutorial.md", "layers.md"])
def test_pages(page):
    text = (DOCS / page).read_text()
    if re.search(r"import .*\btorch\b", text):
        pytest.importorskip("torch")
    assert "```python" not in text, "only pycon blocks are run"
    session = re.sub(r"(?m)^```.*", "", text)
    assert run([doctest.DocTestParser().get_doctest(session, {}, page, page, 0)]) > 10


def test_docstrings():
    finder = doctest.DocTestFinder()
    tests = [test for name in MODULES for test in finder.find(importlib.import_module(name))]
    run(tests)
    with_examples = {test.name.rpartition(".")[2] for test in tests if test.examples}
    assert with_examples >= {*layers.__all__, "attention_map"}
