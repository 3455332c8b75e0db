"""Other processes, for tests that change a whole process or could bring one down."""

import atexit
import functools
import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fastattn

SKIPPED, PATIENCE = 77, 600
INTERPRETER = [sys.executable, "-P", "-X", "faulthandler"]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux interfaces")


def _environment():
    ours = ("FASTATTN_ISA", "FASTATTN_NUM_THREADS", "OMP_NUM_THREADS")
    env = {name: value for name, value in os.environ.items() if name not in ours}
    env["PYTHONPATH"] = f"{Path(fastattn.__file__).parents[1]}{os.pathsep}{Path(__file__).parent}"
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
        with tempfile.NamedTemporaryFile("r") as log:
            where = Path(sys.modules[test.__module__].__file__)
            pickle.dump((where, test.__name__, parameters, log.name), _server().stdin)
            _server().stdin.flush()
            code, output = int(_server().stdout.readline()), log.read()
        if code == SKIPPED:
            pytest.skip(output.strip())
        assert code == 0 and not output, f"exit status {code}\n{output}"

    return launch


@functools.cache
def _server():
    """The imports take longer than most tests, so one process does them and forks for each."""
    command = [*INTERPRETER, "-c", "import children, support; children.serve()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    server = subprocess.Popen(command, env=_environment(), **pipes)
    atexit.register(server.communicate)
    return server


def serve():
    while sys.stdin.buffer.peek():
        where, name, parameters, log = pickle.load(sys.stdin.buffer)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        for stream in (1, 2):
            os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
        signal.alarm(PATIENCE)
        sys.path.insert(0, str(where.parent))
        try:
            return getattr(importlib.import_module(where.stem), name).__wrapped__(**parameters)
        except pytest.skip.Exception as skipped:
            print(skipped.msg)
            sys.exit(SKIPPED)


def status(field):
    """Return a number from /proc/self/status. Sizes are in KiB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))
