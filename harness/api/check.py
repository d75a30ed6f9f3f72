"""`check` and `demo`: convert, run darknet, and compare with PyTorch."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike
from torch import nn

from harness.api.arguments import EngineOptions, checkpoint_and_model, named_fork, source_request
from harness.api.boundary import public
from harness.datasets.opening import open_data_set
from harness.errors import BadInput, inapplicable
from harness.files import StrPath, shipped
from harness.formats.onnx_layout import is_onnx
from harness.formats.sniff import is_checkpoint
from harness.images.finding import as_paths
from harness.pipeline.request import OnnxFile, Request
from harness.pipeline.run import run
from harness.report import Reports
from harness.tracing.recording.model import ModelSource
from harness.verify.compare import TOLERANCE
from harness.verify.result import Result

SAMPLE = Path(__file__).parents[1] / "sample"
_ONNX_USAGE = (
    "An ONNX file is checked against what it was made from, as in `check model.weights --cfg "
    "model.cfg --weights model.onnx`. To write one, use `convert` with -o model.onnx."
)


@public
def check(
    checkpoint: StrPath | nn.Module | None = None,
    *,
    cfg: StrPath,
    weights: StrPath | None = None,
    output: StrPath | None = None,
    names: StrPath | None = None,
    target: str | None = None,
    mapping: StrPath | None = None,
    model: ModelSource | None = None,
    code: StrPath | None = None,
    entry: str | None = None,
    bn_eps: float | None = None,
    trust_cfg: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    bgr: bool | None = None,
    verbatim: bool = False,
    untrained: bool = False,
    images: Sequence[StrPath] | StrPath = (),
    labels: StrPath | None = None,
    size: tuple[int, int] | None = None,
    fit: str | None = None,
    threshold: float | None = None,
    tolerance: float = TOLERANCE,
    engine: str | None = None,
    cuda: bool | None = None,
    cuda_arch: str | None = None,
    stock: bool | None = None,
    source: StrPath | None = None,
    base_image: str | None = None,
    darknet: StrPath | None = None,
    image: str | None = None,
    timeout: float | None = None,
    json: StrPath | None = None,
    junit: StrPath | None = None,
    html: StrPath | None = None,
    picture: StrPath | None = None,
    summary: StrPath | None = None,
) -> Result:
    """Convert a checkpoint or model, or take `weights` from any converter, and prove it in darknet.

    Args:
        checkpoint: A PyTorch checkpoint, a module in place of `model`, or a .weights file to
            check alone.
        cfg: The cfg that will be deployed.
        weights: A file from any converter, to check instead of converting. It may be ONNX.
        output: Where to keep the converted weights if they pass.
        names: The names file that will be deployed.
        target: The fork that must run the files: pjreddie, alexeyab, hank or opencv.
        mapping: A JSON file that places the checkpoint's modules in layers.
        model: Your module, a function that returns it, or "MODULE:FACTORY(ARGUMENTS)".
        code: In place of `model`, the folder of the code that a pickled model was trained with.
        entry: Which model to take, from a checkpoint that holds several.
        bn_eps: The batch-norm epsilon that the model was trained with.
        trust_cfg: Believe the cfg and the options over what the checkpoint suggests.
        mean: What training subtracted from an image in 0..1, red first.
        std: What training then divided by, red first.
        bgr: Whether the model takes BGR. False states that it takes RGB.
        verbatim: Copy the tensors untouched, whatever darknet's batch norm makes of them.
        untrained: Write a model's weights even if they are freshly initialised.
        images: Images, folders of them, or lists of their paths. Default: five photographs.
        labels: YOLO text files' folder, or a .data, YAML or COCO JSON file. The alternatives to
            each assumed fact are scored on them, and one that is clearly better fails the check.
        size: The input's width and height, in place of the cfg's.
        fit: letterbox, stretch or crop. Default: as the deployed fork does it.
        threshold: The lowest score of a box. Default: 0.5.
        tolerance: The largest difference in a layer, as a share of its range.
        engine: auto, docker, native or opencv.
        cuda: Use darknet's CUDA build.
        cuda_arch: Its compute capabilities, such as "86,90". Default: this GPU's.
        stock: Keep darknet's own matrix product.
        source: Debian's tarball of darknet, or a mirror's URL, where apt cannot fetch it.
        base_image: The container image to build darknet on.
        darknet: Your own darknet executable.
        image: Your own container image with darknet.
        timeout: How many seconds the engine may stay silent.
        json: Where to write the result as JSON.
        junit: Where to write it as JUnit XML.
        html: Where to write it as a web page.
        picture: Where to draw both sides' boxes, as a PNG.
        summary: A file to append it to, as Markdown.

    Returns:
        The fields of the JSON report. A mismatch is a result that is false, not an exception.

    Raises:
        BadInput: A file or an option is wrong, or a guess has to be confirmed first.
        EngineError: Darknet could not be built or run.
    """
    reports = Reports(json, junit, html, picture, summary)
    engine_options = EngineOptions(
        engine, cuda, cuda_arch, stock, source, base_image, darknet, image, timeout
    )
    with reports.even_if_stopped():
        checkpoint, model = checkpoint_and_model(checkpoint, model)
        checkpoint, weights, onnx = _files_by_role(
            checkpoint, weights, model, output, target, verbatim
        )
        if checkpoint or model is None:
            inapplicable("it is for a model without a checkpoint", untrained=untrained or None)

        image_paths = as_paths(images)
        data_set = open_data_set(image_paths, Path(labels)) if labels else None
        if data_set and image_paths:  # they may have been a data set's description
            image_paths = tuple(each.path for each in data_set.images)
        reference = source_request(
            checkpoint, model, code, entry, mapping, bn_eps, trust_cfg, mean, std, bgr
        )
        request = Request(
            reference=replace(reference, may_add_layers=not weights),
            cfg=cfg,
            engine=engine_options.settings(),
            reports=reports,
            images=image_paths,
            weights=weights,
            names=names,
            output=Path(output) if output else None,
            target=named_fork(target),
            verbatim=verbatim,
            untrained=untrained,
            fit=fit,
            threshold=threshold,
            tolerance=tolerance,
            size=size,
            labels=data_set,
            onnx=onnx,
        )
        result = run(request)
    reports.write(result)
    return result


def _files_by_role(
    checkpoint: StrPath | None,
    weights: StrPath | None,
    model: ModelSource | None,
    output: StrPath | None,
    target: str | None,
    verbatim: bool,
) -> tuple[StrPath | None, StrPath | None, OnnxFile | None]:
    """Return the checkpoint, the .weights file and the ONNX file, whichever argument held each.

    The options for writing a file are refused if there is one to check already.
    """
    if is_onnx(checkpoint) or is_onnx(output):
        raise BadInput(_ONNX_USAGE)
    onnx = None
    if weights and is_onnx(weights):
        reason = "an ONNX file is checked as it is"
        inapplicable(reason, output=output, target=target, verbatim=verbatim or None)
        if not checkpoint and model is None:
            raise BadInput(_ONNX_USAGE)
        onnx = OnnxFile(Path(weights), is_ours=False)
        weights = None
    if checkpoint and not weights and not is_checkpoint(checkpoint):
        weights = checkpoint
        checkpoint = None
    if weights:
        reason = "the weights are checked as they are"
        inapplicable(reason, output=output, verbatim=verbatim or None)
    return checkpoint, weights, onnx


demo = functools.partial(
    check,
    SAMPLE / "shapes.pt",
    cfg=SAMPLE / "shapes.cfg",
    model="harness.sample.model:ShapesYolo",
    images=shipped("images/scenes"),
)
demo.__doc__ = """Run `check` on the built-in detector and its images. It takes the same keywords.

Returns:
    The result of the check.

Raises:
    BadInput: An option is wrong.
    EngineError: Darknet could not be built or run.
"""
