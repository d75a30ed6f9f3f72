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
DECADES = range(-8, 2)


def _height(error: float) -> float:
    """A percentage from the top of the plot, on a logarithmic scale."""
    decade = min(max(math.log10(max(error, 1e-30)), DECADES[0]), DECADES[-1])
    return round(100 * (DECADES[-1] - decade) / (len(DECADES) - 1), 2)


def thumbnail(path: str) -> str:
    jpeg = encode(preview(Path(path), 560), "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def render(template: str, **values: object) -> bytes:
    """Whatever comes from the user stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("harness.report", ""),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template).render(values).encode()


def as_html(result: Result) -> bytes:
    return render(
        "page.html",
        result=result,
        text=text,
        images=text.shown(result, MOST_IMAGES),
        thumbnail=thumbnail,
        height=_height,
        decades=DECADES,
    )
