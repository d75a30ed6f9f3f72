"""Surgery on any nn.Module, in place. Each function says on standard error what it changed."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn

from harness.console import listed
from harness.errors import BadInput
from harness.surgery import metadata, rules, softmax_heads, training_due
from harness.surgery.attaching import attach_head, detach_heads
from harness.surgery.dataflow import Size, first_layers, input_shape, trace_on_accepted_input
from harness.surgery.editing import editing, replace_tensor, to_array
from harness.surgery.families import is_a, known_heads
from harness.surgery.finding import Traces, find_heads
from harness.surgery.heads import Heads, rebuild
from harness.tracing.recording.model import Model, unwrapped
from harness.tracing.recording.record import ancestry, trace

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def _network_of(model: Any) -> nn.Module:
    """Return the network inside DataParallel or ultralytics' YOLO, or else the model itself.

    YOLO has to be unwrapped because its `train` starts a whole training run.
    """
    if is_a(model, "ultralytics", "Model"):
        model.predictor = None  # a cache, which holds a copy of the network
        model = model.model
    if not isinstance(model, nn.Module):
        raise BadInput(f"Expected an nn.Module, found {type(model).__name__}. Load it first.")
    return unwrapped(model)


def set_input_channels(
    model: AnyModule,
    channels: int | None = None,
    *,
    fill: str = "zeros",
    order: Sequence[int] | None = None,
    seed: int = 0,
    size: Size = None,
) -> AnyModule:
    """Change the model's first convolutions to take `channels` inputs, and return the model.

    Args:
        model: A model whose image goes straight to convolutions.
        channels: The new number. Default: as many as `order` has.
        fill: The kernels for new channels: "zeros", "normal", "mean" or "repeat".
        order: Selects or reorders the old channels first. (2, 1, 0) is BGR.
        seed: For `fill="normal"`.
        size: The width and height of an input, for a model that accepts no usual one.
    """
    module = _network_of(model)
    with editing(module) as remarks:
        old, height, width = input_shape(trace_on_accepted_input(module, size))
        paths = first_layers(module, (width, height))
        convolutions: list[Any] = [module.get_submodule(path) for path in paths]
        for conv in convolutions:
            kernel = rules.adapt_kernel(to_array(conv.weight), channels, fill, order, seed)
            replace_tensor(conv, "weight", kernel, trainable=conv.weight.requires_grad)
            conv.in_channels = kernel.shape[1]
        count = convolutions[0].in_channels
        adapt = partial(rules.adapt_statistic, count=count, fill=fill, order=order)
        metadata.update_channels(module, paths, old, count, adapt)
        trace(Model(module), (count, height, width))  # if it fails now, all is undone
        remarks.append(f"The model took {old} input channels, and now takes {count}.")
        if count > old and not all(conv.weight.requires_grad for conv in convolutions):
            remarks.append(f"Unfreeze {listed(paths)}, or the new channels will not be learnt.")
    return model


def set_classes(
    model: AnyModule,
    classes: int | None = None,
    *,
    keep: Sequence[int] | None = None,
    anchors: int | None = None,
    head: str | Sequence[str] = (),
    seed: int = 0,
    size: Size = None,
) -> AnyModule:
    """Give every head `classes` outputs, or give a backbone a new head.

    Args:
        model: A classifier, a backbone, a segmentation model or a detector.
        classes: The new total. Default: as many as are kept.
        keep: The old classes to start with, in their new order.
        anchors: The number in each head, for a YOLO that does not reveal it.
        head: The paths of the layers that score the classes, where data flow does not show them.
        seed: For the new filters.
        size: The width and height of an input, for a model that accepts no usual one.
    """
    module = _network_of(model)
    with editing(module) as remarks:
        traces = Traces(module, size)
        heads = _heads(traces, anchors, head)
        if heads.layers:
            plan = _plan(heads, classes, keep)
            untrained = training_due.left_untrained(module, heads.classes, plan)
            for layer in heads.layers:
                rebuild(module, layer, heads.classes, plan, seed)
            paths = heads.paths
            added = plan.count(rules.NEW)
            remarks.append(f"Kept {len(plan) - added} classes, and added {added}.")
            for part in untrained:
                training_due.record(part, plan)
                remarks.append(softmax_heads.TRAIN_FIRST)
        else:
            if classes is None or keep:
                raise BadInput(
                    "The model ends in features, so it has no classes to keep. Pass only their "
                    "number for a new head. If its last layer does score classes, pass it as head=."
                )
            plan = rules.plan_classes(0, classes, [], detector=False)
            paths = attach_head(traces, classes, seed)
            remarks.append("The model had no classifier, so it keeps every layer and gets one.")
        metadata.update_classes(module, paths, heads.classes, plan)
        traces.require_still_runs(heads.classes, None if heads.is_detector else len(plan))
    return model


def _heads(traces: Traces, anchors: int | None, named: str | Sequence[str]) -> Heads:
    """Return the heads that the user named, a known detector's, or those that data flow shows."""
    paths = [named] if isinstance(named, str) else list(named)
    known = None if paths else known_heads(traces.module)
    return known or find_heads(traces, anchors, paths)


