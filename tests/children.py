"""Fresh interpreters, for tests that change a whole process or could bring one down."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import fastattn

SKIPPED = 77
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux interfaces")


def python(*arguments, **variables):
    """Run an interpreter on the package under test, with our variables only as given."""
    ours = ("FASTATTN_ISA", "FASTATTN_NUM_THREADS", "OMP_NUM_THREADS")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    env["PYTHONPATH"] = f"{Path(fastattn.__file__).parents[1]}{os.pathsep}{Path(__file__).parent}"
    env["OPENBLAS_NUM_THREADS"] = "1"
    command = [sys.executable, "-P", "-X", "faulthandler", *arguments]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=600)


def run(code, **variables):
    """Run code that must end cleanly and in silence on stderr. Return what it printed."""
    done = python("-c", code, **variables)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout.strip())
    assert (done.returncode, done.stderr) == (0, ""), f"{done.stdout}\n{done.stderr}"
    return done.stdout.strip()


def isolated(test):
    """Run the body of a test in a process of its own. Its parameters must pickle."""

    @functools.wraps(test)
    def launch(**parameters):
        run(
            f"import children, {test.__module__} as module\n"
            f"children.enter(module.{test.__name__}.__wrapped__, {pickle.dumps(parameters)})"
        )

    return launch


def enter(body, parameters):
    try:
        body(**pickle.loads(parameters))
    except pytest.skip.Exception as skipped:
        print(skipped.msg)
        sys.exit(SKIPPED)


def status(field):
    """Return a number from /proc/self/status. Sizes are in KiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
