"""Convert PyTorch models to Darknet weights, and prove the result in real darknet.

Each command of `darknet-harness` is a function here, which takes its options as keywords.
Functions and result types are imported on first use, because most need torch, which takes seconds.
"""

import importlib
from typing import TYPE_CHECKING, Any

from harness.errors import BadInput, EngineError, HarnessError

if TYPE_CHECKING:
    from harness.api.adapt import adapt
    from harness.api.build import Build, build
    from harness.api.check import check, demo
    from harness.api.convert import convert
    from harness.api.detect import detect
    from harness.api.evaluate import evaluate
    from harness.api.export import Export, export
    from harness.api.inspect import inspect
    from harness.api.inspection import Inspection, LayerInfo, TensorInfo, WeightsInfo
    from harness.api.load import load, save
    from harness.api.surgery import (
        drop_classifier,
        load_matching,
        make_pool_adaptive,
        set_classes,
        set_input_channels,
    )
    from harness.causes import Cause
    from harness.facts import Basis, Claim, Fact
    from harness.inference.results import Detected, Detection, ImageDetections, Method
    from harness.pipeline.adapting.run import Adaptation
    from harness.pipeline.conversion import Conversion
    from harness.pipeline.saving import Saved
    from harness.reference.module import Darknet
    from harness.scoring.results import ClassScore, Evaluation, ImageDifference, Score
    from harness.surgery.loading import LoadReport
    from harness.verify.result import Box, ImageResult, LayerResult, Obstacle, Result

_NAMES_BY_MODULE = {
    "api.adapt": ("adapt",),
    "api.build": ("Build", "build"),
    "api.check": ("check", "demo"),
    "api.convert": ("convert",),
    "api.detect": ("detect",),
    "api.evaluate": ("evaluate",),
    "api.export": ("Export", "export"),
    "api.inspect": ("inspect",),
    "api.inspection": ("Inspection", "LayerInfo", "TensorInfo", "WeightsInfo"),
    "api.load": ("load", "save"),
    "api.surgery": (
        "drop_classifier",
        "load_matching",
        "make_pool_adaptive",
        "set_classes",
        "set_input_channels",
    ),
    "causes": ("Cause",),
    "facts": ("Basis", "Claim", "Fact"),
    "inference.results": ("Detected", "Detection", "ImageDetections", "Method"),
    "pipeline.adapting.run": ("Adaptation",),
    "pipeline.conversion": ("Conversion",),
    "pipeline.saving": ("Saved",),
    "reference.module": ("Darknet",),
    "scoring.results": ("ClassScore", "Evaluation", "ImageDifference", "Score"),
    "surgery.loading": ("LoadReport",),
    "verify.result": ("Box", "ImageResult", "LayerResult", "Obstacle", "Result"),
}
# Written out, because type checkers and editors read this list without running the file.
__all__ = [
    "Adaptation",
    "BadInput",
    "Basis",
    "Box",
    "Build",
    "Cause",
    "Claim",
    "ClassScore",
    "Conversion",
    "Darknet",
    "Detected",
    "Detection",
    "EngineError",
    "Evaluation",
    "Export",
    "Fact",
    "HarnessError",
    "ImageDetections",
    "ImageDifference",
    "ImageResult",
    "Inspection",
    "LayerInfo",
    "LayerResult",
    "LoadReport",
    "Method",
    "Obstacle",
    "Result",
    "Saved",
    "Score",
    "TensorInfo",
    "WeightsInfo",
    "adapt",
    "build",
    "check",
    "convert",
    "demo",
    "detect",
    "drop_classifier",
    "evaluate",
    "export",
    "inspect",
    "load",
    "load_matching",
    "make_pool_adaptive",
    "save",
    "set_classes",
    "set_input_channels",
]


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"harness.{module}"), name)
    raise AttributeError(f"module 'harness' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
