"""`detect`: a detector's boxes on images."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from harness.api.arguments import EngineOptions, checkpoint_and_model, source_request
from harness.api.boundary import public
from harness.api.detectors import detector_file, detector_request
from harness.datasets.opening import listed_images
from harness.detection.suppression import OVERLAP
from harness.errors import BadInput
from harness.files import StrPath
from harness.formats.layer import BATCH_AXES
from harness.inference.detector import Choices, Image, find_boxes
from harness.inference.opening import open_detector
from harness.inference.request import LONG_RUN
from harness.inference.results import Detected, ImageDetections, as_detections
from harness.report.box_files import BoxFiles

if TYPE_CHECKING:
    from torch import nn

    from harness.tracing.recording.model import ModelSource

THRESHOLD = 0.25  # as in the newer forks' `detector test`
MAX_BOXES = 1000  # a judgement: more than a crowded image holds, and few enough to print


@public
def detect(
    file: "StrPath | nn.Module",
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

    The keywords from `mapping` to `bgr` are for a checkpoint or a module, and those from `engine`
    to `timeout` for a .weights file.

    Args:
        file: A .weights file, an ONNX file, a checkpoint, or a module in place of `model`.
        images: Images, folders, lists of paths, or .data and YAML files. Or arrays of RGB, as
            uint8 or as floats in 0..1. An array with four axes is a batch.
        cfg: The network's cfg. Default: the one beside `file` that is named as it is.
        names: A file of class names. Default: the model's own, or a file beside the cfg.
        size: The input's width and height. Default: the cfg's or the model's.
        fit: letterbox or stretch. Default: as the files say, or else stretch.
        threshold: The lowest score of a box.
        overlap: The IoU above which the weaker of two boxes of a class is dropped.
        max_boxes: The most boxes for one image.
        mapping: A JSON file that places the checkpoint's modules in layers.
        model: Your module, a function that returns it, or "MODULE:FACTORY(ARGUMENTS)".
        code: In place of `model`, the folder of the code that a pickled model was trained with.
        entry: Which model to take, from a checkpoint that holds several.
        bn_eps: The batch-norm epsilon that the model was trained with.
        trust_cfg: Believe the cfg and the options over what the checkpoint suggests, and `names`
            over an ONNX file's own.
        mean: What training subtracted from an image in 0..1, red first.
        std: What training then divided by, red first.
        bgr: Whether the model takes BGR. False states that it takes RGB.
        engine: auto, docker, native or opencv. auto needs no compiler. It is OpenCV 4 if that is
            installed and can run the file, or else our reference module. From 500 images on, it is
            ONNX Runtime if that is installed.
        cuda: Use darknet's CUDA build.
        darknet: Your own darknet executable.
        image: Your own container image with darknet.
        timeout: How many seconds the engine may stay silent.
        json: Where to write the result as JSON.
        picture: Where to draw the image with its boxes as a PNG, or the first twelve side by side.
        save_labels: A folder for each image's boxes as YOLO text. No file there is replaced.
        save_pictures: A folder for each image with its boxes, as a PNG.

    Returns:
        Each image's boxes in its own pixels, and how they were made.

    Raises:
        BadInput: A file or an option is wrong.
        EngineError: The engine that was asked for could not be built or run.
    """
    choices = Choices(threshold, overlap, max_boxes, fit)
    path, module = checkpoint_and_model(file, model)
    model = module if path else None  # a module in the file's place stays there
    source = source_request(path, model, code, entry, mapping, bn_eps, trust_cfg, mean, std, bgr)
    engine_options = EngineOptions(engine, cuda, darknet=darknet, image=image, timeout=timeout)
    request = detector_request([detector_file(file)], cfg, names, size, source, engine_options)
    inputs = _each_image(images)
    detector = open_detector(replace(request, is_long_run=len(inputs) >= LONG_RUN))
    outputs = BoxFiles(inputs, json, picture, save_labels, save_pictures)
    outputs.guard([path, detector.cfg, names, mapping, *detector.inputs])

    result = Detected(choices.method(detector), detector.notes, [])
    for each, found in zip(inputs, find_boxes(detector, result.method, inputs), strict=True):
        image_path = str(each) if isinstance(each, Path) else None
        boxes = as_detections(found, detector.names)
        result.images.append(ImageDetections(image_path, found.size, boxes))
    outputs.write(result)
    return result


def _each_image(images: object) -> list[Image]:
    """Return single images, with folders, lists and batches taken apart."""
    items = images if isinstance(images, list | tuple) else [images]
    found: list[Image] = []
    for item in items:
        if isinstance(item, str | os.PathLike):
            found += listed_images([Path(item)])
        else:
            array = np.asarray(item)
            found += list(array) if array.ndim == BATCH_AXES else [array]
    if not found:
        raise BadInput("Expected images, found none. Pass them as --images.")
    return found
