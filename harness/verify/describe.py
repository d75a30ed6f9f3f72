"""The parts of a result that say what was run, and on what."""

import hashlib
import platform
from collections.abc import Iterator
from importlib.metadata import version

import cv2
import numpy as np
import torch

from harness.engines.job import Description
from harness.files import sha256
from harness.forks.support import loader_note
from harness.formats import cfg
from harness.formats.network import Network
from harness.formats.weights import WeightsFile
from harness.sources.source import Source
from harness.verify.result import LayerResult


def files(net: Network, source: Source, file: WeightsFile) -> dict[str, dict[str, str]]:
    paths = {"checkpoint": source.checkpoint.path} if source.checkpoint else {}
    paths["weights"] = file.path
    found = {role: {"path": str(path), "sha256": sha256(path)} for role, path in paths.items()}
    digest = hashlib.sha256(cfg.encode(net.text)).hexdigest()
    return found | {"cfg": {"path": net.file, "sha256": digest}}


def versions(about: Description) -> dict[str, str]:
    own = {"darknet-harness": version("darknet-harness"), "engine": about.build}
    libraries = {module.__name__: str(module.__version__) for module in (torch, np, cv2)}
    return own | {"python": platform.python_version()} | libraries


def layers(
    net: Network, source: Source, file: WeightsFile, errors: dict[int, float]
) -> Iterator[LayerResult]:
    keys = {index: params.key for index, params in source.params.items() if params.key}
    for x in net.layers:
        offset = file.offset(x) if x.arrays else None
        yield LayerResult(x.index, x.kind, x.line(), keys.get(x.index), offset, errors.get(x.index))


def engine_notes(net: Network, about: Description) -> Iterator[str]:
    yield from about.notes
    if net.shape[0] != 3:
        yield loader_note(net.shape[0])
    nms_kind = net.heads[-1].options.get("nms_kind", "default") if net.heads else "default"
    if nms_kind != "default" and not about.fork.has_nms_kind:
        yield f"Boxes were suppressed by plain IoU, since {about.fork.title} has no nms_kind."
    if about.fork.region_overlap and any(head.kind == "region" for head in net.heads):
        yield "OpenCV suppresses a region's boxes from an IoU of 0.4, and darknet from 0.45."
