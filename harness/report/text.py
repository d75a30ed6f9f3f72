"""The result as plain text: for the terminal, a failed test and the other reports' headings."""

from collections import Counter
from pathlib import Path

from harness.console import listed, printable
from harness.forks.known import FORKS
from harness.verify.result import ImageResult, Result

MOST_IMAGES = 20


def headline(result: Result) -> str:
    engine = f"{FORKS[result.fork].title} ({result.engine}{', CUDA' * result.cuda})"
    other = "your model" if result.reference == "model" else "PyTorch built from the cfg"
    if result.passed:
        return f"PASS: {engine} agrees with {other}"
    where = "" if result.first_bad_layer is None else f" at layer {result.first_bad_layer}"
    return f"FAIL: {result.cause}{where}, in {engine} against {other}"


def details(result: Result) -> list[tuple[str, str]]:
    rows = []
    if not result.passed:
        rows.append(("Cause", result.message))
        if result.first_bad_layer is not None:
            layer = result.layers[result.first_bad_layer]
            place = [f"layer {layer.index} [{layer.kind}]", f"cfg line {layer.line}"]
            place += [f"key {layer.key}"] if layer.key else []
            place += [f"byte {layer.offset:,}"] if layer.offset else []
            place += [f"error {layer.error:.2g}"] if layer.error is not None else []
            rows.append(("Where", ", ".join(place)))
        rows.append(("Fix", result.fix))
    smallest = result.smallest_tolerance
    would = (
        "no tolerance would have passed"
        if smallest is None
        else f"the smallest that passes is {smallest:g}"
    )
    return [*rows, ("Compared", result.evidence), ("Tolerance", f"{result.tolerance:g}; {would}")]


def findings(image: ImageResult) -> str:
    """What darknet found, in a few words."""
    boxes = sorted(image.darknet, key=lambda box: -box.score)
    if len(boxes) > 5:
        counts = Counter(box.name for box in boxes).most_common()
        return "mostly " + listed([name for name, _ in counts], 3)
    return ", ".join(f"{box.name} {box.score:.2f}" for box in boxes) or "nothing found"


def shown(result: Result, most: int) -> list[ImageResult]:
    """The images that disagree come first."""
    return sorted(result.images, key=lambda image: image.agrees)[:most]


def text(result: Result) -> str:
    lines, images = list(result.notes), shown(result, MOST_IMAGES)
    width = max((len(Path(image.path).name[-40:]) for image in images), default=0)
    for image in images:
        counts = f"{image.boxes_matched} matched, " * bool(image.boxes_matched)
        counts += f"{image.unmatched} unmatched, " * bool(image.unmatched)
        lines.append(
            f"  {'ok  ' if image.agrees else 'DIFF'} {Path(image.path).name[-40:]:{width}}  "
            f"{counts}layers {image.layer_error:.1e}  {findings(image)}"
        )
    if rest := len(result.images) - len(images):
        lines.append(f"  and {rest} more images")
    if result.images:
        lines.append(
            f"Both sides saw the same pixels, fitted by {result.images[0].fit.split()[0]}."
        )
    lines += [headline(result), *(f"  {name + ':':10} {value}" for name, value in details(result))]
    return printable("\n".join(line.replace("\n", " ") for line in lines))
