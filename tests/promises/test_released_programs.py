"""Every name, argument, default, flag and environment variable of a release keeps working."""

import importlib
import json
from pathlib import Path

import pytest
from children import python, run
from interface import describe, describe_command
from stored_objects import OBJECTS

from fastattn import _core

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASES = [json.loads(path.read_text()) for path in sorted(HERE.glob("*/interface.json"))]
NEEDS = {"plot": ["matplotlib"], "torch": ["torch"], "transformers": ["torch", "transformers"]}
NEEDS |= {"jax": ["jax"], "flash_attn": ["torch"]}


def released(part):
    items = [item for release in RELEASES for item in release[part].items()]
    # The benchmarks are tools of the checkout, and no part of what a program may rely on.
    items = [(name, then) for name, then in items if not name.startswith("bench/")]
    assert items
    return pytest.mark.parametrize(("name", "then"), items, ids=[name for name, _ in items])


def assert_serves(now, then, name):
    """Check that whatever could be written against `then` means the same against `now`."""
    if isinstance(then, dict):
        for member, old in then.items():
            assert member in now, f"{name}.{member} is gone"
            assert_serves(now[member], old, f"{name}.{member}")
    elif isinstance(then, list):
        positional = [p for p in then if p.startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert set(then) <= set(now), name
        assert all(" = " in p or p.startswith("VAR_") for p in set(now) - set(then)), name
    else:
        assert now == then, name


@released("modules")
def test_names_arguments_and_defaults(name, then):
    for package in NEEDS.get(name.rpartition(".")[2], []):
        pytest.importorskip(package)
    module = importlib.import_module(name)
    now = {member: describe(getattr(module, member)) for member in module.__all__}
    assert_serves(now, then, name)


@released("decoder state")
def test_the_methods_of_a_decoder_state(name, then):
    _, state = OBJECTS["decoder_and_state"][0]()
    assert_serves(describe(getattr(type(state), name)), then, name)


def test_operators_only_gain_arguments_with_defaults():
    torch = pytest.importorskip("torch")
    importlib.import_module("fastattn.torch")
    for text in [text for release in RELEASES for text in release["operators"]]:
        then = torch._C.parse_schema(text)
        now = getattr(torch.ops.fastattn, then.name.partition("::")[2]).default._schema
        assert now.is_backward_compatible_with(then), f"{then}\nbecame\n{now}"


@released("commands")
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_flags(name, then):
    if not (ROOT / name).parent.exists():
        pytest.skip("the commands are in the source folder")
    try:
        now = describe_command(ROOT, name)
    except ModuleNotFoundError as error:
        if error.name.partition(".")[0] in ("examples", "fastattn"):
            raise
        pytest.skip(f"needs {error.name}")
    for flag, choices in then.items():
        assert flag in now
        assert not now[flag] or set(choices or ["any value"]) <= set(now[flag]), flag


@pytest.mark.parametrize(
    ("variables", "threads"),
    [({"OMP_NUM_THREADS": "5,2"}, 5), ({"OMP_NUM_THREADS": "5", "FASTATTN_NUM_THREADS": "3"}, 3)],
)
def test_the_thread_variables(variables, threads):
    assert run("import fastattn; print(fastattn.get_num_threads())", **variables) == str(threads)


@pytest.mark.parametrize("name", ["generic", "avx2", "avx512", "avx512-bf16", "neon"])
def test_the_kernel_sets(name):
    done = python("-c", "import fastattn; fastattn.show_config()", FASTATTN_ISA=name)
    if name == "generic" or name in _core.targets():
        assert f"kernels: {name}" in done.stdout
    else:
        assert "ValueError: FASTATTN_ISA" in done.stderr
