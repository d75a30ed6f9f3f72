"""`convert`: from a checkpoint to darknet's weights, and from those to a checkpoint or ONNX."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from numpy.typing import ArrayLike
from torch import nn

from harness.api.arguments import EngineOptions, checkpoint_and_model, source_request
from harness.api.boundary import public
from harness.errors import BadInput, inapplicable
from harness.files import StrPath
from harness.formats.network import read_network
from harness.formats.onnx_layout import is_onnx
from harness.formats.outputs import checkpoint_output, guard, weights_output
from harness.formats.sniff import is_checkpoint
from harness.images.finding import as_paths
from harness.pipeline.conversion import Conversion, to_checkpoint, to_onnx, to_weights
from harness.pipeline.request import OnnxFile, Request
from harness.report import Reports
from harness.tracing.recording.model import ModelSource
from harness.verify.compare import TOLERANCE


@public
def convert(
    source: StrPath | nn.Module | None,
    *,
    cfg: StrPath,
    output: StrPath,
    template: StrPath | nn.Module | None = None,
    names: StrPath | None = None,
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
    for_training: bool = False,
    untrained: bool = False,
    size: tuple[int, int] | None = None,
    raw_heads: bool = False,
    fit: str | None = None,
    validate: bool = True,
    images: Sequence[StrPath] | StrPath = (),
    tolerance: float | None = None,
    engine: str | None = None,
    darknet: StrPath | None = None,
    image: str | None = None,
    timeout: float | None = None,
    json: StrPath | None = None,
    junit: StrPath | None = None,
    html: StrPath | None = None,
) -> Conversion:
    """Turn a checkpoint or a model into .weights, or .weights into a checkpoint or ONNX.

    An engine runs only for ONNX, so `size` and the keywords after it apply only there.

    Args:
        source: A checkpoint, a module, None for `model` alone, or a .weights file.
        cfg: The network's cfg.
        output: A .weights or .onnx file or, on the way back from .weights, a .pth or .safetensors
            file.
        template: On the way back, a checkpoint whose key names and other entries are kept, or a
            module in place of `model`.
        names: The names file that will be deployed. On the way back, it replaces the template's.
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
        for_training: Keep the kernels' scale, and write a cfg that darknet can train.
        untrained: Write a model's weights even if they are freshly initialised.
        size: The ONNX file's input width and height. Default: the cfg's.
        raw_heads: Have the ONNX file return each head's input instead of boxes.
        fit: The fit that the ONNX file records: letterbox, stretch or crop.
        validate: Compare the ONNX file with an engine before keeping it.
        images: Images, folders of them, or lists of their paths. Default: five photographs.
        tolerance: The largest difference in a layer, as a share of its range.
        engine: auto, docker, native or opencv.
        darknet: Your own darknet executable.
        image: Your own container image with darknet.
        timeout: How many seconds the engine may stay silent.
        json: Where to write the result as JSON.
        junit: Where to write it as JUnit XML.
        html: Where to write it as a web page.

    Returns:
        What was written. It is false if an ONNX file failed its check, and so was not written.

    Raises:
        BadInput: A file or an option is wrong, the model and the cfg differ, or a guess has to be
            confirmed first.
        EngineError: The engine that checks an ONNX file could not be built or run.
    """
    source, model = checkpoint_and_model(source, model)
    if is_onnx(source):
        raise BadInput(f"{source}: ONNX is written, not read. Convert the file that it came from.")
    weights = source if source is not None and not is_checkpoint(source) else None
    is_way_back = weights is not None and not is_onnx(output)
    if source:
        inapplicable("it is for a model without a checkpoint", untrained=untrained or None)
    checkpoint = source
    if is_way_back:
        checkpoint, model = checkpoint_and_model(template, model)
    reference = source_request(
        checkpoint, model, code, entry, mapping, bn_eps, trust_cfg, mean, std, bgr
    )
    reference = replace(reference, may_add_layers=not is_way_back, is_template=is_way_back)
    engine_options = EngineOptions(engine, darknet=darknet, image=image, timeout=timeout)

    if is_onnx(output):
        reports = Reports(json, junit, html)
        with reports.even_if_stopped():
            inapplicable(
                "it is not for ONNX",
                template=template,
                verbatim=verbatim or None,
                for_training=for_training or None,
            )
            if not validate:
                inapplicable("no engine runs with --no-validate", **engine_options._asdict())
            if weights:
                reason = "the weights are converted as they are"
                inapplicable(reason, model=model, code=code, entry=entry)
                reference = replace(reference, checkpoint=None)
            request = Request(
                reference=reference,
                cfg=cfg,
                engine=engine_options.settings() if validate else None,
                reports=reports,
                images=as_paths(images),
                weights=weights,
                names=names,
                untrained=untrained,
                fit=fit,
                tolerance=TOLERANCE if tolerance is None else tolerance,
                size=size,
                onnx=OnnxFile(Path(output), is_ours=True, raw_heads=raw_heads),
            )
            return to_onnx(request)

    inapplicable(
        "it applies only to ONNX, and `check` proves other files",
        size=size,
        raw_heads=raw_heads or None,
        fit=fit,
        no_validate=None if validate else True,
        images=as_paths(images),
        tolerance=tolerance,
        json=json,
        junit=junit,
        html=html,
        **engine_options._asdict(),
    )
    inputs = [source, cfg, checkpoint, mapping, names]
    if weights:
        guard([checkpoint_output(output)], inputs)
        net = read_network(cfg)
        return to_checkpoint(weights, net, output, reference, verbatim, for_training, names)
    inapplicable("it is for the way back from .weights", template=template)
    guard([weights_output(output)], inputs)
    request = Request(
        reference=reference,
        cfg=cfg,
        engine=None,
        reports=Reports(),
        names=names,
        output=Path(output),
        verbatim=verbatim,
        for_training=for_training,
        untrained=untrained,
    )
    return to_weights(request)
