"""Open a detector's file or module, and choose what computes its boxes.

Torch is imported only where it is needed, since that takes longer than a few dozen images do.
"""

from dataclasses import replace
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
from harness.formats.layer import COLOUR_CHANNELS, dims
from harness.formats.names import Names, find_names
from harness.formats.network import Network, at_size, read_network
from harness.formats.onnx_layout import is_onnx
from harness.formats.sniff import is_checkpoint
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.images import CROP, LETTERBOX, STRETCH
from harness.inference import in_onnx
from harness.inference.detector import Detector, Fit, Runner, one_by_one
from harness.inference.in_darknet import DarknetRunner
from harness.inference.in_opencv import opencv_predictor
from harness.inference.request import DetectorFile, DetectorRequest, Kind, kind_of


def open_detector(request: DetectorRequest) -> Detector:
    """Make a .weights file, an ONNX file, a checkpoint or a module ready to run."""
    file = request.file
    if isinstance(file, Path) and is_onnx(file):
        return _from_onnx(file, request)
    net = _network(request)
    if not isinstance(file, Path) or is_checkpoint(file):
        return _from_pytorch(request, net)
    if not net:
        raise BadInput(f"{file}: a .weights file needs its cfg. Pass it as --cfg.")
    return _from_weights(file, request, net)


def open_baseline(
    first: DetectorRequest, detector: Detector, file: DetectorFile, cfg: StrPath | None
) -> Detector:
    """Open the file that `detector` is compared with. What it does not say is taken from that."""
    request = replace(first, file=file)
    cfg = cfg or request.namesake_cfg()
    if not cfg and kind_of(first.file) == Kind.ONNX:  # for which --cfg cannot have been meant
        cfg = first.cfg
    if not cfg and (first.cfg or not request.has_own_code):
        cfg = detector.cfg
    size = first.size
    if not cfg and kind_of(file) != Kind.ONNX:
        _, height, width = detector.shape
        size = (width, height)
    return open_detector(replace(request, cfg=cfg, size=size))


def _network(request: DetectorRequest) -> Network | None:
    """Read the cfg that was given or lies beside the file, at the size that was asked for."""
    cfg = request.cfg or request.namesake_cfg()
    if not cfg:
        return None
    net = read_network(cfg)
    if request.size:
        net = at_size(net, request.size)
    _require_heads(net)
    return net


def _require_heads(net: Network) -> None:
    if not net.heads:
        raise BadInput(
            f"{net.file}: expected a detector, found no layer that gives boxes, such as [yolo]. "
            "`check` shows a classifier's top classes."
        )


def _detector(
    request: DetectorRequest, net: Network, names: Names, computed_by: str, run: Runner
) -> Detector:
    """Describe a detector by its cfg, whatever runs it."""
    fit = None
    if net.states_fit:
        fit = Fit(LETTERBOX if net.letter_box else STRETCH, "as the cfg says")
    return Detector(
        file=request.title,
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


def _from_weights(file: Path, request: DetectorRequest, net: Network) -> Detector:
    """Open a .weights file in ONNX Runtime, in an engine, or else in our own module."""
    params = read_params(WeightsFile(file), net)  # an engine would run a misfit too
    names = find_names(net, request.names)
    if request.is_long_run and _is_left_to_us(request.engine) and in_onnx.available():
        run = one_by_one(in_onnx.converted_predictor(net, params), str(file))
        return _detector(request, net, names, "ONNX Runtime, on our conversion of it", run)
    if engine := _engine(request.engine, net):
        return _in_engine(file, request, net, names, engine)
    from harness.inference import in_pytorch
    from harness.sources.source import Source

    source = Source(net, params)
    run = one_by_one(in_pytorch.pytorch_predictor(source), str(file))
    return _detector(request, net, names, in_pytorch.computed_by(source), run)


def _in_engine(
    file: Path, request: DetectorRequest, net: Network, names: Names, engine: Engine
) -> Detector:
    """Return a detector that runs a .weights file in darknet or in OpenCV."""
    about = engine.about
    if about.fork == OPENCV and opencv.users_opencv():
        run = one_by_one(opencv_predictor(net, file), str(file))
        computed_by = f"{about.build}, with its darknet reader"
    else:
        run = DarknetRunner(engine, net, file, request.engine.timeout)
        computed_by = f"{about.fork.title} ({about.build})"
    detector = _detector(request, net, names, computed_by, run)
    if request.engine.names_a_fork:  # it is what they deploy on, so images are fitted its way
        detector.aligns_corners = about.fork.aligns_corners
        if about.fork.always_letterboxes:
            detector.fit = Fit(LETTERBOX, f"as {about.fork.title} does")
    if _suppresses_by_itself(engine, net):
        detector.notes.append(f"{about.fork.title} has suppressed boxes by its own rules first.")
    return detector


def _is_left_to_us(settings: Settings) -> bool:
    """Whether the user has asked for no particular engine."""
    return settings.engine == "auto" and not settings.cuda and not settings.names_a_fork


def _engine(settings: Settings, net: Network) -> Engine | None:
    """Return the user's choice, or else OpenCV where it can. None stands for our own module."""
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


def _from_pytorch(request: DetectorRequest, net: Network | None) -> Detector:
    """Open a checkpoint or a module."""
    from harness.inference import in_pytorch

    if isinstance(request.file, Path):
        wanted = replace(request.source, checkpoint=request.file)
    else:  # the options that are dropped here are for a checkpoint that it is compared with
        wanted = replace(
            request.source, checkpoint=None, model=request.file, code=None, entry=None, mapping=None
        )
    source = in_pytorch.open_source(wanted, net, request.size)
    _require_heads(source.net)
    names = find_names(source.net, request.names, source.names, look_beside=net is not None)
    _refuse_conflict(names, request)
    run = one_by_one(in_pytorch.pytorch_predictor(source), request.title)
    detector = _detector(request, source.net, names, in_pytorch.computed_by(source), run)
    detector.notes = source.notes + detector.notes
    if not net:
        detector.cfg = None
    if source.letterboxed and not (net and net.states_fit):
        detector.fit = Fit(LETTERBOX, f"as in {source.letterboxed}")
    return detector


def _from_onnx(file: Path, request: DetectorRequest) -> Detector:
    """Return a detector for an ONNX file. A run on a blank image counts its classes."""
    wanted = (COLOUR_CHANNELS, request.size[1], request.size[0]) if request.size else None
    model = OnnxModel(file, wanted)
    _, height, width = model.shape
    if wanted and wanted[1:] != (height, width):
        raise BadInput(
            f"{file}: it takes only {dims((width, height))} pixels. Leave out --size, or "
            "convert the model again with it."
        )
    blank = np.zeros((1, *model.shape), np.float32)
    classes = model.candidates(blank).scores.shape[1]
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
