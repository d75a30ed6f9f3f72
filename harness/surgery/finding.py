"""Find by data flow the layers that score a model's classes. A backbone has none."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor, nn

from harness.console import listed
from harness.errors import BadInput
from harness.formats.layer import dims
from harness.formats.params import NORM_TENSORS
from harness.surgery import endings, slots
from harness.surgery.dataflow import (
    Size,
    as_in_training,
    input_shape,
    layer_path,
    trace_somehow,
    trace_training,
)
from harness.surgery.heads import Head, Heads, width_of
from harness.tracing.heads.anchor_attributes import declared_anchors
from harness.tracing.heads.attributes import declared_classes
from harness.tracing.heads.grids import FIRST_CLASS, raw_heads
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Trace, Value, ancestry, trace


class Runs:
    """A module's forward pass before surgery, in both modes."""

    def __init__(self, module: nn.Module, size: Size) -> None:
        self.module = module
        self.size = size
        self.inference = trace_somehow(module, size)

    @cached_property
    def training(self) -> Trace | None:
        return trace_training(self.module, self.size)

    def repeat(self, old: int, count: int | None) -> None:
        """Show that the changed module still runs, and that its outputs have `count` classes."""
        after = trace(Model(self.module), input_shape(self.inference))
        had_scores = not old or any(old in y.shape[1:] for y in self.inference.outputs)
        if count and had_scores and not any(count in y.shape[1:] for y in after.outputs):
            found = listed([dims(y.shape) for y in after.outputs])
            raise BadInput(
                f"Expected {count} classes in the changed model's output, found {found}. Edit "
                "forward, so that it returns what its last layer gives."
            )
        if training := vars(self).get("training"):  # only if it was needed before
            with as_in_training(self.module):
                trace(Model(self.module), input_shape(training))


def find_heads(runs: Runs, anchors: int | None, named: Sequence[str]) -> Heads:
    """`anchors` and `named` are what the user said."""
    if anchors is not None and anchors < 1:
        raise BadInput(f"Expected anchors= above 0, found {anchors}. Leave it out if it has none.")
    if named:
        return _named_heads(runs, anchors, named)
    module, traced = runs.module, runs.inference
    is_headless = slots.is_headless_timm(module) or slots.dropped_slots(module, traced)
    ends = [] if is_headless else _scoring_ends(module, traced, anchors)
    if not ends and anchors:
        raise BadInput("The model ends in features, so it is no YOLO. Leave out anchors=.")
    if not ends:
        return Heads(0, [])
    counts = _anchor_counts(module, traced, ends, anchors)
    heads = _together(module, [_head(traced, *pair) for pair in zip(ends, counts, strict=True)])
    heads.layers += _training_heads(runs, heads)
    return heads


def _scoring_ends(module: nn.Module, traced: Trace, anchors: int | None) -> list[Value]:
    ends = raw_heads(traced)
    stated = declared_classes(module)
    is_yolo = anchors or declared_anchors(module, traced, ends)

    def scores(end: Value) -> bool:
        # SqueezeNet activates its scores, so a softmax or a stated count has the last word.
        if end.shape[1] in stated or endings.softmaxes_after(traced, [end]):
            return True
        if endings.is_normalised(end) and not is_yolo:
            return False
        return not endings.makes_features(traced, end, ends)

    return list(filter(scores, ends))


