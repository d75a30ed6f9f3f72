"""The result as plain text: for the terminal, a failed test and the other reports' headings."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from harness.console import listed, printable
from harness.facts import Fact, claim_lines
from harness.forks.known import FORKS
from harness.forks.portability import titles
from harness.verify.result import FAIL, ONNX, UNVALIDATED, ImageResult, Result

MOST_IMAGES = 20
_LONGEST_FILE_NAME = 40  # characters, counted from its end
_MOST_NAMED_BOXES = 5  # an image with more is summed up by its commonest classes
_MOST_NAMED_CLASSES = 3
_HEADING_WIDTH = 10

Row = tuple[str, str]  # a heading and its text


def headline(result: Result) -> str:
    """Return the verdict in one line: which engine agreed with what, or why it did not."""
    if result.verdict == UNVALIDATED:
        return "UNVALIDATED: no engine ran these files"
    where = "" if result.first_bad_layer is None else f" at layer {result.first_bad_layer}"
    if not result.evidence or not result.fork:
        return f"FAIL: {result.cause}{where}"
    how_run = f"{result.engine}, CUDA" if result.cuda else result.engine
    engine = f"{FORKS[result.fork].title} ({how_run})"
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
    """Return a short name for what ran beside darknet."""
    return "ONNX" if result.reference == ONNX else "PyTorch"


def _other_side(result: Result) -> str:
    """Say what darknet was compared with, and claim no more than the run showed."""
    if result.reference == ONNX:
        return "the ONNX file in ONNX Runtime"
    if result.reference != "model":
        return "PyTorch built from the cfg"
    are_boxes_ours = any(claim.fact == Fact.DECODING for claim in result.assumed)
    return "your model's raw heads" if result.passed and are_boxes_ours else "your model"


def details(result: Result) -> list[Row]:
    """Return the rows under the headline. One that continues the row above has no heading."""
    by_heading = {
        "Cause": [result.message],
        "Where": [_where(result)],
        "Fix": [result.fix],
        "Compared": [result.evidence],
        "Tolerance": [_tolerance(result)],
        "Files": [_deployed_files(result)],
        "Runs on": [titles(result.runs_on, result.library_only)],
        "Not on": _not_on(result),
        "Assumed": claim_lines(result.assumed),
    }
    rows = []
    for heading, values in by_heading.items():
        for number, value in enumerate(values):
            if value:
                rows.append((heading if number == 0 else "", value))
    return rows


def _not_on(result: Result) -> list[str]:
    """Say why each other fork cannot run the files, unless the cause has said it."""
    reasons = [reason for reason in result.not_on if reason.message not in result.message]
    return [f"{reason.message} {reason.fix}" for reason in reasons]


def _where(result: Result) -> str:
    """Locate the first bad layer in the cfg, the checkpoint and the .weights file."""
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
    """Say in a few words what darknet found."""
    boxes = sorted(image.darknet, key=lambda box: -box.score)
    if len(boxes) > _MOST_NAMED_BOXES:
        counts = Counter(box.name for box in boxes).most_common()
        return "mostly " + listed([name for name, _ in counts], _MOST_NAMED_CLASSES)
    return ", ".join(f"{box.name} {box.score:.2f}" for box in boxes) or "nothing found"


def images_to_show(result: Result, most: int) -> list[ImageResult]:
    """Return at most this many images, with those that disagree first."""
    return sorted(result.images, key=lambda image: image.agrees)[:most]


def text(result: Result) -> str:
    """Return the whole report: the notes, a line for each image, the headline and its details."""
    return as_text([*result.notes, *_image_lines(result), headline(result), *_detail_lines(result)])


def _image_lines(result: Result) -> list[str]:
    """Return a line for each image that is shown, and one on how the images were fitted."""
    if not result.images:
        return []
    images = images_to_show(result, MOST_IMAGES)
    width = max(len(_file_name(image)) for image in images)
    lines = [_image_line(image, width) for image in images]
    if rest := len(result.images) - len(images):
        lines.append(f"  and {rest} more images")
    fit = result.images[0].fit.split()[0]
    lines.append(f"Both sides saw the same pixels, fitted by {fit}.")
    return lines


def _image_line(image: ImageResult, name_width: int) -> str:
    status = "ok  " if image.agrees else "DIFF"
    figures = []
    if image.boxes_matched:
        figures.append(f"{image.boxes_matched} matched")
    if image.unmatched:
        figures.append(f"{image.unmatched} unmatched")
    figures.append(f"layers {image.layer_error:.1e}")
    return f"  {status} {_file_name(image):{name_width}}  {', '.join(figures)}  {findings(image)}"


def _file_name(image: ImageResult) -> str:
    return Path(image.path).name[-_LONGEST_FILE_NAME:]


def _detail_lines(result: Result) -> list[str]:
    return [line.rstrip() for line in headed(details(result))]


def headed(rows: Sequence[Row]) -> list[str]:
    """Write each row as a line, with the texts in one column."""
    lines = []
    for heading, value in rows:
        label = f"{heading}:" if heading else ""
        lines.append(f"  {label:{_HEADING_WIDTH}} {value}")
    return lines


def as_text(lines: Sequence[str]) -> str:
    """Join lines so that a class name or a path can neither drive the terminal nor start a line."""
    return printable("\n".join(line.replace("\n", " ") for line in lines))
