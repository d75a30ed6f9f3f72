"""Import training code without letting it install, go online, or change the caller's process."""

import importlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np
import torch

from harness.imports import forget_afterwards
from harness.torch_private import restored_print_options

_ENVIRONMENT = {
    "YOLO_OFFLINE": "true",
    "YOLO_VERBOSE": "false",
    "YOLO_AUTOINSTALL": "false",
    "YOLOv5_AUTOINSTALL": "false",
    # YOLOv5 runs pip if it misses ultralytics, whatever the above say.
    "PIP_NO_INDEX": "1",
    "PIP_DRY_RUN": "1",
}
# The functions that ultralytics or YOLOv5 replace with their own.
_PATCHED = {
    "torch": ("save", "load"),
    "cv2": ("imread", "imwrite", "imshow"),
    "PIL.Image": ("open",),
}


@contextmanager
def contained_side_effects() -> Iterator[None]:
    """Keep the imports inside it offline, and afterwards undo the settings that they change."""
    had_ultralytics = "ultralytics" in sys.modules
    with ExitStack() as afterwards:
        settings_folder = afterwards.enter_context(tempfile.TemporaryDirectory())
        afterwards.enter_context(_environment(_ENVIRONMENT | {"YOLO_CONFIG_DIR": settings_folder}))
        afterwards.enter_context(warnings.catch_warnings(action="ignore"))
        afterwards.enter_context(np.printoptions())
        afterwards.enter_context(restored_print_options())
        _restore_thread_counts(afterwards)
        _restore_functions(afterwards)
        _restore_loggers(afterwards)
        try:
            yield
        finally:
            if not had_ultralytics:  # the caller's own import has to read the caller's settings
                forget_afterwards("ultralytics")


def _restore_thread_counts(afterwards: ExitStack) -> None:
    with suppress(ImportError):  # OpenCV need not be installed
        import cv2

        afterwards.callback(cv2.setNumThreads, cv2.getNumThreads())
    afterwards.callback(torch.set_num_threads, torch.get_num_threads())


def _restore_loggers(afterwards: ExitStack) -> None:
    for logger in (logging.getLogger(), logging.getLogger("ultralytics")):
        afterwards.callback(setattr, logger, "handlers", list(logger.handlers))
        afterwards.callback(logger.setLevel, logger.level)


def _restore_functions(afterwards: ExitStack) -> None:
    for module_name, names in _PATCHED.items():
        with suppress(ImportError):  # OpenCV need not be installed
            module = importlib.import_module(module_name)
            for name in names:
                afterwards.callback(setattr, module, name, getattr(module, name))


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    """Set these variables, and afterwards restore all, including any that the code has set."""
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
