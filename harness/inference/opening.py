"""Open a detector's file, and choose what computes its boxes.

Torch is imported only where it is needed, since that takes longer than a few dozen images do.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import numpy as np

from harness.engines import opencv
from harness.engines.choice import Unsupported, choose_engine, named_engine
from harness.engines.job import Engine
from harness.engines.onnx_runtime import OnnxModel
from harness.engines.settings import Settings
from harness.errors import BadInput
from harness.files import StrPath
from harness.forks.known import OPENCV
from harness.forks.support import misreadings
from harness.formats.fit import read_params
from harness.formats.layer import dims
from harness.formats.names import Names, find_names
from harness.formats.network import Network, at_size, read_network
from harness.formats.onnx_layout import is_onnx
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import WeightsFile
from harness.images import CROP, LETTERBOX, STRETCH
from harness.images.resizing import Size
from harness.inference import in_onnx
from harness.inference.detector import Detector, Fit, Runner, one_by_one
from harness.inference.in_darknet import DarknetRunner
from harness.inference.in_opencv import opencv_predictor
from harness.sources.request import SourceRequest

WEIGHTS, ONNX, CHECKPOINT = "weights", "onnx", "checkpoint"
# Images. For Yolo-Fastest the conversion takes 2.5 s, and saves 6 ms an image against OpenCV.
LONG_RUN = 500
_COLOUR = 3


@dataclass(frozen=True)
class DetectorRequest:
    file: Path
    cfg: StrPath | None
    names: StrPath | None
    size: Size | None
    engine: Settings  # for a .weights file
    source: SourceRequest  # for a checkpoint
    is_long_run: bool = False  # so that converting a .weights file to ONNX first pays


def kind_of(file: StrPath) -> str:
    if is_onnx(file):
        return ONNX
    return CHECKPOINT if is_checkpoint(file) else WEIGHTS


def namesake_cfg(file: Path, source: SourceRequest) -> Path | None:
    """The cfg beside a file and named as it is, unless the user's own code says it all."""
    kind = kind_of(file)
    if kind == ONNX or (kind == CHECKPOINT and source.names_a_module):
        return None
    # `convert` writes the first where the weights do not fit the user's own.
    suffixes = (".deploy.cfg", ".cfg") if kind == WEIGHTS else (".cfg",)
    return next(filter(Path.is_file, map(file.with_suffix, suffixes)), None)


def open_detector(request: DetectorRequest) -> Detector:
    kind = kind_of(request.file)
    if kind == ONNX:
        return _from_onnx(request)
    net = None
    if cfg := request.cfg or namesake_cfg(request.file, request.source):
        net = read_network(cfg)
        net = at_size(net, request.size) if request.size else net
        _require_heads(net)
    if kind == CHECKPOINT:
        return _from_checkpoint(request, net)
    if not net:
        raise BadInput(f"{request.file}: a .weights file needs its cfg. Pass it as --cfg.")
    return _from_weights(request, net)


def _require_heads(net: Network) -> None:
    if not net.heads:
        raise BadInput(
            f"{net.file}: expected a detector, found no layer that gives boxes, such as [yolo]. "
            "`check` shows a classifier's top classes."
        )


def _detector(
    request: DetectorRequest, net: Network, names: Names, computed_by: str, run: Runner
) -> Detector:
    fit = None
    if net.states_fit:
        fit = Fit(LETTERBOX if net.letter_box else STRETCH, "as the cfg says")
    return Detector(
        file=str(request.file),
        cfg=net.file,
        computed_by=computed_by,
        run=run,
        shape=net.shape,
        classes=net.classes,
        names=names.labels,
        fit=fit,
        inputs=[names.file] if names.file else [],
        notes=[f"The class names are from {names.file}."] if names.file else [],
    )


