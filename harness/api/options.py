from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypedDict

from harness.files import StrPath
from harness.sources.request import SourceRequest
from harness.tracing.model import ModelSource


class SourceOptions(TypedDict, total=False):
    model: ModelSource | None  # MODULE:FACTORY, a factory, or a module
    entry: str | None  # which model of a checkpoint that holds several
    mapping: StrPath | None
    bn_eps: float | None
    trust_cfg: bool  # over what the checkpoint suggests about activations and box decoding
    mean: Sequence[float]  # what the model's training code did to an RGB image in 0..1
    std: Sequence[float]
    bgr: bool


def request(
    path: StrPath | None, options: Any, images: Sequence[Path] = (), add: bool = False
) -> SourceRequest:
    own = {k: v for k, v in options.items() if k in SourceOptions.__annotations__}
    own |= {k: tuple(own.get(k) or ()) for k in ("mean", "std")}
    return SourceRequest(path, images=tuple(images), may_add_layers=add, **own)
