"""`evaluate`: a detector's mAP on labelled images, alone or against another file's."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from harness.api.arguments import numbers, public
from harness.api.detectors import detector_request
from harness.datasets.opening import open_data_set
from harness.detection.suppression import OVERLAP
from harness.errors import BadInput, inapplicable
from harness.files import StrPath, write_bytes
from harness.formats.onnx_layout import is_onnx
from harness.formats.outputs import guard
from harness.images.finding import as_paths
from harness.inference.detector import SCORING_BOXES, SCORING_THRESHOLD, Choices, Detector
from harness.inference.opening import (
    CHECKPOINT,
    LONG_RUN,
    DetectorRequest,
    kind_of,
    namesake_cfg,
    open_detector,
)
from harness.report import Reports, scores
from harness.scoring.evaluation import MARGIN, evaluation
from harness.scoring.results import Evaluation
from harness.sources.request import SourceRequest

if TYPE_CHECKING:
    from harness.tracing.recording.model import ModelSource


@public
def evaluate(
    file: StrPath,
    *,
    images: Sequence[StrPath] | StrPath = (),
    labels: StrPath | None = None,
    cfg: StrPath | None = None,
    against: StrPath | None = None,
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

    Args:
        file: A .weights file, an ONNX file or a checkpoint.
        images: Images, folders and lists of them, or a .data, YAML or COCO JSON file.
        labels: A folder of YOLO text files, or one of those three kinds of file. Default: the
            text files beside the images or in `labels`.
        against: A second file as the baseline, such as the checkpoint that `file` was made from.
        against_cfg: Its cfg. Default: the one beside it that is named as it is, or else `cfg`.
        margin: How far either mAP, in 0..1, may lie below the baseline's. Default: 0.005.
        json: Where to write the result as JSON.
        html: Where to write it as a web page, with precision-recall curves.

    These are as for `detect`, and apply to whichever file they suit: `cfg`, `names`, `size`, `fit`,
    `threshold`, `overlap` and `max_boxes`; `mapping`, `model`, `code`, `entry`, `bn_eps`,
    `trust_cfg`, `mean`, `std` and `bgr`; `engine`, `cuda`, `darknet`, `image` and `timeout`.

    Returns:
        The fields of the JSON report. A drop beyond the margin is a result that is false.

    Raises:
        BadInput: A file, a label or an option is wrong, or no image has a label.
        EngineError: The engine that was asked for could not be built or run.
    """
    reports = Reports(json=json, html=html)
    with reports.even_if_stopped():
        choices = Choices(threshold, overlap, max_boxes, fit)
        if not against:
            inapplicable("there is no --against", against_cfg=against_cfg, margin=margin)
        elif is_onnx(against):
            inapplicable("an ONNX file needs no cfg", against_cfg=against_cfg)
        margin = MARGIN if margin is None else margin
        if not 0 <= margin < 1:
            raise BadInput(f"Expected --margin from 0 to below 1, such as 0.01, found {margin}.")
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
        files = [file, against] if against else [file]
        request = detector_request(files, cfg, names, size, source, engine_options)
        data = open_data_set(as_paths(images), Path(labels) if labels else None)
        guard(reports.outputs, [*files, *as_paths(images), labels, names, mapping])
        # A comparison may be of our own ONNX file, which has to meet an independent engine.
        request = replace(request, is_long_run=len(data.images) >= LONG_RUN and not against)
        detector = open_detector(request)
        baseline = _baseline(request, detector, Path(against), against_cfg) if against else None
        result = evaluation(data, detector, baseline, choices, margin)
    if json:
        write_bytes(json, scores.as_json(result))
    if html:
        write_bytes(html, scores.as_html(result))
    return result


def _baseline(
    request: DetectorRequest, detector: Detector, file: Path, cfg: StrPath | None
) -> Detector:
    """What it does not say itself is taken from the first file."""
    cfg = cfg or namesake_cfg(file, request.source)
    if not cfg and is_onnx(request.file):  # for which --cfg cannot have been meant
        cfg = request.cfg
    is_own_code = kind_of(file) == CHECKPOINT and request.source.names_a_module
    if not cfg and (request.cfg or not is_own_code):
        cfg = detector.cfg
    size = request.size
    if not cfg and not is_onnx(file):
        size = detector.shape[2], detector.shape[1]
    return open_detector(replace(request, file=file, cfg=cfg, size=size))
