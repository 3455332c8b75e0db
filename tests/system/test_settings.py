"""Importing, the environment variables, and what the package says about itself."""

import os
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from children import linux_only, python, run
from support import assert_same, inputs

import fastattn
from fastattn import _core, _machine

THREADS = "import fastattn; print(fastattn.get_num_threads())"


def test_the_public_names():
    functions = {"attention", "attention_varlen", "attention_weights", "attention_vjp"}
    functions |= {"additive_attention", "additive_attention_weights", "merge_states", "KVCache"}
    functions |= {"set_num_threads", "get_num_threads", "show_config"}
    public = {name for name in vars(fastattn) if not name.startswith("_")}
    modules = {name for name in public if isinstance(getattr(fastattn, name), types.ModuleType)}
    assert public - modules == functions == set(fastattn.__all__) - {"reference", "__version__"}
    assert {"reference"} <= modules <= {"reference", "layers", "plot", "torch", "transformers"}


def test_import_loads_only_numpy():
    code = """
import sys, numpy
before = set(sys.modules)
import fastattn
fastattn.attention(*[numpy.ones((2, 2), "f2")] * 3, bias=[0.0, 1.0])
print(*{name.partition(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names)
"""
    loaded = {name for name in run(code).split() if "cython" not in name}
    assert loaded - {"numpy"} == {"fastattn"}


def test_bfloat16_names_its_missing_package():
    code = "import sys; sys.modules['ml_dtypes'] = None; import fastattn\n"
    done = python("-c", code + "fastattn.KVCache(1, 1, 4, dtype='bfloat16')")
    assert all(word in done.stderr.splitlines()[-1] for word in ("ml_dtypes", "install"))


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    package = Path(fastattn.__file__).parent
    shutil.copytree(package, tmp_path / "fastattn", ignore=shutil.ignore_patterns("*.so", "__pyc*"))
    # -S leaves out the hooks of an editable install, which would find the built extension.
    path = os.pathsep.join([str(tmp_path), str(Path(np.__file__).parents[1])])
    done = python("-S", "-c", "import fastattn", PYTHONPATH=path)
    assert done.returncode == 1
    assert "pip install" in done.stderr.partition("\nImportError: ")[2]


def test_set_num_threads():
    before = fastattn.get_num_threads()
    try:
        fastattn.set_num_threads(5)
        for bad in (0, -1, 1.5, "2", [2]):
            with pytest.raises((TypeError, ValueError), match=r"\bn\b"):
                fastattn.set_num_threads(bad)
        assert fastattn.get_num_threads() == 5
    finally:
        fastattn.set_num_threads(before)


@pytest.mark.parametrize("threads", [5000, 2**31, 2**70])
def test_more_threads_than_tasks(threads):
    q, k, v = inputs(L=200)
    assert_same(fastattn.attention(q, k, v, threads=threads), fastattn.attention(q, k, v))


@pytest.mark.parametrize(
    ("variables", "want"),
    [
        ({"FASTATTN_NUM_THREADS": "5", "OMP_NUM_THREADS": "7"}, 5),
        ({"FASTATTN_NUM_THREADS": "", "OMP_NUM_THREADS": "7"}, 7),
        ({"OMP_NUM_THREADS": "6,2"}, 6),
    ],
)
def test_thread_variables(variables, want):
    code = f"{THREADS}; fastattn.set_num_threads(3); print(fastattn.get_num_threads())"
    assert run(code, **variables).split() == [str(want), "3"]


@pytest.mark.parametrize("value", ["0", "many"])
def test_a_bad_thread_variable(value):
    done = python("-c", THREADS, FASTATTN_NUM_THREADS=value)
    assert done.returncode == 1 and "FASTATTN_NUM_THREADS" in done.stderr.splitlines()[-1]


@linux_only
def test_the_default_follows_affinity_and_ignores_a_broken_openmp_variable():
    pin = "import os; os.sched_setaffinity(0, {min(os.sched_getaffinity(0))}); "
    assert run(pin + THREADS, OMP_NUM_THREADS="many") == "1"


@pytest.mark.parametrize(
    ("membership", "files", "want"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/", {"cpu.max": "100000 0"}, None),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "300000 100000"}, 3),
        ("0::/not/mounted/here", {"cpu.max": "400000 100000"}, 4),
        ("2:cpu:/a", {"cpu/a/cpu.cfs_quota_us": "500", "cpu/a/cpu.cfs_period_us": "100"}, 5),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, None),
        ("3:cpuset:/", {"cpu.max": "100000 100000"}, None),
        (None, {}, None),
    ],
)
def test_cgroup_quotas(membership, files, want, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        if text:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
    assert _machine.cpu_quota(tmp_path) == (want or sys.maxsize)


def test_the_default_follows_the_quota():
    code = "from fastattn import _machine; _machine.cpu_quota = lambda: 1; "
    assert run(code + THREADS) == "1"


def test_the_isa_variable_picks_the_kernels(target):
    code = "import fastattn; print(fastattn._core.selected())"
    assert run(code, FASTATTN_ISA=target) == target


def test_the_best_kernels_are_the_default():
    best = [name for name in _core.targets() if name != "avx512-bf16"][-1]
    assert run("import fastattn; print(fastattn._core.selected())") == best


@pytest.mark.parametrize("name", ["sse9", "avx2" if "neon" in _core.targets() else "neon"])
def test_kernels_that_the_cpu_lacks_are_an_error(name):
    done = python("-c", "import fastattn", FASTATTN_ISA=name)
    assert done.returncode == 1
    assert all(word in done.stderr.splitlines()[-1] for word in ("FASTATTN_ISA", name, "generic"))


def test_show_config(target, capsys):
    fastattn.show_config()
    words = capsys.readouterr().out.replace(",", " ").split()
    assert {fastattn.__version__, target, str(fastattn.get_num_threads())} <= set(words)


def test_the_module_runs_checks_and_times_a_call():
    done = python("-m", "fastattn")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in (fastattn.__version__, "thread", "NumPy", " ms"))
