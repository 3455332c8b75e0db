"""Other processes, for tests that change a whole process or could bring one down."""

import atexit
import functools
import importlib.util
import os
import pickle
import platform
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

SKIPPED, PATIENCE = 77, 600
INTERPRETER = [sys.executable, "-P", "-X", "faulthandler"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux interfaces")
posix_only = pytest.mark.skipif(os.name != "posix", reason="uses POSIX interfaces")
glibc_only = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="uses glibc interfaces")


def _environment():
    ours = ("FASTATTN_ISA", "FASTATTN_NUM_THREADS", "OMP_NUM_THREADS")
    ours += ("OMP_PROC_BIND", "OMP_PLACES")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    package = Path(importlib.util.find_spec("fastattn").origin).parent
    env["PYTHONPATH"] = f"{package.parent}{os.pathsep}{Path(__file__).parent}"
    return env | {"OPENBLAS_NUM_THREADS": "1"}


def python(*arguments, **variables):
    """Run a fresh interpreter on the package under test, with our variables only as given."""
    command, env = [*INTERPRETER, *arguments], _environment() | variables
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=PATIENCE)


def run(code, **variables):
    """Run code that must end cleanly and in silence on stderr. Return what it printed."""
    done = python("-c", code, **variables)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.strip()


def isolated(test):
    """Run a test in a process that has made no call yet, and that must exit in silence."""

    @functools.wraps(test)
    def launch(**parameters):
        request = Path(sys.modules[test.__module__].__file__), test.__name__, parameters
        code, output = _in_a_fork(request) if hasattr(os, "fork") else _in_a_new_process(request)
        if code == SKIPPED:
            pytest.skip(output.strip())
        assert code == 0 and not output, f"exit status {code}\n{output}"

    return launch


def _in_a_fork(request):
    with tempfile.NamedTemporaryFile("r") as log:
        pickle.dump((request, log.name), _server().stdin)
        _server().stdin.flush()
        return int(_server().stdout.readline()), log.read()


def _in_a_new_process(request):
    code = f"import children, pickle; children.perform(*pickle.loads({pickle.dumps(request)}))"
    done = python("-c", code)
    return done.returncode, done.stdout + done.stderr


@functools.cache
def _server():
    """The imports take longer than most tests, so one process does them and forks for each.

    It leaves fastattn to the child, which would otherwise notice the fork and avoid OpenMP.
    """
    command = [*INTERPRETER, "-c", "import children, ml_dtypes, numpy.testing; children.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, env=_environment(), **pipes)
    atexit.register(server.communicate)
    return server


def serve():
    while sys.stdin.buffer.peek():
        request, log = pickle.load(sys.stdin.buffer)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        signal.alarm(PATIENCE)
        return perform(*request)


def perform(where, name, parameters):
    sys.path.insert(0, str(where.parent))
    try:
        getattr(importlib.import_module(where.stem), name).__wrapped__(**parameters)
    except pytest.skip.Exception as skipped:
        print(skipped.msg)
        sys.exit(SKIPPED)


def status(field):
    """Return a number from /proc/self/status. Sizes are in KiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
