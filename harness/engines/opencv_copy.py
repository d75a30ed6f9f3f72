"""Our own OpenCV 4, in the cache. OpenCV's wheels overwrite each other, so we require none."""

import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from filelock import FileLock

from harness.console import follow, say
from harness.engines.folders import cache
from harness.errors import EngineError
from harness.files import sha256, write_bytes

VERSION = "4.14.0.94"  # the release that the tables in harness/forks are tested against
_WHEEL = f"opencv-python-headless=={VERSION}"
_OTHER_WAYS = 'install OpenCV 4 yourself ("opencv-python-headless<5"), or use --darknet PATH'


def installed() -> Path:
    """The folder to import `cv2` from. It is fetched on first use, and again if it is damaged."""
    # The wheel uses Python's stable ABI, so one copy serves every version of Python.
    folder = cache() / f"opencv-{VERSION}-{sysconfig.get_platform()}"
    stored = folder.with_name(f"{folder.name}.sha256")

    def is_intact() -> bool:
        return stored.is_file() and stored.read_bytes() == _digest(folder)

    with FileLock(cache() / "opencv.lock"):
        if not is_intact():
            _install(folder)
            write_bytes(stored, _digest(folder))
    return folder


def _digest(folder: Path) -> bytes:
    """Return one hash of every file's name and contents."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    contents = [(path.relative_to(folder).as_posix(), sha256(path)) for path in files]
    return hashlib.sha256(repr(contents).encode()).hexdigest().encode()


def _install(folder: Path) -> None:
    """Fetch the pinned wheel into a folder of its own, with pip."""
    if not importlib.util.find_spec("pip"):
        raise EngineError(
            f"This check needs OpenCV 4, and {sys.executable} has no pip to fetch it with. "
            f"Run `python -m ensurepip`, {_OTHER_WAYS}."
        )
    say(f"Fetching OpenCV {VERSION} into {folder}. This happens once, and changes no package.")
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-P", "-m", "pip", "install", _WHEEL, "--target", str(folder)]
    command += ["--no-deps", "--only-binary=:all:", "--no-compile", "--no-input", "--retries=1"]
    # The user's index and certificates apply, but not their rules for installing into Python.
    overrides = {"PIP_USER": "0", "PIP_REQUIRE_VIRTUALENV": "0", "PIP_ROOT_USER_ACTION": "ignore"}
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=os.environ | overrides,
        errors="replace",
    ) as pip:
        log = follow("Fetching OpenCV", pip.stdout or ())
    if pip.returncode or not (folder / "cv2").is_dir():
        raise EngineError(
            f"This check needs OpenCV 4, and pip could not fetch {_WHEEL}:\n{log}\n"
            f"Run `darknet-harness build --engine opencv` once with a network, {_OTHER_WAYS}."
        )
