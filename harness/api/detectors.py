"""What `detect` and `evaluate` share: which of their options go with which kind of file."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from harness.api.arguments import EngineOptions, path_or_module
from harness.errors import inapplicable
from harness.files import StrPath
from harness.images.resizing import Size
from harness.inference.request import DetectorFile, DetectorRequest, Kind, kind_of
from harness.sources.request import SourceRequest

if TYPE_CHECKING:
    from torch import nn


def detector_file(given: "StrPath | nn.Module") -> DetectorFile:
    found = path_or_module(given)
    return Path(found) if isinstance(found, str | os.PathLike) else found


def detector_request(
    files: Sequence[DetectorFile],
    cfg: StrPath | None,
    names: StrPath | None,
    size: Size | None,
    source: SourceRequest,
    engine: EngineOptions,
) -> DetectorRequest:
    """Return the request for the first of `files`. An option that suits none of them is refused."""
    kinds = set(map(kind_of, files))
    if Kind.CHECKPOINT not in kinds:
        reason = "it is for a checkpoint"
        if Kind.MODULE not in kinds:
            source.refuse_options(reason)
        may_be_overruled = Kind.MODULE in kinds or (Kind.ONNX in kinds and names)
        inapplicable(
            reason,
            mapping=source.mapping,
            model=source.model,
            code=source.code,
            entry=source.entry,
            trust_cfg=None if may_be_overruled else source.trust_cfg or None,
        )
    if Kind.WEIGHTS not in kinds:
        inapplicable("only a .weights file runs in an engine", **engine._asdict())
    if kinds == {Kind.ONNX}:
        inapplicable("an ONNX file needs no cfg", cfg=cfg)
    return DetectorRequest(files[0], cfg, names, size, engine.settings(), source)
