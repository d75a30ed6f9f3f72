"""What `detect` and `evaluate` share: which of their options go with which kind of file."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.engines.settings import settle
from harness.errors import inapplicable
from harness.files import StrPath
from harness.images.resizing import Size
from harness.inference.opening import CHECKPOINT, ONNX, WEIGHTS, DetectorRequest, kind_of
from harness.sources.request import SourceRequest


def detector_request(
    files: Sequence[StrPath],
    cfg: StrPath | None,
    names: StrPath | None,
    size: Size | None,
    source: SourceRequest,
    engine_options: Mapping[str, Any],
) -> DetectorRequest:
    """For the first of `files`. An option that suits none of them is refused."""
    kinds = set(map(kind_of, files))
    if CHECKPOINT not in kinds:
        reason = "it is for a checkpoint"
        source.refuse_options(reason)
        may_overrule_names = ONNX in kinds and bool(names)
        inapplicable(
            reason,
            model=source.model,
            code=source.code,
            entry=source.entry,
            trust_cfg=None if may_overrule_names else source.trust_cfg or None,
        )
    if WEIGHTS not in kinds:
        inapplicable("only a .weights file runs in an engine", **engine_options)
    if kinds == {ONNX}:
        inapplicable("an ONNX file needs no cfg", cfg=cfg)
    return DetectorRequest(Path(files[0]), cfg, names, size, settle(engine_options), source)
