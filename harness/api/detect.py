"""`detect`: a detector's boxes on images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from harness.api.arguments import numbers, public
from harness.api.detectors import detector_request
from harness.datasets.opening import listed_images
from harness.detection.suppression import OVERLAP
from harness.errors import BadInput
from harness.files import StrPath
from harness.inference.detector import Choices, Image, find_boxes
from harness.inference.opening import LONG_RUN, open_detector
from harness.inference.results import Detected, ImageDetections, as_detections
from harness.report.box_files import BoxFiles
from harness.sources.request import SourceRequest

if TYPE_CHECKING:
    from harness.tracing.recording.model import ModelSource

THRESHOLD = 0.25  # as in the newer forks' `detector test`
MAX_BOXES = 1000
_BATCH_AXES = 4


@public
def detect(
    file: StrPath,
    *,
    images: Sequence[StrPath | ArrayLike] | StrPath | ArrayLike,
    cfg: StrPath | None = None,
    names: StrPath | None = None,
    size: tuple[int, int] | None = None,
    fit: str | None = None,
    threshold: float = THRESHOLD,
    overlap: float = OVERLAP,
    max_boxes: int = MAX_BOXES,
    mapping: StrPath | None = None,
    model: "ModelSource | None" = None,
    code: StrPath | None = None,
    entry: str | None = None,
    bn_eps: float | None = None,
    trust_cfg: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    bgr: bool | None = None,
    engine: str | None = None,
    cuda: bool | None = None,
    darknet: StrPath | None = None,
    image: str | None = None,
    timeout: float | None = None,
    json: StrPath | None = None,
    picture: StrPath | None = None,
    save_labels: StrPath | None = None,
    save_pictures: StrPath | None = None,
) -> Detected:
    """Find boxes on images.

    Args:
        file: A .weights file, an ONNX file or a checkpoint.
        images: Images, folders, lists of paths, or .data and YAML files. Or arrays of RGB, as
            uint8 or as floats in 0..1. An array with four axes is a batch.
        cfg: The network's cfg. Default: the one beside `file` that is named as it is.
        names: A file of class names. Default: the model's own, or a file beside the cfg.
        size: The input's width and height. Default: the cfg's or the model's.
        fit: letterbox or stretch. Default: as the files say, or else stretch.
        threshold: The lowest score of a box.
        overlap: The IoU above which the weaker of two boxes of a class is dropped.
        max_boxes: The most boxes for one image.
        engine: For a .weights file: auto, docker, native or opencv. auto needs no compiler. It is
            OpenCV 4 if that is installed and can run the file, or else our reference module.
            From 500 images on, it is ONNX Runtime if that is installed.
        json: Where to write the result as JSON.
        picture: Where to draw the image with its boxes as a PNG, or the first twelve side by side.
        save_labels: A folder for each image's boxes as YOLO text. No file there is replaced.
        save_pictures: A folder for each image with its boxes, as a PNG.

    These are as for `check`: `mapping`, `model`, `code`, `entry`, `bn_eps`, `trust_cfg`, `mean`,
    `std` and `bgr` for a checkpoint; `cuda`, `darknet`, `image` and `timeout` for a .weights file.

    Returns:
        Each image's boxes in its own pixels, and how they were made.

    Raises:
        BadInput: A file or an option is wrong.
        EngineError: The engine that was asked for could not be built or run.
    """
    choices = Choices(threshold, overlap, max_boxes, fit)
    source = SourceRequest(
        checkpoint=file,
        model=model,
        code=code,
        entry=entry,
        mapping=mapping,
        bn_eps=bn_eps,
        trust_cfg=trust_cfg,
        mean=numbers("--mean", mean),
        std=numbers("--std", std),
        bgr=bgr,
    )
    engine_options = {
        "engine": engine,
        "cuda": cuda,
        "darknet": darknet,
        "image": image,
        "timeout": timeout,
    }
    request = detector_request([file], cfg, names, size, source, engine_options)
    inputs = _each_image(images)
    detector = open_detector(replace(request, is_long_run=len(inputs) >= LONG_RUN))
    files = BoxFiles(inputs, json, picture, save_labels, save_pictures)
    files.guard([file, detector.cfg, names, mapping, *detector.inputs])

    result = Detected(choices.method(detector), detector.notes, [])
    for each, found in zip(inputs, find_boxes(detector, result.method, inputs), strict=True):
        path = str(each) if isinstance(each, Path) else None
        boxes = as_detections(found, detector.names)
        result.images.append(ImageDetections(path, found.size, boxes))
    files.write(result)
    return result


def _each_image(images: object) -> list[Image]:
    found: list[Image] = []
    for item in images if isinstance(images, list | tuple) else [images]:
        if isinstance(item, str | os.PathLike):
            found += listed_images([Path(item)])
        else:
            array = np.asarray(item)
            found += list(array) if array.ndim == _BATCH_AXES else [array]
    if not found:
        raise BadInput("Expected images, found none. Pass them as --images.")
    return found
