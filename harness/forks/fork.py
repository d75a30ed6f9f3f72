"""What a fork declares about itself, so that no other code has to test its name."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from harness.causes import Difference
from harness.forks.dialect import Dialect, leading_float
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.params import DARKNET_EPS, Params, as_original_cpu

# Yields the key at fault, or "" for the whole layer, and what the fork does there.
Limits = Callable[[Network, Layer], Iterator[tuple[str, str]]]
Faults = Callable[[Network], Iterator[Difference]]


@dataclass(frozen=True)
class NamesReader:
    """How the lines of a names file become labels."""

    keeps_cr: bool = False
    keeps_bom: bool = True
    counts_lines: bool = False  # and stops unless there is one for each class
    draws_glyphs: bool = False  # from a table of ASCII, through a buffer of fixed size


@dataclass(frozen=True)
class Build:
    """The faults of a fork's default CPU builds, each as the way to build without it."""

    without_avx: str = ""
    without_fast_math: str = ""
    elu_overflows: bool = False  # in every build


@dataclass(frozen=True)
class Fork:
    """A darknet, or another reader of its files. The defaults are what most of them do."""

    name: str  # in options and reports
    title: str  # in sentences
    limits: Limits  # what it cannot run, beyond what the table of layer kinds says
    faults: tuple[Faults, ...] = ()  # what it runs wrongly, each with a cause and a fix

    # Weights and batch norms.
    norm_eps: float = DARKNET_EPS
    cpu_adds_eps_after_root: bool = False  # blas.c:normalize_cpu in the original
    reads_partial_weights: bool = True
    reads_huge_versions: bool = False  # from 1000, which mark a 16-byte header

    # Running a network, and fitting images to it.
    command_line: Callable[[Network], str] = lambda net: ""  # what it does wrong with a network
    always_letterboxes: bool = False  # whatever letter_box says
    crops_for_classifiers: bool = False
    leaves_fit_to_caller: bool = False
    aligns_corners: bool = True  # when it resizes an image, as image.c:resize_image does

    # Suppressing and reporting boxes.
    has_nms_kind: bool = False  # honours that key of a head
    suppresses: bool = True  # or leaves that to its caller
    region_overlap: float | None = None  # from which its [region] suppresses by itself
    lowest_printed_score: float = 0.0
    # By kind of head: the default of `thresh`, a key below which it sets scores to 0.
    score_floors: Mapping[str, float] = field(default_factory=dict, compare=False)

    # Its parsers and its default build.
    dialect: Dialect = field(kw_only=True, compare=False, repr=False)
    names_reader: NamesReader = field(kw_only=True)
    build: Build = Build()

    # Peculiarities of single layers, of training and of its commands.
    activates_by_kind: bool = True  # some activations work only on some kinds of layer
    unfolds_pointwise: bool = False  # or a 1×1 kernel reads its input as it lies
    pointwise_overwrites_gradient: bool = False  # of its input, in backward_convolutional_layer
    cpu_trains_by_kind: bool = False  # network.c skips the kinds that never set `train`
    trains_square_classifiers: bool = False  # and no others: it crops images to the width
    stops_without_glyphs: bool = False  # `detector test` reads data/labels/*.png
    writes_json: bool = False  # from `detector test -out`
    permutes_region: bool = False  # keeps a region layer's output in another order, half activated

    def score_floor(self, head: Layer) -> float:
        """Return the score up to which it reports no box from `head`, whatever the caller asks."""
        if head.kind not in self.score_floors:
            return 0.0
        written = head.section.values.get("thresh")
        return self.score_floors[head.kind] if written is None else leading_float(written)

    def norm_divisor(self, cuda: bool) -> str:
        """Return the formula that its batch norm divides by, for a message."""
        if self.cpu_adds_eps_after_root and not cuda:
            return "sqrt(variance) + 1e-6"
        return f"sqrt(variance + {self.norm_eps:g})"

    def as_read(self, params: Params, cuda: bool) -> Params:
        """Return what its batch norm makes of a file's arrays."""
        if self.cpu_adds_eps_after_root and not cuda:
            return as_original_cpu(params)
        return replace(params, eps=self.norm_eps)
