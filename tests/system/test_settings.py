"""Importing, the environment variables, and what the package says about itself."""

import ctypes
import graphlib
import os
import platform
import re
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
    functions |= {"attention_paged", "Mask", "RelativeBias", "GridBias"}
    public = {name for name in vars(fastattn) if not name.startswith("_")}
    modules = {name for name in public if isinstance(getattr(fastattn, name), types.ModuleType)}
    assert public - modules == functions == set(fastattn.__all__) - {"reference", "__version__"}
    optional = {"layers", "plot", "torch", "transformers", "jax", "flash_attn"}
    assert {"reference"} <= modules <= {"reference", *optional}


@pytest.mark.parametrize(
    "threadpoolctl",
    ["import threadpoolctl", "sys.modules['threadpoolctl'] = None"],
    ids=["with threadpoolctl", "without"],
)
def test_import_loads_only_numpy(threadpoolctl):
    if threadpoolctl.startswith("import"):
        pytest.importorskip("threadpoolctl")
    code = f"""
import sys, numpy
{threadpoolctl}
before = set(sys.modules)
import fastattn
fastattn.attention(*[numpy.ones((2, 2), "f2")] * 3, bias=[0.0, 1.0])
print(*{{name.partition(".")[0] for name in set(sys.modules) - before}} - sys.stdlib_module_names)
"""
    loaded = {name for name in run(code).split() if "cython" not in name}
    assert loaded - {"numpy"} == {"fastattn"}


def test_no_import_is_circular():
    """Imports within functions, and those for type checkers, count too."""
    package = Path(fastattn.__file__).parent
    patterns = ("*.py", "*.pyx", "_cython/*.pyx", "layers/*.py")
    paths = {x.with_suffix(""): x for pattern in patterns for x in package.glob(pattern)}
    imports = {module: set() for module in paths}
    absent = {name for name in ("_cython", "_core") if package / name not in paths}  # in a wheel
    for module, path in paths.items():
        statements = r"^ *from (\.+)([\w.]*) c?import (\([^)]*|.*)"
        for dots, source, names in re.findall(statements, path.read_text("utf-8"), re.M):
            base = module.parents[len(dots) - 1].joinpath(*source.split("."))
            for name in re.findall(r"\w+", re.sub(r"#.*| as \w+", "", names)):
                found = [x for x in (base / name, base, base / "__init__") if x in paths]
                imports[module].update(found[:1] if name not in absent else [])
    assert package / "_mask" in imports[package / "_attention"]
    graphlib.TopologicalSorter(imports).prepare()


def test_bfloat16_names_its_missing_package():
    code = "import sys; sys.modules['ml_dtypes'] = None; import fastattn\n"
    done = python("-c", code + "fastattn.KVCache(1, 1, 4, dtype='bfloat16').read()")
    assert all(word in done.stderr.splitlines()[-1] for word in ("ml_dtypes", "install"))


def test_an_unbuilt_checkout_says_what_to_do(tmp_path):
    package = Path(fastattn.__file__).parent
    shutil.copytree(
        package, tmp_path / "fastattn", ignore=shutil.ignore_patterns("*.so", "*.pyd", "__pyc*")
    )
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


def quota_v1(folder, cpus):
    return {f"{folder}/cpu.cfs_quota_us": f"{cpus}00", f"{folder}/cpu.cfs_period_us": "100"}


