"""Find the line of the user's code that is running, so that a message can point at it."""

import inspect
from pathlib import Path

import torch

from harness.tracing.recording.model import Model

_TORCH_FOLDER = str(Path(torch.__file__).parent)
_TRACING_FOLDER = str(Path(__file__).parents[1])


def call_site() -> str:
    """Return the file and line of the innermost caller outside torch and the tracer.

    It is empty if the model is made of torch's own modules alone.
    """
    frame = inspect.currentframe()
    while frame:
        code = frame.f_code
        if code is Model.__call__.__code__:
            break
        if not code.co_filename.startswith((_TORCH_FOLDER, _TRACING_FOLDER)):
            return f"{code.co_filename}, line {frame.f_lineno}"
        frame = frame.f_back
    return ""
