"""What a fork declares about itself, so that no other code has to test its name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from harness.causes import Difference
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, Params, as_original_cpu

# The key at fault, or "" for the whole layer, and what the fork does, as in "ignores stride=2".
Limits = Callable[[Network, Layer], Iterator[tuple[str, str]]]
Faults = Callable[[Network], Iterator[Difference]]


@dataclass(frozen=True)
class Fork:
    name: str  # in options and reports
    title: str  # in sentences
    limits: Limits  # what it cannot run, beyond what the table of layer kinds says
    faults: tuple[Faults, ...] = ()  # what it runs wrongly, each with a cause and a fix
    norm_eps: float = DARKNET_EPS
    cpu_adds_eps_after_root: bool = False  # blas.c:normalize_cpu in the original
    reads_partial_weights: bool = True
    always_letterboxes: bool = False  # whatever letter_box says
    aligns_corners: bool = True  # when it resizes an image, as image.c:resize_image does
    has_nms_kind: bool = False
    suppresses: bool = True  # or leaves that to its caller
    region_overlap: float | None = None  # from which its [region] suppresses by itself
    lowest_printed_score: float = 0.0

    def norm_divisor(self, cuda: bool) -> str:
        if self.cpu_adds_eps_after_root and not cuda:
            return "sqrt(variance) + 1e-6"
        return f"sqrt(variance + {self.norm_eps:g})"

    def as_read(self, params: Params, cuda: bool) -> Params:
        """What its batch norm makes of a file's arrays."""
        if self.cpu_adds_eps_after_root and not cuda:
            return as_original_cpu(params)
        return replace(params, eps=self.norm_eps)
