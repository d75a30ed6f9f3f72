"""Hold the cfg against what the checkpoint records, and against its code base's habits."""

from harness.sources import code_bases
from harness.sources.request import SourceRequest
from harness.sources.source import Source


def weigh_records(source: Source, request: SourceRequest) -> None:
    if source.checkpoint and not source.binding and not request.trust_cfg:
        base = code_bases.recognise(source.checkpoint)
        source.differences += code_bases.differences(
            source.checkpoint, base, source.net, source.params
        )
