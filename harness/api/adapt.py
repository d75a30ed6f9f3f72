"""`adapt`: other channels, other classes, or only some layers, as a new cfg and weights."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from harness.api.arguments import checkpoint_and_model, named_fork, numbers, source_request
from harness.api.boundary import public
from harness.errors import inapplicable
from harness.files import StrPath
from harness.formats.kinds import DARKNETS
from harness.formats.sniff import is_checkpoint
from harness.pipeline.adapting.request import AdaptRequest
from harness.pipeline.adapting.run import Adaptation, run_adaptation
from harness.sources.request import SourceRequest

if TYPE_CHECKING:
    from torch import nn

    from harness.tracing.recording.model import ModelSource


@public
def adapt(
    source: "StrPath | nn.Module",
    *,
    cfg: StrPath,
    output: StrPath,
    channels: int | None = None,
    fill: str | None = None,
    channel_order: Sequence[int] | None = None,
    keep_classes: Sequence[int | str] | None = None,
    classes: int | None = None,
    names: StrPath | None = None,
    new_names: Sequence[str] = (),
    layers: Sequence[int] | None = None,
    cutoff: int | None = None,
    into: StrPath | None = None,
    rest: "StrPath | nn.Module | None" = None,
    target: str | None = None,
    for_training: bool | None = None,
    seed: int = 0,
    mapping: StrPath | None = None,
    model: "ModelSource | None" = None,
    code: StrPath | None = None,
    entry: str | None = None,
    bn_eps: float | None = None,
    trust_cfg: bool = False,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    bgr: bool | None = None,
) -> Adaptation:
    """Change a model's input channels or classes, or take some of its layers.

    This writes `output`.cfg, .weights and .names, with `seen` = 0 so that darknet will train them.
    The keywords from `mapping` on say how to read a checkpoint or a module.

    Args:
        source: A .weights file, a checkpoint, or a module in place of `model`.
        cfg: Its cfg.
        output: The stem of the new files.
        channels: The new number of input channels.
        fill: The new channels' kernels: zeros, normal, mean or repeat. Default: zeros.
        channel_order: The old channels to keep, in their new order.
        keep_classes: The old classes to keep, by number or name, in their new order.
        classes: The new number of classes.
        names: The old classes' names. Default: the model's, or the file named as the cfg.
        new_names: Names for the added classes.
        layers: Take only these layers from the source.
        cutoff: Take only the layers below this one, as `darknet partial` does.
        into: Another cfg to put those layers into, at the same indices.
        rest: A file or a module to take the other layers from. Default: initialise them.
        target: The fork that will train the files: pjreddie, alexeyab or hank.
        for_training: Write files that darknet can train, and a .data file, which is the default.
            With False, the cfg changes only where the other options need it. Only with True may
            a detector whose class scores are a softmax lose classes.
        seed: For all that is random.
        mapping: A JSON file that places the checkpoint's modules in layers.
        model: Your module, a function that returns it, or "MODULE:FACTORY(ARGUMENTS)".
        code: In place of `model`, the folder of the code that a pickled model was trained with.
        entry: Which model to take, from a checkpoint that holds several.
        bn_eps: The batch-norm epsilon that the model was trained with.
        trust_cfg: Believe the cfg and the options over what the checkpoint suggests.
        mean: What training subtracted from an image in 0..1, red first.
        std: What training then divided by, red first.
        bgr: Whether the model takes BGR. False states that it takes RGB.

    Returns:
        The new files, and which of their layers start afresh.

    Raises:
        BadInput: A file or an option is wrong, or a guess has to be confirmed first.
    """
    if channels is None and channel_order is None:
        inapplicable("it applies only to new channels", fill=fill)
    file, model = checkpoint_and_model(source, model)
    if file is not None and not is_checkpoint(file):
        inapplicable(
            f"{file} is not a checkpoint",
            mapping=mapping,
            model=model,
            code=code,
            entry=entry,
            bn_eps=bn_eps,
            trust_cfg=trust_cfg or None,
            mean=numbers("--mean", mean),
            std=numbers("--std", std),
            bgr=bgr,
        )
    rest_file, rest_module = checkpoint_and_model(rest, None)
    has_rest = bool(rest_file) or rest_module is not None
    request = AdaptRequest(
        source=source_request(file, model, code, entry, mapping, bn_eps, trust_cfg, mean, std, bgr),
        cfg=cfg,
        output=output,
        channels=channels,
        fill=fill or "zeros",
        channel_order=None if channel_order is None else list(channel_order),
        keep_classes=keep_classes,
        classes=classes,
        names=names,
        new_names=new_names,
        layers=None if layers is None else list(layers),
        cutoff=cutoff,
        into=into,
        rest=SourceRequest(rest_file, rest_module) if has_rest else None,
        target=named_fork(target, DARKNETS),
        for_training=for_training is not False,
        will_be_trained=for_training is True,
        seed=abs(seed),
    )
    return run_adaptation(request)
