"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from harness.cli import values
from harness.engines.settings import ENGINES

Decorator = Callable[[Any], Any]


def group(*options: Decorator) -> Decorator:
    """Join options into one decorator, which lists them in this order."""

    def apply(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def choice(*words: str) -> click.Choice[str]:
    return click.Choice(words, case_sensitive=False)


def path(*names: str, help: str, metavar: str = "FILE", **more: Any) -> Decorator:
    """Declare an option that takes a path. The Python function checks it, not click."""
    return click.option(*names, metavar=metavar, help=help, **more)


def flag(name: str, help: str) -> Decorator:
    """Declare a switch, which is None unless it is typed."""
    return click.option(name, is_flag=True, default=None, help=help)


CFG = path("--cfg", required=True, help="The network's cfg.")
STEM = path(
    "-o", "--output", required=True, metavar="STEM", help="Writes STEM.cfg and STEM.weights."
)
NAMES = path(
    "--names", help="Class names, one a line. Default: the model's, or a file beside the cfg."
)
VERBATIM = flag(
    "--verbatim", "Copy the tensors untouched, whatever darknet's batch norm makes of them."
)
FOR_TRAINING = click.option(
    "--for-training/--no-for-training",
    default=None,
    help="Write files that darknet can train. Default: only for adapt.",
)
UNTRAINED = flag("--untrained", "Write a model's weights even if they are freshly initialised.")
DARKNETS = ("pjreddie", "alexeyab", "hank")
FORKS = (*DARKNETS, "opencv")
TARGET = click.option("--target", type=choice(*FORKS), help="The fork to write for.")
ENTRY = click.option("--entry", metavar="NAME", help="Which model, in a checkpoint with several.")
MODEL = group(
    click.option(
        "--model",
        metavar="MODULE:FACTORY",
        help="Your own nn.Module. FACTORY may be followed by literal arguments in brackets.",
    ),
    path("--code", metavar="DIR", help="The code that a pickled model was trained with."),
    ENTRY,
    click.option("--bn-eps", type=float, help="The batch-norm epsilon that it was trained with."),
    click.option(
        "--mean",
        type=values.numbers,
        metavar="R,G,B",
        help="Subtracted from 0..1 before the model.",
    ),
    click.option("--std", type=values.numbers, metavar="R,G,B", help="Divided by, after --mean."),
    click.option("--bgr/--rgb", default=None, help="The order of the model's colour channels."),
    flag("--trust-cfg", "Believe the cfg and the options over what the checkpoint suggests."),
)
SOURCE = group(
    MODEL,
    path("--mapping", help="JSON that places modules in layers."),
)
ENGINE = click.option(
    "--engine", type=choice(*ENGINES), help="Default: a container if one answers."
)
BUILD = group(
    ENGINE,
    click.option("--cuda/--no-cuda", default=None, help="Use darknet's CUDA build."),
    click.option("--cuda-arch", metavar="86,90", help="Compute capabilities. Default: this GPU's."),
    flag("--stock", "Keep darknet's own matrix product."),
    click.option("--source", metavar="FILE|URL", help="Darknet's tarball, or a Debian mirror."),
    click.option("--base-image", metavar="NAME", help="The image to build on."),
)
IMAGES = path(
    "--images",
    multiple=True,
    metavar="PATH",
    help="An image, a folder or a list. May be repeated.",
)
TOLERANCE = click.option(
    "--tolerance", type=float, help="As a share of a layer's range. Default: 1e-3."
)
OWN_ENGINE = group(
    path("--darknet", metavar="PATH", help="Your own darknet executable."),
    click.option("--image", metavar="NAME", help="Your own container image with darknet."),
    click.option(
        "--timeout", type=float, metavar="SECONDS", help="How long darknet may stay silent."
    ),
)
REPORTS = group(
    path("--json", help="Write the result as JSON."),
    path("--junit", help="Write it as JUnit XML."),
    path("--html", help="Write it as a web page."),
)
RUN = group(
    IMAGES,
    TOLERANCE,
    BUILD,
    OWN_ENGINE,
    REPORTS,
    path("--picture", help="Write both sides' boxes as a PNG."),
    path("--summary", envvar="GITHUB_STEP_SUMMARY", help="Append it as Markdown."),
)
ONNX = group(
    click.option(
        "--size", type=values.size, metavar="WxH", help="The ONNX file's input. Default: the cfg's."
    ),
    flag("--raw-heads", "End the ONNX file before the heads, for your code to decode."),
    click.option(
        "--fit", type=choice("letterbox", "stretch", "crop"), help="The fit that it records."
    ),
    click.option("--validate/--no-validate", default=True, help="Compare it with an engine."),
    IMAGES,
    TOLERANCE,
    ENGINE,
    OWN_ENGINE,
    REPORTS,
)
CHECK = group(
    path("--weights", help="Check this .weights or .onnx file, from any converter."),
    path("-o", "--output", help="Keep the converted file if it passes."),
    NAMES,
    click.option(
        "--target",
        type=choice(*FORKS),
        help="Fail unless this fork runs the files as they are.",
    ),
    VERBATIM,
    UNTRAINED,
    SOURCE,
    path("--labels", metavar="PATH", help="Score the alternatives to each assumed fact on these."),
    click.option(
        "--size", type=values.size, metavar="WxH", help="The input's size. Default: the cfg's."
    ),
    click.option(
        "--fit",
        type=choice("letterbox", "stretch", "crop"),
        help="Default: as the deployed fork does it.",
    ),
    click.option("--threshold", type=float, help="The lowest score of a box. Default: 0.5."),
    RUN,
)
