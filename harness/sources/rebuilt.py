"""Use a checkpoint's own pickled model as the module, where no --model is given."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from harness.causes import Cause
from harness.checkpoint.audit import State
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.rebuild.code import Code
from harness.checkpoint.rebuild.model import rebuild
from harness.checkpoint.rebuild.refusal import USE_A_FACTORY, CannotRebuild
from harness.checkpoint.rebuild.unused import unknown_unused_parts
from harness.console import listed
from harness.errors import BadInput
from harness.facts import Basis, Fact
from harness.files import StrPath
from harness.formats.layer import COLOUR_CHANNELS, Shape, dims
from harness.sources.pretraining import require_current_record
from harness.sources.records.recorded_scaling import (
    RecordedScaling,
    is_about,
    scaling_in,
    scaling_in_settings,
)
from harness.sources.request import SourceRequest
from harness.sources.source import Source
from harness.sources.statistics.input_own_scaling import own_scaling
from harness.tracing.recording.model import Model, users_code, whole_modules


def rebuilt_module(checkpoint: Checkpoint, folder: StrPath | None) -> tuple[nn.Module, str]:
    """Return the pickled model as a module, and a note that says which code it runs on."""
    if not checkpoint.has_pickled_model:
        instead = " in place of --code" if folder is not None else ""
        raise CannotRebuild(
            f"{checkpoint.path}: expected a whole pickled model, found only its tensors. Pass "
            f"--model MODULE:FACTORY{instead}."
        )
    with users_code():
        code = Code(folder)
        module = rebuild(checkpoint, code)
    if code.folder and not code.used_its_folder:
        raise BadInput(
            f"{folder}: none of the model's classes is from this folder. Pass the top folder of "
            "the code that trained it as --code, or leave that out."
        )
    return module, f"Rebuilt the pickled {type(module).__name__} on {' and '.join(code.origins)}."


def require_running(
    module: nn.Module, checkpoint: Checkpoint, shape: Shape, has_fallback: bool
) -> None:
    """Raise CannotRebuild if the module does not run, or leaves some of its weights unused.

    Only a run shows whether `forward` needs something that the file does not supply.
    """
    try:
        unused = unknown_unused_parts(module, lambda: Model(module)(torch.zeros(1, *shape)))
    except CannotRebuild:
        raise
    except AttributeError as error:
        raise CannotRebuild(
            f"{checkpoint.path}: its model does not run on this code ({error}). Install the "
            f"version that saved it, or pass a clone of that as --code DIR. Or: {USE_A_FACTORY}"
        ) from error
    except Exception as error:
        # It may be a Sequential that only held the layers. Without a fallback, tracing explains.
        if has_fallback:
            raise CannotRebuild(
                f"{checkpoint.path}: its model does not run on {dims(shape)} ({error})."
            ) from error
        return
    if unused:
        raise CannotRebuild(
            f"{checkpoint.path}: this code neither makes nor uses {listed(unused, 3)}, which "
            "hold weights, so other code saved the model. Pass the top folder of that code as "
            f"--code DIR. Or: {USE_A_FACTORY}"
        )


def read_with_recorded_scaling(
    read: Callable[[SourceRequest], Source],
    request: SourceRequest,
    module: nn.Module,
    checkpoint: Checkpoint,
    shape: Shape,
) -> Source:
    """Call `read` with the mean and deviation that the model records, if the user states none.

    Training the model further on other input leaves the record as it was. So where the evidence
    is against the record, the source is read without it. That reading asks which is right, unless
    the record is an ultralytics `transforms` and the model was trained on plain 0..1.
    """
    if request.mean or request.std:
        return read(request)
    channels = shape[0]
    holders: list[object] = [*whole_modules(module), checkpoint.modules[""]]
    record = scaling_in(holders, channels) or scaling_in(holders, COLOUR_CHANNELS)
    if not record or not record.rescales:
        return read(request)
    if request.trust_cfg:
        return _noting_unused(read(request), record, "--trust-cfg overrides")
    setting = scaling_in_settings(checkpoint, channels)
    fits_channels = len(record.mean) == channels
    if setting and not (fits_channels and is_about(setting.scaling, record.scaling)):
        return _noting_unused(read(request), record, f"{setting.place} overrides")
    if not fits_channels:  # timm keeps the record when it changes the channels
        raise BadInput(
            f"{checkpoint.path}: {record} do not fit an input of {channels} channel(s). Pass "
            "what training did as --mean and --std, or --trust-cfg for plain 0..1."
        )
    if own_scaling(module, shape).includes(record.scaling):
        return read(request)

    source = read(replace(request, mean=record.mean, std=record.std, is_scaling_recorded=True))
    if any(difference.cause == Cause.NORMALISATION for difference in source.differences):
        return _noting_unused(read(request), record, "the cfg or the statistics contradict")
    if source.audit == State.WRONG:  # a wrong scaling can look like a wrong layer
        unscaled = read(request)
        if unscaled.audit != State.WRONG:
            return _noting_unused(unscaled, record, "the statistics contradict")
    # A user's cfg that differs is refused anyway, and its layers may not be the model's.
    if not setting and (source.drafted or not source.differences):
        require_current_record(source, record, str(checkpoint.path), request.images)
    colour_order = "BGR" if request.bgr else "RGB"
    source.claim(Fact.INPUT_SCALING, Basis.READ, f"{colour_order} with {record}")
    return source


def _noting_unused(source: Source, record: RecordedScaling, why: str) -> Source:
    source.notes.append(f"Did not apply {record}, which {why}.")
    return source
