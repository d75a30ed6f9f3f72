"""Start the command, wait for some stage of it, and interfere."""

import os
import resource
import subprocess
import time
from contextlib import contextmanager

from tests.support.common import COMMAND


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)
    return value


@contextmanager
def started(*arguments, env=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*COMMAND, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | (env or {}), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(process):
    """The exit code and standard error."""
    errors = process.communicate(timeout=300)[1]
    assert "Traceback" not in errors, errors
    return process.returncode, errors


def working_in(folder, name=""):
    """The ids of the processes whose working folder is under `folder`."""
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        try:
            with open(f"/proc/{pid}/comm") as file:
                if str(folder) in os.readlink(f"/proc/{pid}/cwd") and name in file.read():
                    found.append(int(pid))
        except OSError:
            continue
    return found


def on_a_full_disk(env=None):
    """Options for `cli`. Python would cut a .pyc short at the limit, and break later runs."""
    return {
        "env": (env or {}) | {"PYTHONDONTWRITEBYTECODE": "1"},
        "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999)),
    }
