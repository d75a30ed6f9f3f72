"""The result as plain text: for the terminal, a failed test and the other reports' headings."""

from collections import Counter
from pathlib import Path

from harness.console import listed, printable
from harness.facts import Fact, claim_lines
from harness.forks.known import FORKS
from harness.forks.portability import titles
from harness.verify.result import FAIL, ONNX, UNVALIDATED, ImageResult, Result

MOST_IMAGES = 20


def headline(result: Result) -> str:
    if result.verdict == UNVALIDATED:
        return "UNVALIDATED: no engine ran these files"
    where = "" if result.first_bad_layer is None else f" at layer {result.first_bad_layer}"
    if not result.evidence or not result.fork:
        return f"FAIL: {result.cause}{where}"
    engine = f"{FORKS[result.fork].title} ({result.engine}{', CUDA' if result.cuda else ''})"
    if not result.passed:
        return f"FAIL: {result.cause}{where}, in {engine} against {_other_side(result)}"
    agreement = f"{engine} agrees with {_other_side(result)}"
    if result.reference == ONNX:
        return f"PASS: {agreement}"
    if result.fork in result.library_only:
        return f"PASS: {agreement}, but only through its library"
    if result.fork in result.runs_on or result.engine == "external":
        return f"PASS: {agreement}"
    forks = titles(result.runs_on, result.library_only)
    return f"PASS for {forks} only: {agreement}, but only as a stand-in"


def side_name(result: Result) -> str:
    """What ran beside darknet."""
    return "ONNX" if result.reference == ONNX else "PyTorch"


def _other_side(result: Result) -> str:
    if result.reference == ONNX:
        return "the ONNX file in ONNX Runtime"
    if result.reference != "model":
        return "PyTorch built from the cfg"
    are_boxes_ours = any(claim.fact == Fact.DECODING for claim in result.assumed)
    return "your model's raw heads" if result.passed and are_boxes_ours else "your model"


def details(result: Result) -> list[tuple[str, str]]:
    """Rows of a heading and its text. A row that continues the one above has no heading."""
    rows = {
        "Cause": [result.message],
        "Where": [_where(result)],
        "Fix": [result.fix],
        "Compared": [result.evidence],
        "Tolerance": [_tolerance(result)],
        "Files": [_deployed_files(result)],
        "Runs on": [titles(result.runs_on, result.library_only)],
        "Not on": [
            f"{x.message} {x.fix}" for x in result.not_on if x.message not in result.message
        ],
        "Assumed": claim_lines(result.assumed),
    }
    return [
        ("" if number else heading, value)
        for heading, values in rows.items()
        for number, value in enumerate(values)
        if value
    ]


def _where(result: Result) -> str:
    if result.first_bad_layer is None:
        return ""
    layer = result.layers[result.first_bad_layer]
    place = [f"layer {layer.index} [{layer.kind}]", f"cfg line {layer.line}"]
    if layer.key:
        place.append(f"key {layer.key}")
    if layer.offset:
        place.append(f"byte {layer.offset:,}")
    if layer.error is not None:
        place.append(f"error {layer.error:.2g}")
    return ", ".join(place)


def _tolerance(result: Result) -> str:
    if not result.evidence:
        return ""
    if result.smallest_tolerance is None:
        return f"{result.tolerance:g}; no tolerance would have passed"
    return f"{result.tolerance:g}; the smallest that passes is {result.smallest_tolerance:g}"


def _deployed_files(result: Result) -> str:
    if result.verdict == FAIL:
        return ""
    roles = (role for role in ("onnx", "cfg", "weights", "names") if role in result.files)
    return ", ".join(f"{role} {result.files[role]['path']}" for role in roles)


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
    lines.append(headline(result))
    for heading, value in details(result):
        lines.append(f"  {heading and heading + ':':10} {value}".rstrip())
    return printable("\n".join(line.replace("\n", " ") for line in lines))