def _plan(heads: Heads, classes: int | None, keep: Sequence[int] | None) -> list[int]:
    """Return the plan of classes. A detector with a background always keeps that as class 0."""
    plan = rules.plan_classes(heads.classes, classes, keep, heads.is_detector)
    if not heads.has_background:
        return plan
    if len(plan) < 2 or plan[0] > 0:
        raise BadInput(
            "Class 0 of this detector is the background. Count it among the classes, and start "
            "keep= with 0."
        )
    return [0, *plan[1:]]


def drop_classifier(
    model: AnyModule, *, head: str | Sequence[str] = (), size: Size = None
) -> AnyModule:
    """Replace every classifier with the identity, so that the model returns its features.

    `head` and `size` are as for `set_classes`.
    """
    module = _network_of(model)
    with editing(module) as remarks:
        traces = Traces(module, size)
        heads = _heads(traces, None, head)
        if heads.is_detector:
            raise BadInput("Expected a classifier, found a detector. Take its backbone instead.")
        if not heads.layers:
            raise BadInput(
                "The model has no classifier to drop: it ends in features already. If its last "
                "layer does score classes, pass it as head=."
            )
        detach_heads(traces, heads)
        metadata.update_classes(module, heads.paths, heads.classes, [])
        traces.require_still_runs(heads.classes, None)
        remarks.append("The model now returns its features.")
    return model


def make_pool_adaptive(model: AnyModule, *, size: Size = None) -> AnyModule:
    """Make the last pool give its present output size for any input, so that other sizes work."""
    module = _network_of(model)
    with editing(module) as remarks:
        traced = trace_on_accepted_input(module, size)
        values = sorted(ancestry(traced.outputs), key=lambda value: value.op.number)
        pools = [value for value in values if "pool" in value.op.name or value.op.name == "mean"]
        if pools and (pools[-1].op.name == "mean" or "adaptive" in pools[-1].op.name):
            remarks.append("The last pool takes any size already.")
            return model
        path = pools[-1].op.module if pools else ""
        pool = module.get_submodule(path)
        uses = sum(op.module == path for op in traced.ops)
        if not path or not isinstance(pool, nn.AvgPool2d | nn.MaxPool2d) or uses > 1:
            raise BadInput(
                "Expected the last pool to be a module of its own. Edit forward instead."
            )
        _, _, height, width = pools[-1].shape
        module.set_submodule(path, _adaptive(pool, height, width))
        remarks.append(f"The last pool now gives {height}×{width} cells for any input.")
    return model


def _adaptive(pool: nn.AvgPool2d | nn.MaxPool2d, height: int, width: int) -> nn.Module:
    """Return a replacement for the pool that gives height × width cells for any input."""
    if (height, width) != (1, 1):  # its windows are not adaptive ones, so keep them
        return nn.Sequential(pool, nn.AdaptiveAvgPool2d((height, width)))
    return nn.AdaptiveAvgPool2d(1) if isinstance(pool, nn.AvgPool2d) else nn.AdaptiveMaxPool2d(1)
