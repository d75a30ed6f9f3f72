"""Give a backbone a classifier, and take one away again."""

import torch
from torch import Tensor, nn

from harness.console import listed
from harness.errors import BadInput
from harness.formats.layer import dims
from harness.reference.module import Block
from harness.surgery import endings, slots
from harness.surgery.finding import Runs
from harness.surgery.heads import Heads
from harness.tracing.heads.grids import raw_heads

_NEW_HEAD = "new_head"


def detach_heads(runs: Runs, heads: Heads) -> None:
    module = runs.module
    _detach_softmaxes(runs)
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


def _detach_softmaxes(runs: Runs) -> None:
    """A softmax of the features would be of no use to anyone."""
    traced = runs.inference
    ends = raw_heads(traced)
    if any(end in traced.outputs for end in ends) and len(traced.outputs) > len(ends):
        return  # it returns its logits too
    for op in endings.softmaxes_after(traced, ends):
        if not isinstance(runs.module.get_submodule(op.module), nn.Softmax | nn.LogSoftmax | Block):
            raise BadInput(
                f"{op.place()}: the features would pass through this softmax. Take it out of "
                "forward first."
            )
        runs.module.set_submodule(op.module, nn.Identity())


def attach_head(runs: Runs, classes: int, seed: int) -> list[str]:
    """Returns the paths of the new layers."""
    module = runs.module
    old = dict(module.named_parameters())
    like = next(iter(old.values()), torch.zeros(0))
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        _attach(runs, classes)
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


def _attach(runs: Runs, classes: int) -> None:
    module, traced = runs.module, runs.inference
    dropped = slots.dropped_slots(module, traced)
    if not dropped and slots.is_headless_timm(module):
        # Its own kind of head, so that timm's constructor takes the new state dict.
        slots.timm_model(module).reset_classifier(classes)
    elif places := dropped or slots.empty_slot(module, traced):
        for path, features in places.items():
            module.set_submodule(path, _scoring_layer(features, classes))
    else:
        _append(runs, classes)


def _scoring_layer(features: slots.Features, classes: int) -> nn.Module:
    if len(features) == 1:
        return nn.Linear(features[0], classes)
    return nn.Conv2d(features[0], classes, 1)


def _append(runs: Runs, classes: int) -> None:
    module, traced = runs.module, runs.inference
    shapes = [y.shape[1:] for y in traced.outputs]
    if len(shapes) != 1 or len(shapes[0]) not in (1, 3) or hasattr(module, _NEW_HEAD):
        raise BadInput(
            "Expected a backbone that returns one vector or one map, found "
            f"{listed([dims(shape) for shape in shapes]) or 'none'}. Wrap it in a module that does."
        )
    features = shapes[0]
    if len(features) == 1 or endings.upsamples_to_the_image(traced):
        head = _scoring_layer(features, classes)
    else:
        head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(features[0], classes))
    module.add_module(_NEW_HEAD, head.train(module.training))
    if type(module).forward is not nn.Sequential.forward:  # which runs whatever it holds
        module.register_forward_hook(through_new_head)


def through_new_head(module: nn.Module, inputs: object, output: object) -> Tensor:
    """A hook for a backbone whose forward has no place for a head. Pickled models name it."""
    if not isinstance(output, Tensor):
        found = type(output).__name__
        raise BadInput(f"Expected the backbone to return a tensor, found a {found}. Wrap it.")
    return module.get_submodule(_NEW_HEAD)(output)
