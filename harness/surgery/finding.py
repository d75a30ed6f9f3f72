"""Find by data flow the layers that score a model's classes. A backbone has none."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor, nn

from harness.console import listed
from harness.errors import BadInput
from harness.formats.head_layout import FIRST_CLASS
from harness.formats.layer import dims
from harness.formats.params import NORM_TENSORS
from harness.surgery import last_layers, slots
from harness.surgery.dataflow import (
    Size,
    as_in_training,
    input_shape,
    layer_path,
    trace_on_accepted_input,
    trace_training,
)
from harness.surgery.heads import Head, Heads, width_of
from harness.tracing.heads.anchor_attributes import declared_anchors
from harness.tracing.heads.attributes import declared_classes
from harness.tracing.heads.grids import raw_heads
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Trace, Value, ancestry, trace

# Batch, candidates and entries; or batch, anchors, rows, columns and entries.
_AXES_WITH_ROWS = (3, 5)


class Traces:
    """A module's forward pass before surgery, in both modes."""

    def __init__(self, module: nn.Module, size: Size) -> None:
        self.module = module
        self.size = size
        self.inference = trace_on_accepted_input(module, size)

    @cached_property
    def training(self) -> Trace | None:
        return trace_training(self.module, self.size)

    def require_still_runs(self, old: int, count: int | None) -> None:
        """Refuse a changed module that fails, or whose outputs do not have `count` classes.

        `old` is the former number of classes. With no `count`, the outputs are not checked.
        """
        after = trace(Model(self.module), input_shape(self.inference))
        had_scores = not old or any(old in output.shape[1:] for output in self.inference.outputs)
        if count and had_scores and not any(count in output.shape[1:] for output in after.outputs):
            found = listed([dims(output.shape) for output in after.outputs])
            raise BadInput(
                f"Expected {count} classes in the changed model's output, found {found}. Edit "
                "forward, so that it returns what its last layer gives."
            )
        if training := vars(self).get("training"):  # only if it was needed before
            with as_in_training(self.module):
                trace(Model(self.module), input_shape(training))


def find_heads(traces: Traces, anchors: int | None, named: Sequence[str]) -> Heads:
    """Return the layers that score the classes. `anchors` and `named` are what the user said."""
    if anchors is not None and anchors < 1:
        raise BadInput(f"Expected anchors= above 0, found {anchors}. Leave it out if it has none.")
    if named:
        return _named_heads(traces, anchors, named)
    module = traces.module
    traced = traces.inference
    is_headless = slots.is_headless_timm(module) or slots.dropped_slots(module, traced)
    ends = [] if is_headless else _scoring_ends(module, traced, anchors)
    if not ends and anchors:
        raise BadInput("The model ends in features, so it is no YOLO. Leave out anchors=.")
    if not ends:
        return Heads(0, [])
    counts = _anchor_counts(module, traced, ends, anchors)
    layers = [_traced_head(traced, end, count) for end, count in zip(ends, counts, strict=True)]
    heads = _combined(module, layers)
    heads.layers += _training_heads(traces, heads)
    return heads


def _scoring_ends(module: nn.Module, traced: Trace, anchors: int | None) -> list[Value]:
    """Return those of the last layers' results that are scores, and not features."""
    ends = raw_heads(traced)
    stated = declared_classes(module)
    is_yolo = anchors or declared_anchors(module, traced, ends)

    def scores(end: Value) -> bool:
        # SqueezeNet activates its scores, so a softmax or a stated count has the last word.
        if end.shape[1] in stated or last_layers.softmaxes_after(traced, [end]):
            return True
        if last_layers.is_normalised(end) and not is_yolo:
            return False
        return not last_layers.makes_features(traced, end, ends)

    return list(filter(scores, ends))