def _from_weights(request: DetectorRequest, net: Network) -> Detector:
    params = read_params(WeightsFile(request.file), net)  # an engine would run a misfit too
    names = find_names(net, request.names)
    if request.is_long_run and _is_left_to_us(request.engine) and in_onnx.available():
        run = one_by_one(in_onnx.converted_predictor(net, params), str(request.file))
        return _detector(request, net, names, "ONNX Runtime, on our conversion of it", run)
    engine = _engine(request.engine, net)
    if not engine:
        from harness.inference import in_pytorch
        from harness.sources.source import Source

        source = Source(net, params)
        run = one_by_one(in_pytorch.pytorch_predictor(source), str(request.file))
        return _detector(request, net, names, in_pytorch.computed_by(source), run)
    about = engine.about
    if about.fork == OPENCV and opencv.users_opencv():
        run = one_by_one(opencv_predictor(net, request.file), str(request.file))
        detector = _detector(request, net, names, f"{about.build}, with its darknet reader", run)
    else:
        run = DarknetRunner(engine, net, request.file, request.engine.timeout)
        detector = _detector(request, net, names, f"{about.fork.title} ({about.build})", run)
    if request.engine.names_a_fork:  # it is what they deploy on, so images are fitted its way
        detector.aligns_corners = about.fork.aligns_corners
        if about.fork.always_letterboxes:
            detector.fit = Fit(LETTERBOX, f"as {about.fork.title} does")
    if _suppresses_by_itself(engine, net):
        detector.notes.append(f"{about.fork.title} has suppressed boxes by its own rules first.")
    return detector


def _is_left_to_us(settings: Settings) -> bool:
    return settings.engine == "auto" and not settings.cuda and not settings.names_a_fork


def _engine(settings: Settings, net: Network) -> Engine | None:
    """The user's choice, or else OpenCV where it can. None leaves the file to our reference."""
    if own := named_engine(settings):
        if wrong := misreadings(net, own.about.fork):
            raise Unsupported(f"{wrong[0].message} Name another engine, or none.")
        return own
    if not _is_left_to_us(settings):
        return choose_engine(settings, net)
    if not opencv.users_opencv() or misreadings(net, OPENCV):
        return None
    reader = opencv.OpenCV()
    return None if _suppresses_by_itself(reader, net) else reader


def _suppresses_by_itself(engine: Engine, net: Network) -> bool:
    """Whether it shows us only the boxes that its own suppression has left."""
    fork = engine.about.fork
    if engine.about.name == "external" and not getattr(engine, "library", None):
        return True
    has_region = any(head.kind == "region" for head in net.heads)
    return has_region and bool(fork.region_overlap or fork.permutes_region)


def _from_checkpoint(request: DetectorRequest, net: Network | None) -> Detector:
    from harness.inference import in_pytorch

    wanted = replace(request.source, checkpoint=request.file)
    source = in_pytorch.open_source(wanted, net, request.size)
    _require_heads(source.net)
    names = find_names(source.net, request.names, source.names, look_beside=net is not None)
    _refuse_conflict(names, request)
    run = one_by_one(in_pytorch.pytorch_predictor(source), str(request.file))
    detector = _detector(request, source.net, names, in_pytorch.computed_by(source), run)
    detector.notes[:0] = source.notes
    if not net:
        detector.cfg = None
    if source.letterboxed and not (net and net.states_fit):
        detector.fit = Fit(LETTERBOX, f"as in {source.letterboxed}")
    return detector


def _from_onnx(request: DetectorRequest) -> Detector:
    file = request.file
    wanted = (_COLOUR, request.size[1], request.size[0]) if request.size else None
    model = OnnxModel(file, wanted)
    if wanted and wanted[1:] != model.shape[1:]:
        raise BadInput(
            f"{file}: it takes only {dims(model.shape[:0:-1])} pixels. Leave out --size, or "
            "convert the model again with it."
        )
    classes = model.candidates(np.zeros((1, *model.shape), np.float32)).scores.shape[1]
    return Detector(
        file=str(file),
        cfg=None,
        computed_by="ONNX Runtime",
        run=one_by_one(model.candidates, str(file)),
        shape=model.shape,
        classes=classes,
        names=_onnx_names(request, model, classes),
        fit=Fit(model.fit, "as the file says") if model.fit and model.fit != CROP else None,
    )


def _onnx_names(request: DetectorRequest, model: OnnxModel, classes: int) -> list[str]:
    """Return the names in the user's file, or else those in the model's metadata."""
    if not request.names:
        return model.names if len(model.names) == classes else []
    # An ONNX file has no cfg. For a file that is given, only the number of classes is asked of one.
    net = cast(Network, SimpleNamespace(classes=classes))
    names = find_names(net, request.names, model.names)
    _refuse_conflict(names, request)
    return names.labels


def _refuse_conflict(names: Names, request: DetectorRequest) -> None:
    """Refuse a names file that contradicts the model's own names, unless the user insists."""
    if names.conflict and not request.source.trust_cfg:
        raise BadInput(str(names.conflict))
