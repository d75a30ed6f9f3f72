"""Convert PyTorch models to Darknet weights, and prove the result in real darknet."""

import importlib
from typing import TYPE_CHECKING, Any

from harness.errors import BadInput, EngineError, HarnessError

if TYPE_CHECKING:
    from harness.api.adapt import adapt
    from harness.api.build import build
    from harness.api.check import check, demo
    from harness.api.convert import convert
    from harness.api.detect import detect
    from harness.api.evaluate import evaluate
    from harness.api.export import export
    from harness.api.inspect import inspect
    from harness.api.load import load, save
    from harness.surgery.loading import load_matching
    from harness.surgery.modules import (
        drop_classifier,
        make_pool_adaptive,
        set_classes,
        set_input_channels,
    )

# Imported on first use, because most of them need torch, which takes seconds.
_HOMES = {
    **{name: f"api.{name}" for name in ("adapt", "build", "check", "convert", "export", "inspect")},
    "demo": "api.check",
    "detect": "api.detect",
    "evaluate": "api.evaluate",
    **dict.fromkeys(("load", "save"), "api.load"),
    "load_matching": "surgery.loading",
    **dict.fromkeys(("drop_classifier", "make_pool_adaptive"), "surgery.modules"),
    **dict.fromkeys(("set_classes", "set_input_channels"), "surgery.modules"),
}
__all__ = [
    "BadInput",
    "EngineError",
    "HarnessError",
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
    if name not in _HOMES:
        raise AttributeError(f"module 'harness' has no attribute {name!r}")
    return getattr(importlib.import_module(f"harness.{_HOMES[name]}"), name)
