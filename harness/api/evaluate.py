"""`evaluate`: a detector's mAP on labelled images, alone or against another file's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from harness.api.arguments import EngineOptions, checkpoint_and_model, source_request
from harness.api.boundary import public
from harness.api.detectors import detector_file, detector_request
from harness.datasets.opening import open_data_set
from harness.detection.suppression import OVERLAP
from harness.errors import BadInput, inapplicable
from harness.files import StrPath, write_bytes
from harness.formats.onnx_layout import is_onnx
from harness.formats.outputs import guard
from harness.images.finding import as_paths
from harness.inference.detector import SCORING_BOXES, SCORING_THRESHOLD, Choices
from harness.inference.opening import open_baseline, open_detector
from harness.inference.request import LONG_RUN
from harness.report import Reports, scores
from harness.scoring.evaluation import MARGIN, evaluation
from harness.scoring.results import Evaluation

if TYPE_CHECKING:
    from torch import nn

    from harness.tracing.recording.model import ModelSource


@public
def evaluate(
    file: "StrPath | nn.Module",
    *,
    images: Sequence[StrPath] | StrPath = (),
    labels: StrPath | None = None,
    cfg: StrPath | None = None,
    against: "StrPath | nn.Module | None" = None,
    against_cfg: StrPath | None = None,
    margin: float | None = None,
    names: StrPath | None = None,
    size: tuple[int, int] | None = None,
    fit: str | None = None,
    threshold: float = SCORING_THRESHOLD,
    overlap: float = OVERLAP,
    max_boxes: int = SCORING_BOXES,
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
    html: StrPath | None = None,
) -> Evaluation:
    """Measure a detector's mean average precision, by COCO's protocol.

    With `against`, each keyword applies to whichever of the two it suits: those from `mapping` to
    `bgr` to a checkpoint or a module, and those from `engine` to `timeout` to a .weights file.

    Args:
        file: A .weights file, an ONNX file, a checkpoint, or a module in place of `model`.
        images: Images, folders and lists of them, or a .data, YAML or COCO JSON file.
        labels: A folder of YOLO text files, or one of those three kinds of file. Default: the
            text files beside the images or in `labels`.
        cfg: The network's cfg. Default: the one beside `file` that is named as it is.
        against: A second file or module as the baseline, such as the one that `file` was made from.
        against_cfg: Its cfg. Default: the one beside it that is named as it is, or else `cfg`.
        margin: How far either mAP, in 0..1, may lie below the baseline's. Default: 0.005.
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
        engine: auto, docker, native or opencv, as for `detect`.
        cuda: Use darknet's CUDA build.
        darknet: Your own darknet executable.
        image: Your own container image with darknet.
        timeout: How many seconds the engine may stay silent.
        json: Where to write the result as JSON.
        html: Where to write it as a web page, with precision-recall curves.

    Returns:
        The fields of the JSON report. A drop beyond the margin is a result that is false.

    Raises:
        BadInput: A file, a label or an option is wrong, or no image has a label.
        EngineError: The engine that was asked for could not be built or run.
    """
    reports = Reports(json=json, html=html)
    engine_options = EngineOptions(engine, cuda, darknet=darknet, image=image, timeout=timeout)
    with reports.even_if_stopped():
        choices = Choices(threshold, overlap, max_boxes, fit)
        path, module = checkpoint_and_model(file, model)
        model = module if path else None  # a module in the file's place stays there
        files = [detector_file(file)]
        if against is None or against == "":
            inapplicable("there is no --against", against_cfg=against_cfg, margin=margin)
        else:
            files.append(detector_file(against))
        has_baseline = len(files) > 1
        if has_baseline and isinstance(files[1], Path) and is_onnx(files[1]):
            inapplicable("an ONNX file needs no cfg", against_cfg=against_cfg)
        margin = MARGIN if margin is None else margin
        if not 0 <= margin < 1:
            raise BadInput(f"Expected --margin from 0 to below 1, such as 0.01, found {margin}.")

        paths = [each for each in files if isinstance(each, Path)]
        checkpoint = paths[0] if paths else None
        source = source_request(
            checkpoint, model, code, entry, mapping, bn_eps, trust_cfg, mean, std, bgr
        )
        request = detector_request(files, cfg, names, size, source, engine_options)
        data_set = open_data_set(as_paths(images), Path(labels) if labels else None)
        guard(reports.outputs, [*paths, *as_paths(images), labels, names, mapping])
        # A comparison may be of our own ONNX file, which has to meet an independent engine.
        is_long_run = len(data_set.images) >= LONG_RUN and not has_baseline
        detector = open_detector(replace(request, is_long_run=is_long_run))
        baseline = open_baseline(request, detector, files[1], against_cfg) if has_baseline else None
        result = evaluation(data_set, detector, baseline, choices, margin)
    if json:
        write_bytes(json, scores.as_json(result))
    if html:
        write_bytes(html, scores.as_html(result))
    return result