def _anchor_counts(
    module: nn.Module, traced: Trace, ends: list[Value], given: int | None
) -> list[int]:
    """For each last layer. It is 0 in a classifier or a segmentation model."""
    is_linear = all(endings.last_chain(end)[0].name != "convolution" for end in ends)
    if given and (is_linear or endings.upsamples_to_the_image(traced)):
        kind = "a classifier" if is_linear else "a segmentation model"
        raise BadInput(f"The model is {kind}, and has no anchors. Leave out anchors=.")
    if given:
        return [given] * len(ends)
    stated = declared_classes(module)
    if all(end.shape[1] in stated or endings.is_returned_whole(traced, end) for end in ends):
        return [0] * len(ends)
    entries = next((y.shape[-1] for y in traced.outputs if len(y.shape) in (3, 5)), 0)
    if entries and not is_linear and all(end.shape[1] % entries == 0 for end in ends):
        return [end.shape[1] // entries for end in ends]
    declared = declared_anchors(module, traced, ends)
    if declared and declared.masks:
        return [len(mask) for mask in declared.masks]
    paths = [layer_path(traced, endings.last_chain(end)[0]) for end in ends]
    raise BadInput(
        f"The model's outputs do not show what {listed(paths)} hold. For a YOLO, pass anchors=, "
        f"the number in each head. If each filter there scores a class, pass head={paths}."
    )


def _head(traced: Trace, end: Value, anchors: int) -> Head:
    kernel, *scalings = endings.last_chain(end)
    head = _plain_head(layer_path(traced, kernel), anchors)
    for op in scalings:  # a batch norm or an implicit layer, which must leave a new logit alone
        neutral = "gamma" if op.name == "mul" else "mean"
        for argument, tensor in op.args.items():
            key = traced.keys.get(tensor.data_ptr()) if isinstance(tensor, Tensor) else None
            is_by_filter = key and (tensor.numel() > 1 or "norm" in op.name)
            if key and is_by_filter and key != f"{head.path}.bias":
                head.followers[key] = NORM_TENSORS.get(argument, neutral)
    return head


def _plain_head(path: str, anchors: int) -> Head:
    return Head(path, anchors, FIRST_CLASS, is_quiet=True) if anchors else Head(path)


def _classes_of(module: nn.Module, head: Head) -> int:
    width = width_of(module.get_submodule(head.path))
    entries, rest = divmod(width, head.anchors)
    if not width:
        raise BadInput(f"{head.path}: expected a convolution or a linear layer. Correct head=.")
    if rest or entries <= head.box_entries:
        raise BadInput(
            f"{head.path}: {width} channels are not {head.anchors} × (5 + classes). Check anchors=."
        )
    return entries - head.box_entries


def _together(module: nn.Module, heads: list[Head]) -> Heads:
    by_path = {head.path: head for head in heads}  # one layer may serve several scales
    counts = {path: _classes_of(module, head) for path, head in by_path.items()}
    if len(set(counts.values())) > 1:
        found = listed([f"{count} in {path}" for path, count in counts.items()])
        raise BadInput(
            f"Expected the same classes in every head, found {found}. Pass those that are to "
            "change as head=."
        )
    return Heads(counts[heads[0].path], list(by_path.values()), is_detector=heads[0].is_quiet)


def _training_heads(runs: Runs, heads: Heads) -> list[Head]:
    """Those that inference does not use, such as GoogLeNet's auxiliary classifiers."""
    entries = heads.classes + heads.layers[0].box_entries
    used = {
        runs.inference.keys.get(argument.data_ptr())
        for value in ancestry(raw_heads(runs.inference))
        for argument in value.op.args.values()
        if isinstance(argument, Tensor)
    }
    anchors_by_path = {}  # of the unused layers that have a head's width
    for path, part in runs.module.named_modules():
        anchors, rest = divmod(width_of(part), entries)
        fits = anchors and not rest and (heads.is_detector or anchors == 1)
        if fits and f"{path}.weight" not in used and path not in heads.paths:
            anchors_by_path[path] = anchors if heads.is_detector else 0
    if not anchors_by_path:
        return []
    traced = runs.training
    if not traced:
        every_head = [*heads.paths, *anchors_by_path]
        raise BadInput(
            f"{listed([*anchors_by_path])} may score classes in training, where the model does not "
            f"run on an image alone. Pass every head, as in head={every_head}."
        )
    found = {}
    for end in raw_heads(traced):
        path = endings.last_chain(end)[0].module
        if path in anchors_by_path:
            found[path] = _head(traced, end, anchors_by_path[path])
    return list(found.values())


def _named_heads(runs: Runs, anchors: int | None, paths: Sequence[str]) -> Heads:
    known = dict(runs.module.named_modules())
    if missing := [path for path in paths if path not in known]:
        raise BadInput(f"The model has no {listed(missing)}. Take head= from its named_modules().")
    heads = {path: _plain_head(path, anchors or 0) for path in paths}
    for end in raw_heads(runs.inference):
        if (path := endings.last_chain(end)[0].module) in heads:
            heads[path] = _head(runs.inference, end, anchors or 0)
    return _together(runs.module, list(heads.values()))
