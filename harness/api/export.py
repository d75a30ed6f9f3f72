"""`export`: write a module as a cfg and weights, and prove them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import ArrayLike
from torch import nn

from harness.api.arguments import (
    EngineOptions,
    checkpoint_and_model,
    named_fork,
    numbers,
    source_request,
)
from harness.api.boundary import public
from harness.errors import BadInput, inapplicable, one_of
from harness.facts import Claim
from harness.files import StrPath, with_suffixes
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.images.finding import as_paths
from harness.pipeline.loading import as_module
from harness.pipeline.request import Request
from harness.pipeline.run import run
from harness.reference.module import Darknet
from harness.report import Reports
from harness.sources.drafted import Draft
from harness.sources.exported import built_in_options
from harness.tracing.ending.head_options import HeadOptions
from harness.tracing.recording.model import ModelSource
from harness.verify.compare import TOLERANCE
from harness.verify.result import UNVALIDATED, Result


@dataclass
class Export:
    """What `export` did. It is true if the files were written.

    Attributes:
        cfg: The path of the new cfg.
        weights: The path of the new .weights file.
        runs_on: The forks that load those files and compute the model.
        notes: Sentences for the user, such as the command that validates an unvalidated export.
        result: The check of the files, or None if no engine ran them. If it failed, nothing was
            written.
        assumed: The facts that were not proven, and what each rests on.
        report: The fields of the JSON report, whether or not an engine ran.
    """

    cfg: Path
    weights: Path
    runs_on: list[str]
    notes: list[str]
    result: Result | None
    assumed: list[Claim]
    report: Result = field(repr=False)

    def __bool__(self) -> bool:
        return self.result is None or self.result.passed


@public
def export(
    checkpoint: StrPath | nn.Module | None = None,
    *,
    output: StrPath,
    cfg: StrPath | None = None,
    size: tuple[int, int] | None = None,
    channels: int | None = None,
    target: str | None = None,
    anchors: ArrayLike | None = None,
    masks: Sequence[Sequence[int]] = (),
    decode: str | None = None,
    scale_xy: float | None = None,
    softmax: bool | None = None,
    raw: bool = False,
    for_training: bool = False,
    names: StrPath | None = None,
    validate: bool = True,
    model: ModelSource | None = None,
    code: StrPath | None = None,
    entry: str | None = None,
    bn_eps: float | None = None,
    trust_cfg: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    bgr: bool | None = None,
    untrained: bool = False,
    images: Sequence[StrPath] | StrPath = (),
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
) -> Export:
    """Write a model as a cfg and weights, if an engine then agrees with it.

    Args:
        checkpoint: A whole pickled model, a module in place of `model`, the weights for `model`,
            or a .weights file.
        output: The stem of the files: `output`.cfg, .weights and, where they apply, .names
            and .data.
        cfg: The cfg of a .weights file. The pair is then written again, for `target`.
        size: The input's width and height. Default: what the model was trained at.
        channels: The input's channels. Default: what its first convolution takes.
        target: The fork to write for: pjreddie, alexeyab, hank or opencv. Default: most of them.
        anchors: Widths and heights in pixels, as in a cfg.
        masks: For each head in the model's order, the numbers of its anchors.
        decode: How raw heads become boxes: v3 or v5.
        scale_xy: The heads' scale_x_y.
        softmax: Whether a classifier ends in [softmax]. Default: if it has class names, or is for
            training. For a detector's raw branches, whether class scores are a softmax.
        raw: Write the last convolutions as outputs, for your own code to decode.
        for_training: Write files that darknet trains as it would a plain copy.
        names: A file of class names. Default: the model's own.
        validate: Run the files in an engine before keeping them.
        model: Your module, a function that returns it, or "MODULE:FACTORY(ARGUMENTS)".
        code: In place of `model`, the folder of the code that a pickled model was trained with.
        entry: Which model to take, from a checkpoint that holds several.
        bn_eps: The batch-norm epsilon that the model was trained with.
        trust_cfg: Believe the cfg and the options over what the checkpoint suggests.
        mean: What training subtracted from an image in 0..1, red first.
        std: What training then divided by, red first.
        bgr: Whether the model takes BGR. False states that it takes RGB.
        untrained: Write a model's weights even if they are freshly initialised.
        images: Images, folders of them, or lists of their paths. Default: five photographs.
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
        The paths and the check's result. It is false if that failed, and nothing was written.

    Raises:
        BadInput: A file or an option is wrong, darknet cannot express the model, or a guess has to
            be confirmed first.
        EngineError: Darknet could not be built or run.
    """
    reports = Reports(json, junit, html, picture, summary)
    engine_options = EngineOptions(
        engine, cuda, cuda_arch, stock, source, base_image, darknet, image, timeout
    )
    with reports.even_if_stopped():
        checkpoint, model = checkpoint_and_model(checkpoint, model)
        new_cfg, weights = with_suffixes(output, ".cfg", ".weights", ".names")[:2]
        one_of("decode", decode, ("v3", "v5"))
        if not validate:
            reason = "no engine runs with --no-validate"
            inapplicable(reason, picture=picture, **engine_options._asdict())
        if checkpoint:
            inapplicable("it is for a model without a checkpoint", untrained=untrained or None)
        model_option = None
        if cfg:
            inapplicable("--cfg describes the model", model=model, code=code, entry=entry)
            model = _load_whole(cfg, checkpoint)
            if built_in := built_in_options(model.net):
                reason = f"these weights apply {built_in} already"
                inapplicable(reason, mean=mean or None, std=std or None, bgr=bgr or None)
            model_option = f"harness:load({str(cfg)!r}, {str(checkpoint)!r})"
            checkpoint = None
            _, height, width = model.net.shape
            size = size or (width, height)

        mapping = None  # the model's graph places its tensors
        reference = source_request(
            checkpoint, model, code, entry, mapping, bn_eps, trust_cfg, mean, std, bgr
        )
        heads = HeadOptions(
            anchors=numbers("--anchors", anchors),
            masks=tuple(map(tuple, masks)),
            decode=decode,
            scale_xy=scale_xy,
            softmax=softmax,
            raw=raw,
        )
        draft = Draft(
            file=str(new_cfg),
            size=size,
            channels=channels,
            target=target,
            heads=heads,
            for_training=for_training,
            model_option=model_option,
        )
        request = Request(
            reference=reference,
            cfg=draft,
            engine=engine_options.settings() if validate else None,
            reports=reports,
            images=as_paths(images),
            names=names,
            output=weights,
            target=named_fork(target),
            for_training=for_training,
            untrained=untrained,
            tolerance=tolerance,
        )
        report = run(request)
    reports.write(report)
    result = None if report.verdict == UNVALIDATED else report
    return Export(new_cfg, weights, report.runs_on, report.notes, result, report.assumed, report)


def _load_whole(cfg: StrPath, weights: StrPath | None) -> Darknet:
    """Load darknet's files as a module. Unlike `load`, this refuses a partial file."""
    if not weights:
        raise BadInput("Expected a .weights file with --cfg, found none.")
    net = read_network(cfg)
    return as_module(net, read_params(WeightsFile(weights), net), weights)
