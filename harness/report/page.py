"""The result as one self-contained HTML page."""

import base64
import math
from pathlib import Path

import jinja2

from harness.console import printable
from harness.images import preview
from harness.images.pictures import encode
from harness.report import text
from harness.verify.result import Result

MOST_IMAGES = 48
DECADES = range(-8, 2)  # the powers of ten that the plot of errors spans
_THUMBNAIL_SIDE = 560  # pixels
_JPEG_QUALITY = 80


def _height(error: float) -> float:
    """Return where an error is drawn, as a percentage from the top of the logarithmic plot."""
    lowest = 10.0 ** DECADES[0]
    decade = min(math.log10(max(error, lowest)), DECADES[-1])
    return round(100 * (DECADES[-1] - decade) / (len(DECADES) - 1), 2)


def thumbnail(path: str) -> str:
    """Return a small copy of the image as a data URL."""
    jpeg = encode(preview(Path(path), _THUMBNAIL_SIDE), "JPEG", quality=_JPEG_QUALITY)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def render(template: str, **values: object) -> bytes:
    """Fill in a template of this folder. Values are escaped, so the user's text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template).render(values).encode()


def as_html(result: Result) -> bytes:
    """Return the page that --html writes for a check."""
    return render(
        "page.html",
        result=result,
        text=text,
        images=text.images_to_show(result, MOST_IMAGES),
        thumbnail=thumbnail,
        height=_height,
        decades=DECADES,
    )
