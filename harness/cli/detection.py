"""The commands that run a detector on the user's images."""

from typing import Any

import click

import harness
from harness.cli import options as shared
from harness.cli import values
from harness.cli.commands import Reporting, exit_code, given, show_verdict
from harness.console import show
from harness.engines.settings import ENGINES

# So that a shell's pattern can follow --images.
MORE_IMAGES = click.argument("more", nargs=-1, metavar="")
DETECTOR = shared.group(
    shared.path("--cfg", help="The network's cfg. Default: the one that is named as FILE."),
    shared.NAMES,
    click.option("--size", type=values.size, metavar="WxH", help="The input's size."),
    click.option(
        "--fit",
        type=shared.choice("letterbox", "stretch"),
        help="Default: as the files say, or else stretch.",
    ),
    click.option("--overlap", type=float, help="The IoU for suppression. Default: 0.45."),
    shared.SOURCE,
    click.option(
        "--engine",
        type=shared.choice(*ENGINES),
        help="For a .weights file. Default: one that needs no compiler.",
    ),
    click.option("--cuda/--no-cuda", default=None, help="Use darknet's CUDA build."),
    shared.OWN_ENGINE,
    shared.path("--json", help="Write the result as JSON."),
)


def _with_all_images(options: dict[str, Any]) -> dict[str, Any]:
    """Return the given options, with the paths that followed --images among the images."""
    options["images"] += options.pop("more")
    return given(options)


@click.command()
@click.argument("file")
@MORE_IMAGES
@shared.path(
    "--images", multiple=True, required=True, metavar="PATH...", help="Images, folders or lists."
)
@click.option("--threshold", type=float, help="The lowest score of a box. Default: 0.25.")
@click.option("--max-boxes", type=int, help="The most for one image. Default: 1000.")
@DETECTOR
@shared.path("--picture", help="Draw the image, or the first twelve, as a PNG.")
@shared.path("--save-labels", metavar="DIR", help="Write each image's boxes as YOLO text.")
@shared.path("--save-pictures", metavar="DIR", help="Draw each image as a PNG.")
def detect(**options: Any) -> int:
    """Find boxes with a .weights file, an ONNX file or a checkpoint."""
    from harness.report.boxes import text

    show(text(harness.detect(**_with_all_images(options))))
    return 0


@click.command(cls=Reporting)
@click.argument("file")
@MORE_IMAGES
@shared.path(
    "--images",
    multiple=True,
    metavar="PATH...",
    help="Images, folders or lists; or a .data, YAML or COCO JSON file.",
)
@shared.path("--labels", metavar="PATH", help="YOLO text files' folder, or COCO's JSON.")
@shared.path("--against", help="Score this file too, and fail if FILE lies below it.")
@shared.path("--against-cfg", help="Its cfg. Default: the one that is named as it is, or --cfg.")
@click.option("--margin", type=float, help="The drop in mAP that passes. Default: 0.005.")
@click.option("--threshold", type=float, help="The lowest score of a box. Default: 0.001.")
@click.option("--max-boxes", type=int, help="The most for one image. Default: 100.")
@DETECTOR
@shared.path("--html", help="Write it as a web page, with precision-recall curves.")
def evaluate(**options: Any) -> int:
    """Measure a detector's mAP on labelled images."""
    from harness.report.scores import headline, text

    result = harness.evaluate(**_with_all_images(options))
    show_verdict(text(result), headline(result), result.verdict)
    return exit_code(result.passed)
