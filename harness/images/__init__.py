"""Reference images: found, decoded and fitted once, so that both sides get the same pixels."""

from harness.images.decoding import decode, preview
from harness.images.finding import find_images
from harness.images.fitting import (
    CROP,
    FITS,
    LETTERBOX,
    STRETCH,
    Placement,
    fit,
    photograph,
    to_input,
)

__all__ = [
    "CROP",
    "FITS",
    "LETTERBOX",
    "STRETCH",
    "Placement",
    "decode",
    "find_images",
    "fit",
    "photograph",
    "preview",
    "to_input",
]
