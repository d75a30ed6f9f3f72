"""`export`: write a module as a cfg and weights, and prove them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import ArrayLike

from harness.api.arguments import named_fork, numbers, public
from harness.api.load import load
from harness.engines.settings import settle
from harness.errors import BadInput, inapplicable, one_of
from harness.facts import Claim
from harness.files import StrPath, with_suffixes
from harness.formats.fit import read_params
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.images.finding import as_paths
from harness.pipeline.request import Request
from harness.pipeline.run import run
from harness.reference.module import Darknet
from harness.report import Reports
from harness.report.text import text
from harness.sources.drafted import Draft
from harness.sources.request import SourceRequest
from harness.tracing.ending.head_options import HeadOptions
from harness.tracing.recording.model import ModelSource
from harness.verify.compare import TOLERANCE
from harness.verify.result import UNVALIDATED, Result


@dataclass
class Export:
    cfg: Path
    weights: Path
    runs_on: list[str]
    notes: list[str]
    result: Result | None  # None if it is unvalidated. After a failed one, nothing is written.
    assumed: list[Claim]

    def __bool__(self) -> bool:
        """Whether the files were written."""
        return self.result is None or self.result.passed


@public
def export(
    checkpoint: StrPath | None = None,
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
        checkpoint: A whole pickled model, the weights for `model`, or a .weights file.
        cfg: The cfg of that .weights file. The pair is then written again, for `target`.
        size: The input's width and height. Default: what the model was trained at.
        output: The stem of the files: `output`.cfg, .weights and, where they apply, .names
            and .data.
        channels: The input's channels. Default: what its first convolution takes.
        target: The fork to write for: pjreddie, alexeyab, hank or opencv. Default: most of them.
        anchors: Widths and heights in pixels, as in a cfg.
        masks: For each head in the model's order, the numbers of its anchors.
        decode: How raw heads become boxes: v3 or v5.
        scale_xy: The heads' scale_x_y.
        softmax: Whether a classifier ends in [softmax]. Default: if it has class names, or is for
            training. For a detector's raw branches, whether class scores are a softmax.
        for_training: Write files that darknet trains as it would a plain copy.
        raw: Write the last convolutions as outputs, for your own code to decode.
        names: A file of class names. Default: the model's own.
        validate: Run the files in an engine before keeping them.

    These are as for `check`: `model`, `code`, `entry`, `bn_eps`, `trust_cfg`, `mean`, `std`,
    `bgr`, `untrained`, `images` and `tolerance`; `engine`, `cuda`, `cuda_arch`, `stock`, `source`,
    `base_image`, `darknet`, `image` and `timeout`; `json`, `junit`, `html`, `picture` and
    `summary`.

    Returns:
        The paths and the check's result. It is false if that failed, and nothing was written.
    """
    reports = Reports(json, junit, html, picture, summary)
    with reports.even_if_stopped():
        new_cfg, weights, _ = with_suffixes(output, ".cfg", ".weights", ".names")
        one_of("decode", decode, ("v3", "v5"))
        engine_options = {
            "engine": engine,
            "cuda": cuda,
            "cuda_arch": cuda_arch,
            "stock": stock,
            "source": source,
            "base_image": base_image,
            "darknet": darknet,
            "image": image,
            "timeout": timeout,
        }
        if not validate:
            inapplicable("no engine runs with --no-validate", picture=picture, **engine_options)
        if checkpoint:
            inapplicable("it is for a model without a checkpoint", untrained=untrained or None)
        model_option = None
        if cfg:
            inapplicable("--cfg describes the model", model=model, code=code, entry=entry)
            model = _whole_pair(cfg, checkpoint)
            model_option = f"harness:load({str(cfg)!r}, {str(checkpoint)!r})"
            checkpoint = None
            size = size or model.net.shape[:0:-1]
        request = Request(
            reference=SourceRequest(
                checkpoint=checkpoint,
                model=model,
                code=code,
                entry=entry,
                bn_eps=bn_eps,
                trust_cfg=trust_cfg,
                mean=numbers("--mean", mean),
                std=numbers("--std", std),
                bgr=bgr,
            ),
            cfg=Draft(
                file=str(new_cfg),
                size=size,
                channels=channels,
                target=target,
                heads=HeadOptions(
                    anchors=numbers("--anchors", anchors),
                    masks=tuple(map(tuple, masks)),
                    decode=decode,
                    scale_xy=scale_xy,
                    softmax=softmax,
                    raw=raw,
                ),
                for_training=for_training,
                model_option=model_option,
            ),
            engine=settle(engine_options) if validate else None,
            reports=reports,
            images=as_paths(images),
            names=names,
            output=weights,
            target=named_fork(target),
            for_training=for_training,
            untrained=untrained,
            tolerance=tolerance,
        )
        result = run(request)
    reports.write(result)
    if result.verdict == UNVALIDATED:
        return Export(
            new_cfg, weights, result.runs_on, text(result).splitlines(), None, result.assumed
        )
    return Export(new_cfg, weights, result.runs_on, result.notes, result, result.assumed)


def _whole_pair(cfg: StrPath, weights: StrPath | None) -> Darknet:
    if not weights:
        raise BadInput("Expected a .weights file with --cfg, found none.")
    read_params(WeightsFile(weights), read_network(cfg))  # `load` would fill up a partial file
    return load(cfg, weights)
