"""Write a module that was loaded from darknet's files as such files again."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from harness.errors import BadInput
from harness.files import StrPath, with_suffixes
from harness.forks.deploying import renamed, training_readers, with_clean_cfg
from harness.forks.portability import portability
from harness.forks.usage import with_usage
from harness.formats.bundle import whole_model
from harness.formats.layer import COLOUR_CHANNELS
from harness.formats.network import Network
from harness.formats.params import Params, flaw
from harness.formats.training import helper_layers, with_training_cfg
from harness.formats.weights import write_weights
from harness.pipeline.input_evidence import input_evidence
from harness.reference.module import Darknet
from harness.reference.read_back import USE_EXPORT, current_params, matching_network
from harness.sources.request import SourceRequest
from harness.sources.scaling import fold_colour_order
from harness.sources.source import Source
from harness.surgery import softmax_heads
from harness.surgery.proof import is_close, random_image
from harness.surgery.training_due import training_due
from harness.tracing.recording.model import Model, open_module
from harness.tracing.recording.record import run
from harness.verify.kernel_scale import at_training_scale


@dataclass
class Saved:
    """What `save` wrote.

    Attributes:
        cfg: The path of the new cfg.
        weights: The path of the new .weights file.
        names: The path of the new names file, or None if the module knows no names.
        notes: For training: what changed in the cfg, and the commands that train the files.
    """

    cfg: Path
    weights: Path
    names: Path | None
    notes: list[str] = field(default_factory=list)


def save_module(
    model: nn.Module,
    output: StrPath,
    verbatim: bool,
    for_training: bool,
    trust_cfg: bool,
    bgr: bool | None,
) -> Saved:
    """Do the work of `harness.save`, which documents the arguments."""
    cfg, weights, names = with_suffixes(output, ".cfg", ".weights", ".names")
    module = open_module(model)
    if not isinstance(module, Darknet):
        found = type(module).__name__
        raise BadInput(f"Expected a module from harness.load, found {found}. {USE_EXPORT}")
    net = matching_network(module)
    params = current_params(module, net)
    _require_usable_values(net, params)
    _require_same_function(module, Darknet(net, params))
    if bgr:
        params = _for_rgb(net, params)
    if not trust_cfg:
        _require_darknets_input(net, params, bgr, may_ask=not module.came_with_input_doubt)
    labels = _class_names(module, net)
    names_file = names if labels else None

    notes = _softmax_notes(module, for_training)
    if for_training:
        net, params, cfg_notes = with_training_cfg(net, params, helper_layers(net))
        notes += cfg_notes
    if for_training and not verbatim:
        params, scale_notes = at_training_scale(net, params)
        notes += scale_notes
    net = renamed(with_clean_cfg(net, training_readers(net), labels=labels), str(cfg))
    bundle = whole_model(weights, net.text, None, labels)
    if for_training:
        bundle, usage = with_usage(bundle, net, labels, names_file, for_training=True)
        if usage:
            notes += usage.notes(portability(net).forks)
    bundle.guard(module.files)
    bundle.write(lambda file: write_weights(file, net.weighted, params, verbatim))
    return Saved(cfg, weights, names_file, notes)


def _require_usable_values(net: Network, params: dict[int, Params]) -> None:
    for layer in net.weighted:
        problem = flaw(params[layer.index])
        layer.require(not problem, "", f"its {problem}. Save the module before it diverges.")


def _softmax_notes(module: Darknet, for_training: bool) -> list[str]:
    """Warn of a softmax that lost classes, or refuse it if no training came or is to follow."""
    due = training_due(module)
    if not due:
        return []
    if not (for_training or due.has_new_classes):
        otherwise = "Or train the module first, or pass for_training=True and train the files."
        raise softmax_heads.refusal(module.net, otherwise)
    return [softmax_heads.TRAIN_FIRST]


def _class_names(module: Darknet, net: Network) -> list[str]:
    labels = list(module.names)
    if labels and len(labels) != net.classes:
        raise BadInput(
            f"Expected {net.classes} class names in the module's `names`, found {len(labels)}. "
            "Assign the right ones, or an empty list."
        )
    return labels


def _for_rgb(net: Network, params: dict[int, Params]) -> dict[int, Params]:
    """Return the arrays that compute on RGB what these compute on BGR."""
    channels = net.shape[0]
    if channels < COLOUR_CHANNELS:
        raise BadInput(f"Leave out --bgr: expected {COLOUR_CHANNELS} channels, found {channels}.")
    source = Source(net, dict(params))
    try:
        fold_colour_order(source, SourceRequest(bgr=True))
    except BadInput as error:
        raise BadInput(
            f"{net.layers[0].place()}: another colour order cannot be folded into this layer. "
            "Pass --bgr to harness.export, which makes a new cfg."
        ) from error
    return source.params


def _require_darknets_input(
    net: Network, params: dict[int, Params], bgr: bool | None, may_ask: bool
) -> None:
    """Refuse a module whose training went on with other input than darknet's RGB in 0..1."""
    evidence = input_evidence(net, params, bgr)
    use_export = (
        "Use harness.export with mean= and std=, which adds a layer for them. If it was trained on "
        "plain 0..1, pass trust_cfg=True."
    )
    if evidence.differences:
        raise BadInput(f"{evidence.differences[0].message} {use_export}")
    if not (evidence.questions and may_ask):
        return
    is_about_colour_order = not input_evidence(net, params, bgr=False).questions
    if is_about_colour_order:
        raise BadInput(evidence.questions[0])
    raise BadInput(f"{net.file}: the first layers now suggest other input than 0..1. {use_export}")


def _require_same_function(module: Darknet, rebuilt: Darknet) -> None:
    """Run both on one image, since shapes do not show another stride, activation or added layer."""
    image = random_image(rebuilt.net)
    found = run(Model(module), image, lambda op, results: None)
    wanted = Model(rebuilt)(image)
    if len(found) != len(wanted) or not all(map(is_close, found, wanted)):
        raise BadInput(
            f"The module no longer computes what {module.net.file} describes. {USE_EXPORT}"
        )