def _anchor_counts(
    module: nn.Module, traced: Trace, ends: list[Value], given: int | None
) -> list[int]:
    """Return each last layer's number of anchors, which is 0 unless the model is a YOLO."""
    is_linear = all(last_layers.ops_from_kernel(end)[0].name != "convolution" for end in ends)
    if given and (is_linear or last_layers.upsamples_to_the_image(traced)):
        kind = "a classifier" if is_linear else "a segmentation model"
        raise BadInput(f"The model is {kind}, and has no anchors. Leave out anchors=.")
    if given:
        return [given] * len(ends)
    stated = declared_classes(module)
    if all(end.shape[1] in stated or last_layers.is_returned_whole(traced, end) for end in ends):
        return [0] * len(ends)
    entries = _row_length(traced)
    if entries and not is_linear and all(end.shape[1] % entries == 0 for end in ends):
        return [end.shape[1] // entries for end in ends]
    declared = declared_anchors(module, traced, ends)
    if declared and declared.masks:
        return [len(mask) for mask in declared.masks]
    paths = [layer_path(traced, last_layers.ops_from_kernel(end)[0]) for end in ends]
    raise BadInput(
        f"The model's outputs do not show what {listed(paths)} hold. For a YOLO, pass anchors=, "
        f"the number in each head. If each filter there scores a class, pass head={paths}."
    )


def _row_length(traced: Trace) -> int:
    """Return the number of entries in a row of a YOLO's output, or 0 if no output has rows."""
    for output in traced.outputs:
        if len(output.shape) in _AXES_WITH_ROWS:
            return output.shape[-1]
    return 0


def _traced_head(traced: Trace, end: Value, anchors: int) -> Head:
    """Return the head that ends in `end`, with the tensors that scale its filters afterwards."""
    kernel, *scalings = last_layers.ops_from_kernel(end)
    head = _plain_head(layer_path(traced, kernel), anchors)
    for op in scalings:  # a batch norm or an implicit layer, which must leave a new logit alone
        neutral = "gamma" if op.name == "mul" else "mean"  # roles whose new values are 1 and 0
        for argument, tensor in op.args.items():
            key = traced.keys.get(tensor.data_ptr()) if isinstance(tensor, Tensor) else None
            is_by_filter = key and (tensor.numel() > 1 or "norm" in op.name)
            if key and is_by_filter and key != f"{head.path}.bias":
                head.followers[key] = NORM_TENSORS.get(argument, neutral)
    return head


def _plain_head(path: str, anchors: int) -> Head:
    return Head(path, anchors, FIRST_CLASS, scores_boxes=True) if anchors else Head(path)


def _classes_of(module: nn.Module, head: Head) -> int:
    """Return the number of classes that the head's width amounts to."""
    width = width_of(module.get_submodule(head.path))
    entries, rest = divmod(width, head.anchors)
    if not width:
        raise BadInput(f"{head.path}: expected a convolution or a linear layer. Correct head=.")
    if rest or entries <= head.box_entries:
        raise BadInput(
            f"{head.path}: {width} channels are not {head.anchors} × (5 + classes). Check anchors=."
        )
    return entries - head.box_entries


def _combined(module: nn.Module, heads: list[Head]) -> Heads:
    """Return these heads as one set. Refuses heads with different numbers of classes."""
    by_path = {head.path: head for head in heads}  # one layer may serve several scales
    counts = {path: _classes_of(module, head) for path, head in by_path.items()}
    if len(set(counts.values())) > 1:
        found = listed([f"{count} in {path}" for path, count in counts.items()])
        raise BadInput(
            f"Expected the same classes in every head, found {found}. Pass those that are to "
            "change as head=."
        )
    return Heads(counts[heads[0].path], list(by_path.values()), is_detector=heads[0].scores_boxes)


def _unused_lookalikes(traces: Traces, heads: Heads) -> dict[str, int]:
    """Return the layers with a head's width that inference skips, and each one's anchors."""
    entries = heads.classes + heads.layers[0].box_entries
    used = {
        traces.inference.keys.get(argument.data_ptr())
        for value in ancestry(raw_heads(traces.inference))
        for argument in value.op.args.values()
        if isinstance(argument, Tensor)
    }
    anchors_by_path = {}
    for path, part in traces.module.named_modules():
        anchors, rest = divmod(width_of(part), entries)
        has_head_width = anchors and not rest and (heads.is_detector or anchors == 1)
        if has_head_width and f"{path}.weight" not in used and path not in heads.paths:
            anchors_by_path[path] = anchors if heads.is_detector else 0
    return anchors_by_path


def _training_heads(traces: Traces, heads: Heads) -> list[Head]:
    """Return the heads that only training runs, such as GoogLeNet's auxiliary classifiers."""
    anchors_by_path = _unused_lookalikes(traces, heads)
    if not anchors_by_path:
        return []
    traced = traces.training
    if not traced:
        every_head = [*heads.paths, *anchors_by_path]
        raise BadInput(
            f"{listed([*anchors_by_path])} may score classes in training, where the model does not "
            f"run on an image alone. Pass every head, as in head={every_head}."
        )
    found = {}
    for end in raw_heads(traced):
        path = last_layers.ops_from_kernel(end)[0].module
        if path in anchors_by_path:
            found[path] = _traced_head(traced, end, anchors_by_path[path])
    return list(found.values())


def _named_heads(traces: Traces, anchors: int | None, paths: Sequence[str]) -> Heads:
    """Return the heads at the paths that the user passed as `head=`."""
    known = dict(traces.module.named_modules())
    if missing := [path for path in paths if path not in known]:
        raise BadInput(f"The model has no {listed(missing)}. Take head= from its named_modules().")
    heads = {path: _plain_head(path, anchors or 0) for path in paths}
    for end in raw_heads(traces.inference):
        if (path := last_layers.ops_from_kernel(end)[0].module) in heads:
            heads[path] = _traced_head(traces.inference, end, anchors or 0)
    return _combined(traces.module, list(heads.values()))