def quota_among(files, root):
    for name, text in files.items():
        if text:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
    return _machine.cpu_quota(root)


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
        ("4:cpuacct,cpu:/", quota_v1("cpu,cpuacct", 2), 2),
        ("4:cpu,cpuacct:/a", quota_v1("cpuacct,cpu/a", 3), 3),
        ("4:cpu,cpuacct:/a\n0::/a", quota_v1("cpu/a", 3), 3),
        (None, {}, None),
    ],
)
def test_cgroup_quotas(membership, files, want, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert quota_among(files | {"proc/self/cgroup": membership}, tmp_path) == (want or sys.maxsize)


@pytest.mark.parametrize(
    ("membership", "mount", "files", "want"),
    [
        ("1:cpu,net_cls:/a", "/ /cg rw - cgroup none rw,net_cls,cpu", quota_v1("cg/a", 2), 2),
        ("1:cpu:/box/job", "/box /cg rw shared:9 - cgroup none rw,cpu", quota_v1("cg/job", 3), 3),
        ("1:cpu:/other", "/box /cg rw - cgroup none rw,cpu", quota_v1("cg", 3), None),
        ("1:cpu:/", "/ /cg rw - cgroup none rw,cpuset", quota_v1("cg", 3), None),
        ("0::/a", r"/ /my\040cg rw - cgroup2 none rw", {"my cg/a/cpu.max": "400 100"}, 4),
        ("0::/a", "cut short", {"sys/fs/cgroup/a/cpu.max": "400 100"}, 4),
    ],
)
def test_cgroups_are_found_where_they_are_mounted(membership, mount, files, want, tmp_path):
    files = files | {"proc/self/cgroup": membership, "proc/self/mountinfo": f"33 32 0:30 {mount}"}
    assert quota_among(files, tmp_path) == (want or sys.maxsize)


def test_the_default_follows_the_quota():
    code = "from fastattn import _machine; _machine.cpu_quota = lambda: 1; "
    assert run(code + THREADS) == "1"


@pytest.mark.parametrize("modules", ["fastattn, threadpoolctl", "threadpoolctl, fastattn"])
def test_threadpoolctl_sets_a_limit_and_lifts_it(modules):
    pytest.importorskip("threadpoolctl", "3.2")
    code = f"""
import importlib.machinery, os, sys
finders = list(sys.meta_path)
import {modules}
assert sys.meta_path == finders
assert type(threadpoolctl.__loader__) is importlib.machinery.SourceFileLoader
for limits in 1, {{"fastattn": 2}}, {{"blas": 1}}:
    with threadpoolctl.threadpool_limits(limits):
        print(fastattn.get_num_threads())
os.environ["FASTATTN_NUM_THREADS"] = "7"
print(*[x["num_threads"] for x in threadpoolctl.threadpool_info() if x["user_api"] == "fastattn"])
"""
    assert run(code, FASTATTN_NUM_THREADS="5").split() == ["1", "2", "5", "7"]


def test_threadpoolctl_takes_no_other_packages_core_for_ours(tmp_path):
    threadpoolctl = pytest.importorskip("threadpoolctl", "3.2")
    ctypes.CDLL(shutil.copy(_core.__file__, tmp_path))
    found = threadpoolctl.ThreadpoolController().select(user_api="fastattn").info()
    assert [os.path.samefile(x["filepath"], _core.__file__) for x in found] == [True]


def test_the_isa_variable_picks_the_kernels(target):
    code = "import fastattn; print(fastattn._core.selected())"
    assert run(code, FASTATTN_ISA=target) == target


def test_the_best_kernels_are_the_default():
    """Intel's bfloat16 dot product is slower than its FMA, and test sets are no default."""
    names = [name for name in _core.targets() if not name.startswith("plain")]
    if names[-1] == "avx512-bf16":
        about = (
            Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else platform.processor()
        )
        names = names if "AuthenticAMD" in about else names[:-1]
    if names[-1] == "neon-mm":  # the default on Arm's and Microsoft's cores, and not on Apple's
        about = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
        names = names if re.search(r"implementer\s*: 0x(41|6d)", about) else names[:-1]
    best = names[-1]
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
    if target != "generic":
        assert '"low" in 8-bit integers' in " ".join(words)
    else:
        assert '"high" exact "low" exact' in " ".join(words)


def test_the_module_runs_checks_and_times_a_call():
    done = python("-m", "fastattn")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(word in done.stdout for word in (fastattn.__version__, "thread", "NumPy", " ms"))
