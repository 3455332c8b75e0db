"""The examples in the core's docstrings and in its pages run, and print what they show."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

import fastattn

ROOT = Path(__file__).parents[2]
PUBLIC = {name: getattr(fastattn, name) for name in fastattn.__all__}
PUBLIC = {name: x for name, x in PUBLIC.items() if callable(x)}
PUBLIC["reference.attention"] = fastattn.reference.attention
OPTIONAL = ("torch", "jax", "transformers", "matplotlib")


def run_doctest(text, name, names):
    test = doctest.DocTestParser().get_doctest(text, {}, name, name, 0)
    test.globs = names
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    failed, attempted = runner.run(test, clear_globs=False)
    assert not failed, "the captured output has the details"
    return attempted


@pytest.fixture(autouse=True)
def keep_the_thread_count():
    before = fastattn.get_num_threads()
    yield
    fastattn.set_num_threads(before)


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring(name):
    assert run_doctest(inspect.getdoc(PUBLIC[name]), name, {}), "it has no example"
    if inspect.isclass(PUBLIC[name]):
        for member, value in vars(PUBLIC[name]).items():
            if not member.startswith("_"):
                run_doctest(inspect.getdoc(value), f"{name}.{member}", {})


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/migrating.md",
        "docs/pytorch.md",
        "docs/jax.md",
        "docs/flash-attn.md",
    ],
)
def test_page(page, tmp_path, monkeypatch):
    """A page's blocks share their names. One that would download a model is only compiled."""
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"^```(?:python|pycon)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)
    assert blocks
    names = {}
    for number, block in enumerate(blocks, 1):
        where = f"{page}, block {number}"
        for package in OPTIONAL:
            if re.search(rf"(import|from) (fastattn\.)?{package}\b", block):
                pytest.importorskip(package)
        if block.startswith(">>>"):
            run_doctest(block, where, names)
            continue
        code = compile(block, where, "exec")
        if "from_pretrained" not in block:
            exec(code, names)
