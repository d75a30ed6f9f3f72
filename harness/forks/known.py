"""The four forks, each with all that sets it apart."""

from collections.abc import Iterator

from harness.causes import Cause, Difference
from harness.forks import command_lines, limits
from harness.forks.dialects import darknet, hank, opencv
from harness.forks.fork import Build, Fork, NamesReader
from harness.formats.kinds import CV, A, H, P
from harness.formats.network import Network
from harness.formats.params import OPENCV_EPS

_JSON_FLOOR = 0.005  # network.c:detection_to_json leaves out lower scores


def _strided_pointwise(net: Network) -> Iterator[Difference]:
    """Yield each 1×1 convolution with a stride, which the original darknet ignores."""
    for layer in net.layers:
        if layer.kind == "convolutional" and layer["size"] == 1 and layer["stride"] > 1:
            message = (
                f"{layer.place('stride')}: {ORIGINAL.title} ignores the stride of a 1×1 kernel."
            )
            fix = (
                f"Put a [maxpool] with size=1, stride={layer['stride']} before it and set its own "
                "stride to 1, as `export` does. The weights stay the same."
            )
            yield Difference(Cause.STRIDED_1X1, layer.index, message, fix)


ORIGINAL: Fork = Fork(
    name=P,
    title="the original darknet",
    limits=limits.original,
    faults=(_strided_pointwise,),
    cpu_adds_eps_after_root=True,
    always_letterboxes=True,
    reads_huge_versions=True,
    command_line=command_lines.original,
    pointwise_overwrites_gradient=True,
    stops_without_glyphs=True,
    trains_square_classifiers=True,
    dialect=darknet.ORIGINAL,
    names_reader=NamesReader(keeps_cr=True, draws_glyphs=True),
)
ALEXEYAB = Fork(
    name=A,
    title="AlexeyAB's darknet",
    limits=limits.alexeyab,
    has_nms_kind=True,
    lowest_printed_score=_JSON_FLOOR,
    crops_for_classifiers=True,
    command_line=command_lines.alexeyab,
    cpu_trains_by_kind=True,
    dialect=darknet.ALEXEYAB,
    names_reader=NamesReader(draws_glyphs=True),
    build=Build(
        without_avx="`make AVX=0`", without_fast_math="`make OPTS=-O3`", elu_overflows=True
    ),
    writes_json=True,
    permutes_region=True,
)
HANK = Fork(
    name=H,
    title="hank-ai's darknet",
    limits=limits.hank,
    reads_partial_weights=False,
    command_line=command_lines.hank,
    cpu_trains_by_kind=True,
    has_nms_kind=True,
    lowest_printed_score=_JSON_FLOOR,
    dialect=hank.DIALECT,
    names_reader=NamesReader(counts_lines=True),
    build=Build(
        without_avx="`cmake -DENABLE_SSE_AND_AVX=OFF`",
        without_fast_math="`cmake -DCMAKE_BUILD_TYPE=RelWithDebInfo`",
        elu_overflows=True,
    ),
    writes_json=True,
    permutes_region=True,
)
OPENCV = Fork(
    name=CV,
    title="OpenCV 4",
    limits=limits.opencv,
    norm_eps=OPENCV_EPS,
    leaves_fit_to_caller=True,
    aligns_corners=False,
    suppresses=False,
    region_overlap=0.4,
    dialect=opencv.DIALECT,
    names_reader=NamesReader(keeps_bom=False),  # its caller reads them, by line
    score_floors={"yolo": 0.2, "region": 0.001},
    activates_by_kind=False,
    unfolds_pointwise=True,
)
FORKS = {fork.name: fork for fork in (ORIGINAL, ALEXEYAB, HANK, OPENCV)}
