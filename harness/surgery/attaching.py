"""Give a backbone a classifier, and take one away again."""

import torch
from torch import Tensor, nn

from harness.console import listed
from harness.errors import BadInput
from harness.formats.layer import dims
from harness.reference.module import Block
from harness.surgery import last_layers, slots
from harness.surgery.finding import Traces
from harness.surgery.heads import Heads
from harness.tracing.heads.grids import raw_heads

_NEW_HEAD = "new_head"
_VECTOR_OR_MAP = (1, 3)  # their numbers of axes, without the batch


def detach_heads(traces: Traces, heads: Heads) -> None:
    """Replace each of a classifier's heads, and any softmax after it, with the identity."""
    module = traces.module
    _detach_softmaxes(traces)
    if own := slots.timm_model(module):
        own.reset_classifier(0)
    remaining = dict(module.named_modules())
    for head in heads.layers:
        layer = remaining.get(head.path)
        if layer is None or isinstance(layer, nn.Identity):  # timm has done it
            continue
        if head.followers or not head.path:
            raise BadInput(
                f"Expected a classifier that is one plain layer of the model, found "
                f"{listed([head.path or 'the model itself', *head.followers])}. Edit the model."
            )
        module.set_submodule(head.path, slots.identity_for(layer))


def _detach_softmaxes(traces: Traces) -> None:
    """Replace the softmaxes after the heads, since one of the features would be of no use."""
    traced = traces.inference
    ends = raw_heads(traced)
    if any(end in traced.outputs for end in ends) and len(traced.outputs) > len(ends):
        return  # it returns its logits too
    for op in last_layers.softmaxes_after(traced, ends):
        if not isinstance(
            traces.module.get_submodule(op.module), nn.Softmax | nn.LogSoftmax | Block
        ):
            raise BadInput(
                f"{op.place()}: the features would pass through this softmax. Take it out of "
                "forward first."
            )
        traces.module.set_submodule(op.module, nn.Identity())


def attach_head(traces: Traces, classes: int, seed: int) -> list[str]:
    """Give a backbone a new classifier, and return the paths of the new layers."""
    module = traces.module
    old = dict(module.named_parameters())
    like = next(iter(old.values()), torch.zeros(0))  # for its type and device
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        _attach(traces, classes)
    new = dict(module.named_parameters())
    if lost := [key for key, tensor in old.items() if new.get(key) is not tensor]:
        raise BadInput(
            f"The model's own reset_classifier would replace {listed(lost)}. Wrap the model in "
            "nn.Sequential with a linear layer instead."
        )
    paths = list(dict.fromkeys(key.rpartition(".")[0] for key in new if key not in old))
    for path in paths:
        module.get_submodule(path).to(like).train(module.training)
    return paths


def _attach(traces: Traces, classes: int) -> None:
    """Put a classifier where one used to be, or else after the whole model."""
    module = traces.module
    traced = traces.inference
    dropped = slots.dropped_slots(module, traced)
    if not dropped and slots.is_headless_timm(module):
        # Its own kind of head, so that timm's constructor takes the new state dict.
        slots.timm_model(module).reset_classifier(classes)
    elif places := dropped or slots.empty_slot(module, traced):
        for path, features in places.items():
            module.set_submodule(path, _scoring_layer(features, classes))
    else:
        _append(traces, classes)


def _scoring_layer(features: slots.Features, classes: int) -> nn.Module:
    if len(features) == 1:
        return nn.Linear(features[0], classes)
    return nn.Conv2d(features[0], classes, 1)


def _append(traces: Traces, classes: int) -> None:
    """Add a classifier that reads the model's output. It pools a map, except in segmentation."""
    module = traces.module
    traced = traces.inference
    shapes = [output.shape[1:] for output in traced.outputs]
    if len(shapes) != 1 or len(shapes[0]) not in _VECTOR_OR_MAP or hasattr(module, _NEW_HEAD):
        raise BadInput(
            "Expected a backbone that returns one vector or one map, found "
            f"{listed([dims(shape) for shape in shapes]) or 'none'}. Wrap it in a module that does."
        )
    features = shapes[0]
    if len(features) == 1 or last_layers.upsamples_to_the_image(traced):
        head = _scoring_layer(features, classes)
    else:
        head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features[0], classes))
    module.add_module(_NEW_HEAD, head.train(module.training))
    if type(module).forward is not nn.Sequential.forward:  # which traces whatever it holds
        module.register_forward_hook(through_new_head)


def through_new_head(module: nn.Module, inputs: object, output: object) -> Tensor:
    """Pass a backbone's output through its new head, as a forward hook.

    Pickled models refer to this function by its name, so it must not move.
    """
    if not isinstance(output, Tensor):
        found = type(output).__name__
        raise BadInput(f"Expected the backbone to return a tensor, found a {found}. Wrap it.")
    return module.get_submodule(_NEW_HEAD)(output)
