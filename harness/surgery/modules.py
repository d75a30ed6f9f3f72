"""Surgery on any nn.Module, in place. Each function says on standard error what it changed."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

from torch import nn

from harness.console import listed
from harness.errors import BadInput
from harness.surgery import metadata, rules
from harness.surgery.attaching import attach_head, detach_heads
from harness.surgery.dataflow import Size, first_layers, input_shape, trace_somehow
from harness.surgery.editing import editing, replace_tensor, to_array
from harness.surgery.families import is_a, known_heads
from harness.surgery.finding import Runs, find_heads
from harness.surgery.heads import Heads, rebuild
from harness.tracing.recording.model import Model, unwrapped
from harness.tracing.recording.record import ancestry, trace

M = TypeVar("M", bound=nn.Module)


def _network_of(model: Any) -> nn.Module:
    """Without DataParallel, or ultralytics' YOLO, whose `train` starts a whole training run."""
    if is_a(model, "ultralytics", "Model"):
        model.predictor = None  # a cache, which holds a copy of the network
        model = model.model
    if not isinstance(model, nn.Module):
        raise BadInput(f"Expected an nn.Module, found {type(model).__name__}. Load it first.")
    return unwrapped(model)


def set_input_channels(
    model: M,
    channels: int | None = None,
    *,
    fill: str = "zeros",
    order: Sequence[int] | None = None,
    seed: int = 0,
    size: Size = None,
) -> M:
    """Take `channels` inputs. `order` first selects or reorders the old ones: (2, 1, 0) is BGR."""
    module = _network_of(model)
    with editing(module) as remarks:
        old, height, width = input_shape(trace_somehow(module, size))
        paths = first_layers(module, (width, height))
        convolutions: list[Any] = [module.get_submodule(path) for path in paths]
        for conv in convolutions:
            kernel = rules.refit_kernel(to_array(conv.weight), channels, fill, order, seed)
            replace_tensor(conv, "weight", kernel, trainable=conv.weight.requires_grad)
            conv.in_channels = kernel.shape[1]
        count = convolutions[0].in_channels
        refit = partial(rules.refit_statistic, count=count, fill=fill, order=order)
        metadata.follow_channels(module, paths, old, count, refit)
        trace(Model(module), (count, height, width))
        remarks.append(f"The model took {old} input channels, and now takes {count}.")
        if count > old and not all(conv.weight.requires_grad for conv in convolutions):
            remarks.append(f"Unfreeze {listed(paths)}, or the new channels will not be learnt.")
    return model


def set_classes(
    model: M,
    classes: int | None = None,
    *,
    keep: Sequence[int] | None = None,
    anchors: int | None = None,
    head: str | Sequence[str] = (),
    seed: int = 0,
    size: Size = None,
) -> M:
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
        runs = Runs(module, size)
        heads = _heads(runs, anchors, head)
        if heads.layers:
            plan = _plan(heads, classes, keep)
            for layer in heads.layers:
                rebuild(module, layer, heads.classes, plan, seed)
            paths = heads.paths
            remarks.append(
                f"Kept {len(plan) - plan.count(-1)} classes, and added {plan.count(-1)}."
            )
        else:
            if classes is None or keep:
                raise BadInput(
                    "The model ends in features, so it has no classes to keep. Pass only their "
                    "number for a new head. If its last layer does score classes, pass it as head=."
                )
            plan = rules.plan_classes(0, classes, [], detector=False)
            paths = attach_head(runs, classes, seed)
            remarks.append("The model had no classifier, so it keeps every layer and gets one.")
        metadata.follow_classes(module, paths, heads.classes, plan)
        runs.repeat(heads.classes, None if heads.is_detector else len(plan))
    return model


def _heads(runs: Runs, anchors: int | None, named: str | Sequence[str]) -> Heads:
    paths = [named] if isinstance(named, str) else list(named)
    known = None if paths else known_heads(runs.module)
    return known or find_heads(runs, anchors, paths)


def _plan(heads: Heads, classes: int | None, keep: Sequence[int] | None) -> list[int]:
    plan = rules.plan_classes(heads.classes, classes, keep, heads.is_detector)
    if not heads.has_background:
        return plan
    if len(plan) < 2 or plan[0] > 0:
        raise BadInput(
            "Class 0 of this detector is the background. Count it among the classes, and start "
            "keep= with 0."
        )
    return [0, *plan[1:]]


def drop_classifier(model: M, *, head: str | Sequence[str] = (), size: Size = None) -> M:
    """Replace every classifier with the identity, so that the model returns its features.

    `head` and `size` are as for `set_classes`.
    """
    module = _network_of(model)
    with editing(module) as remarks:
        runs = Runs(module, size)
        heads = _heads(runs, None, head)
        if heads.is_detector:
            raise BadInput("Expected a classifier, found a detector. Take its backbone instead.")
        if not heads.layers:
            raise BadInput(
                "The model has no classifier to drop: it ends in features already. If its last "
                "layer does score classes, pass it as head=."
            )
        detach_heads(runs, heads)
        metadata.follow_classes(module, heads.paths, heads.classes, [])
        runs.repeat(heads.classes, None)
        remarks.append("The model now returns its features.")
    return model


def make_pool_adaptive(model: M, *, size: Size = None) -> M:
    """Make the last pool give its present output size for any input, so that other sizes work."""
    module = _network_of(model)
    with editing(module) as remarks:
        traced = trace_somehow(module, size)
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
    if (height, width) != (1, 1):  # its windows are not adaptive ones, so keep them
        return nn.Sequential(pool, nn.AdaptiveAvgPool2d((height, width)))
    return nn.AdaptiveAvgPool2d(1) if isinstance(pool, nn.AvgPool2d) else nn.AdaptiveMaxPool2d(1)
