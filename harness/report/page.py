"""The result as one self-contained HTML page."""

import base64
import math
from pathlib import Path

import jinja2

from harness.console import printable
from harness.images import preview
from harness.images.pictures import encode
from harness.report import text
from harness.verify.result import ImageResult, Result

MOST_IMAGES = 48
DECADES = range(-8, 2)


def _height(error: float) -> float:
    """A percentage from the top of the plot, on a logarithmic scale."""
    decade = min(max(math.log10(max(error, 1e-30)), DECADES[0]), DECADES[-1])
    return round(100 * (DECADES[-1] - decade) / (len(DECADES) - 1), 2)


def _thumbnail(image: ImageResult) -> str:
    jpeg = encode(preview(Path(image.path), 560), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def as_html(result: Result) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    page = environment.get_template("page.html").render(
        result=result,
        text=text,
        images=text.shown(result, MOST_IMAGES),
        thumbnail=_thumbnail,
        height=_height,
        decades=DECADES,
    )
    return page.encode()
