"""Usage: without_posix.py CHECKPOINT CFG IMAGE

Runs the commands with what Windows lacks hidden from our code. Other packages, which have code
of their own for Windows, still see this machine as it is.
"""

import builtins
import ctypes
import importlib
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

checkpoint, cfg, image = sys.argv[1:]
POSIX_MODULES = {"fcntl", "grp", "posix", "pty", "pwd", "resource", "termios"}
POSIX_IN_OS = {"O_NONBLOCK", "O_TMPFILE", "fchmod", "fchown", "fork", "geteuid", "getgid", "getuid"}
POSIX_IN_OS |= {"killpg", "mkfifo", "posix_fallocate", "pread", "pwrite", "sched_getaffinity"}
POSIX_IN_OS |= {"setsid", "statvfs", "sysconf", "uname"}
real_import = builtins.__import__


def likeness(module, without=(), **changes):
    copy = ModuleType(module.__name__)

    def attribute(name):
        if name in without:
            raise AttributeError(f"{module.__name__} has no {name} on Windows")
        return changes.get(name) or getattr(module, name)

    copy.__getattr__ = attribute
    return copy


def no_privilege(*_, **__):
    raise OSError("A required privilege is not held by the client")


LIKENESSES = {
    "ctypes": likeness(ctypes, CDLL=lambda name: ctypes.CDLL(os.fspath(name))),
    "os": likeness(os, POSIX_IN_OS),
    "signal": likeness(signal, ["SIGHUP", "SIGKILL", "SIGPIPE"]),
    "sys": likeness(sys, platform="win32"),
}


def restricted_import(name, importer=None, *args, **options):
    if (importer or {}).get("__name__", "").partition(".")[0] == "harness":
        if name in POSIX_MODULES:
            raise ImportError(f"No module named {name!r}")
        if name in LIKENESSES:
            return LIKENESSES[name]
    return real_import(name, importer, *args, **options)


def exit_code(*arguments):
    sys.argv = ["darknet-harness", *arguments]
    try:
        importlib.import_module("harness.cli").main()
    except SystemExit as stop:
        return stop.code or 0


builtins.__import__ = restricted_import
Path.symlink_to = no_privilege
for module in pkgutil.walk_packages(importlib.import_module("harness").__path__, "harness."):
    if not module.name.endswith("__main__"):
        with suppress(ModuleNotFoundError):  # of an extra
            importlib.import_module(module.name)

model = ["--model", "harness.sample.model:ShapesYolo", "--size", "192x192"]
for command in (
    ["--help"],
    ["convert", checkpoint, "--cfg", cfg, "-o", "a.weights"],
    ["convert", checkpoint, "--cfg", cfg, "-o", "a.weights"],  # over an old file
    ["inspect", "a.weights", "--cfg", cfg],
    ["adapt", "a.weights", "--cfg", cfg, "--channels", "1", "-o", "grey"],
    ["check", checkpoint, "--cfg", cfg, "--weights", "a.weights", "--images", image],
    ["export", checkpoint, *model, "--images", image, "-o", "net"],
    ["convert", "a.weights", "--cfg", cfg, "--images", image, "-o", "a.onnx"],
    ["detect", "a.onnx", "--images", image, "--picture", "found.png"],
):
    assert exit_code(*command) == 0, command
assert exit_code("build", "--engine", "native") == 3
