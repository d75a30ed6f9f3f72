"""The cache, and scratch folders that even a killed process does not leave for long."""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock

from harness.errors import EngineError

_PREFIX = "darknet-harness-scratch-"
_TIME_TO_LOCK = 2  # seconds. The owner of a younger folder may not have locked it yet


def cache() -> Path:
    """Return the folder for builds and downloads, which is made if need be."""
    chosen = os.environ.get("DARKNET_HARNESS_CACHE")
    folder = Path(chosen or platformdirs.user_cache_dir("darknet-harness")).absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise EngineError(
            f"{folder}: cannot make the cache: {error.strerror}. Set DARKNET_HARNESS_CACHE."
        ) from None
    return folder


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield an empty folder, which is removed afterwards. A lock shows that it is in use."""
    _remove_orphans()
    with tempfile.TemporaryDirectory(prefix=_PREFIX, ignore_cleanup_errors=True) as name:
        with FileLock(Path(name, "lock")):
            folder = Path(name, "job")
            folder.mkdir()
            yield folder


def _remove_orphans() -> None:
    """Remove the scratch folders that killed runs have left."""
    for orphan in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):  # another user's, or still locked by its owner
            status = orphan.lstat()
            # Windows has no user ids, and gives each user a temporary folder of their own.
            is_ours = not hasattr(os, "getuid") or status.st_uid == os.getuid()
            if is_ours and time.time() - status.st_mtime > _TIME_TO_LOCK:
                with FileLock(orphan / "lock", timeout=0):
                    shutil.rmtree(orphan)
