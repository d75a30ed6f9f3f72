"""The parts of a result that say what was run."""

import platform
from importlib.metadata import version

import numpy as np
import PIL
import torch

from harness.engines.job import Description
from harness.formats.weights import FLOAT_BYTES, HEADER, WeightsFile
from harness.sources.source import Source
from harness.verify.result import LayerResult
from harness.verify.verdict import Judgement


def versions(about: Description | None) -> dict[str, str]:
    """Return the versions of all that could change a result."""
    found = {"darknet-harness": version("darknet-harness")}
    if about:
        found["engine"] = about.build
    found["python"] = platform.python_version()
    return found | {module.__name__: str(module.__version__) for module in (torch, np, PIL)}


def layers(
    source: Source, judgement: Judgement | None, file: WeightsFile | None
) -> list[LayerResult]:
    """Describe each layer for the reports. `file` is the user's, and None for a conversion."""
    header = file.header.size if file else len(HEADER)
    errors = judgement.errors if judgement else {}
    keys = {index: params.key for index, params in source.params.items() if params.key}
    return [
        LayerResult(
            layer.index,
            layer.kind,
            layer.line(),
            keys.get(layer.index),
            header + FLOAT_BYTES * layer.start if layer.arrays else None,
            errors.get(layer.index),
        )
        for layer in source.net.layers
    ]
