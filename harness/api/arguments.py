"""Turn the arguments that several public functions share into the requests of the layers below."""

import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from harness.engines.settings import Settings, read_settings
from harness.errors import BadInput, inapplicable, one_of
from harness.files import StrPath
from harness.forks.fork import Fork
from harness.forks.known import FORKS
from harness.sources.request import SourceRequest

if TYPE_CHECKING:  # they need torch, which a .weights file can do without
    from torch import nn

    from harness.tracing.recording.model import ModelSource


def numbers(flag: str, values: ArrayLike | None) -> tuple[float, ...]:
    """Flatten a number, a list, an array or a tensor, however it is nested."""
    if values is None:
        return ()
    try:
        flat = np.asarray(values, float).ravel()
    except (TypeError, ValueError):
        raise BadInput(f"Expected numbers in {flag}, found {values!r}.") from None
    if not np.isfinite(flat).all():
        raise BadInput(f"Expected finite numbers in {flag}, found {flat.tolist()}.")
    return tuple(flat.tolist())


def named_fork(target: str | None, choices: tuple[str, ...] = tuple(FORKS)) -> Fork | None:
    one_of("target", target, choices)
    return FORKS[target] if target else None


def path_or_module(given: object) -> "StrPath | nn.Module":
    """Return what was given where a checkpoint goes, if it is a path or a module."""
    return given if isinstance(given, str | os.PathLike) else _as_module(given)


def _as_module(given: Any) -> "nn.Module":
    """Return the network: the module itself, or the one inside ultralytics' YOLO."""
    from harness.surgery.families import is_a

    if is_a(given, "ultralytics", "Model"):  # its own `forward` is a whole prediction
        given = given.model
    if _is_module(given):
        return given
    if _is_wrapper(given):
        advice = "Pass the module in its `.model`."
    else:
        advice = "Build the module and load its weights first."
    raise BadInput(f"Expected a path or an nn.Module, found {type(given).__name__}. {advice}")


def _is_module(given: object) -> bool:
    torch = sys.modules.get("torch")  # whoever has a module has imported it
    return torch is not None and isinstance(given, torch.nn.Module)


def _is_wrapper(given: object) -> bool:
    return _is_module(getattr(given, "model", None))


def checkpoint_and_model(
    given: "StrPath | nn.Module | None", model: "ModelSource | None"
) -> "tuple[StrPath | None, ModelSource | None]":
    """Return the file and the model. A module in a checkpoint's place means the same as `model`."""
    if _is_module(model) or _is_wrapper(model):
        model = _as_module(model)
    if given is None:
        return None, model
    found = path_or_module(given)
    if isinstance(found, str | os.PathLike):
        return found, model
    inapplicable("a module was given in the checkpoint's place already", model=model)
    return None, found


def source_request(
    checkpoint: StrPath | None,
    model: "ModelSource | None",
    code: StrPath | None,
    entry: str | None,
    mapping: StrPath | None,
    bn_eps: float | None,
    trust_cfg: bool,
    mean: ArrayLike | None,
    std: ArrayLike | None,
    bgr: bool | None,
) -> SourceRequest:
    """Gather the keywords that describe PyTorch's side. `check` documents each."""
    return SourceRequest(
        checkpoint=checkpoint,
        model=model,
        code=code,
        entry=entry,
        mapping=mapping,
        bn_eps=bn_eps,
        trust_cfg=trust_cfg,
        mean=numbers("--mean", mean),
        std=numbers("--std", std),
        bgr=bgr,
    )


class EngineOptions(NamedTuple):
    """The keywords that choose an engine, with None for those that were not given."""

    engine: str | None = None
    cuda: bool | None = None
    cuda_arch: str | None = None
    stock: bool | None = None
    source: StrPath | None = None
    base_image: str | None = None
    darknet: StrPath | None = None
    image: str | None = None
    timeout: float | None = None

    def settings(self) -> Settings:
        """Fill in the rest from the environment and the defaults."""
        return read_settings(self._asdict())
