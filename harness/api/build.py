"""`build`: make darknet ready ahead of the first check."""

from typing import Unpack

from harness.engines import choice
from harness.engines.job import Description
from harness.engines.settings import EngineOptions, settle
from harness.errors import BadInput
from harness.files import clear_errors


@clear_errors
def build(**options: Unpack[EngineOptions]) -> Description:
    """Build darknet, or find it in the cache. A CUDA build needs no GPU."""
    settings = settle(options)
    if settings.engine == "opencv":
        raise BadInput("OpenCV needs no build. Use --engine docker or --engine native.")
    return choice.build(settings).about
