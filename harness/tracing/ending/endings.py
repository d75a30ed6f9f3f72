"""Where an export cuts the model's graph, and what follows there."""

from dataclasses import dataclass, field

import numpy as np

from harness.errors import BadInput
from harness.facts import Claim
from harness.formats.decoding import Decoding
from harness.formats.training import INFERENCE_TITLE
from harness.tracing.heads.evidence import BoxEvidence
from harness.tracing.heads.layers import adds_layers, is_expressible
from harness.tracing.heads.outputs import RAW_TITLE
from harness.tracing.recording.record import Value


@dataclass
class Heads:
    """What the [yolo] sections say. A mask picks rows of the table."""

    table: np.ndarray
    masks: list[list[int]]
    decodings: list[Decoding]


@dataclass
class Ending:
    """The values at which an export stops, and the [yolo] sections that read them."""

    ends: list[Value]
    heads: Heads | None = None  # None for a classifier or maps
    is_raw: bool = False  # the model goes on from these ends, and its user will have to
    size_step: int | None = None  # as in `SizeLimit`, if the layers hold only for some input sizes

    @property
    def decodings(self) -> list[Decoding] | None:
        return self.heads.decodings if self.heads else None

    @property
    def title(self) -> str:
        """The comment at the top of the cfg."""
        if self.is_raw:
            return RAW_TITLE
        if self.heads and any(map(adds_layers, self.ends, self.heads.decodings)):
            return INFERENCE_TITLE
        return ""


@dataclass
class FoundEnding:
    """An ending, with the evidence that it rests on and any notes for the user."""

    ending: Ending
    evidence: BoxEvidence | None = None
    claims: list[Claim] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def require_expressible(evidence: BoxEvidence, decodings: list[Decoding]) -> None:
    """Refuse decodings that no [yolo] section can follow, even with layers before it."""
    if not all(map(is_expressible, evidence.heads, decodings)):
        fix = "For its softmax over classes, write a cfg with [region], and use `check`."
        raise no_section_error(evidence, fix)


def no_section_error(evidence: BoxEvidence, fix: str) -> BadInput:
    place = evidence.trace.ops[-1].place()
    return BadInput(f"{place}: no [yolo] section decodes boxes as this model does. {fix}")
