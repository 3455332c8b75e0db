"""The examples in the core's docstrings and in its pages run, and print what they show."""

import doctest
import inspect
import re
import shlex
from pathlib import Path

import pytest

import fastattn

ROOT = Path(__file__).parents[2]
PUBLIC = {name: getattr(fastattn, name) for name in fastattn.__all__}
PUBLIC = {name: x for name, x in PUBLIC.items() if callable(x)}
PUBLIC["reference.attention"] = fastattn.reference.attention
OPTIONAL = ("torch", "jax", "transformers", "matplotlib")
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
TESTED_APART = ("tutorial.md", "layers.md", "distributed.md")  # test_tutorial.py, test_ring.py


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


def blocks_of(page):
    text = page.read_text(encoding="utf-8")
    return re.findall(r"^```(?:python|pycon)\n(.*?)^```", text, re.S | re.M)


def pages_with(wanted):
    return [x for x in PAGES if x.name not in TESTED_APART and any(map(wanted, blocks_of(x)))]


def downloads(block):
    return "from_pretrained" in block


@pytest.mark.parametrize("page", pages_with(bool), ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_blocks(page, may_download=False)


@pytest.mark.models
@pytest.mark.parametrize("page", pages_with(downloads), ids=lambda page: page.name)
def test_page_with_distilgpt2(page):
    run_blocks(page, may_download=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_within_the_project(page):
    for link in re.findall(r"\]\((?!https:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        linked = page.parent / path if path else page
        assert linked.exists(), link
        if anchor:
            titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles
            ], link


@pytest.fixture
def checkout(monkeypatch):
    if not (ROOT / "bench").exists():
        pytest.skip("the benchmarks are in the source folder")
    monkeypatch.syspath_prepend(ROOT)


def test_the_page_of_figures_is_made_from_the_saved_runs(checkout):
    from bench import page

    text = (ROOT / "docs" / "performance.md").read_text(encoding="utf-8")
    emptied = page.BLOCK.sub(r"\1\3", text)
    assert emptied != text
    assert page.filled(emptied, page.load(ROOT / "bench" / "results")) == text


@pytest.mark.slow
def test_the_benchmark_commands_in_the_pages_name_rows_that_exist(checkout):
    from bench import suites

    if suites.load(suites.SUITES)[1]:
        pytest.skip("some suites need packages that are missing")
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"python -m bench\.(\w+)", text)) == {"page"}
    commands = re.findall(r"python -m bench ([a-z][^`#\n]*)", text)
    assert commands
    for command in commands:
        suite, *rows = shlex.split(command.partition(" --")[0].replace("GROUP", ""))
        groups, _ = suites.load(suites.SUITES if suite == "all" else [suite])
        assert suites.select(groups, rows, quick=False), command


def run_blocks(page, may_download):
    """A page's blocks share their names."""
    names = {}
    for number, block in enumerate(blocks_of(page), 1):
        where = f"{page.name}, block {number}"
        for package in OPTIONAL:
            if re.search(rf"(import|from) (fastattn\.)?{package}\b", block):
                pytest.importorskip(package)
        if block.startswith(">>>"):
            run_doctest(block, where, names)
            continue
        code = compile(block, where, "exec")
        if may_download or not downloads(block):
            exec(code, names)
