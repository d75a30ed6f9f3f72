"""What `evaluate` measured, as text, JSON and a web page."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from harness.report.boxes import method_rows
from harness.report.data import json_bytes
from harness.report.text import Row, as_text, headed
from harness.scoring.results import ClassScore, Evaluation

_MOST_DIFFERENCES = 5  # images that the text lists
_WIDEST_NAME_COLUMN = 30


def headline(result: Evaluation) -> str:
    scores = f"mAP {result.map50:.4f} at IoU 0.5, and {result.map:.4f} at 0.5:0.95"
    if not result.against:
        return scores
    baseline = f"{result.against.map50:.4f} and {result.against.map:.4f}"
    return f"{result.verdict.upper()}: {scores}, against {baseline}"


def details(result: Evaluation) -> list[Row]:
    """Return the rows under the headline: how each file was run, and on which labels."""
    rows = method_rows(result.method)
    if result.against:
        own = dict(rows)
        theirs = dict(method_rows(result.against.method))
        differing = [value for key, value in theirs.items() if key == "File" or value != own[key]]
        rows.append(("Against", "; ".join(differing)))
        change = f"{result.map50 - result.against.map50:+z.4f} and "
        change += f"{result.map - result.against.map:+z.4f}"
        rows.append(("Change", f"{change}; a drop beyond {result.margin:g} fails"))
    data = f"{result.images} images, with {result.boxes} boxes in {len(result.classes)} classes"
    return [*rows, ("Labels", data), ("Protocol", result.protocol)]


def class_rows(result: Evaluation) -> list[list[ClassScore]]:
    """Return for each class its score, and then that of the file that it is compared with."""
    columns = [result.classes, result.against.classes] if result.against else [result.classes]
    return [list(row) for row in zip(*columns, strict=True)]


def text(result: Evaluation) -> str:
    """Return what `evaluate` prints: a row for each class, and then the overall scores."""
    names = ["class", *(score.name for score in result.classes)]
    width = min(max(map(len, names)), _WIDEST_NAME_COLUMN)
    header = f"  {'class':{width}}   boxes    AP50      AP"
    if result.against:
        header += "  against: AP50, AP"
    lines = [*result.notes, header]
    for row in class_rows(result):
        figures = "".join(f"{each.ap50:8.3f}{each.ap:8.3f}" for each in row)
        lines.append(f"  {row[0].name:{width}}{row[0].boxes:8}{figures}")
    if result.differences:
        lines.append("The images whose own AP differs most:")
    for image in result.differences[:_MOST_DIFFERENCES]:
        lines.append(f"  {image.ap:.3f} against {image.against_ap:.3f}  {image.path}")
    return as_text([*lines, headline(result), *headed(details(result))])


def as_json(result: Evaluation) -> bytes:
    return json_bytes(dataclasses.asdict(result))


def _points(classes: Sequence[ClassScore]) -> str:
    """Return the classes' mean precision-recall curve as SVG points, in a square of 100."""
    curve = np.mean([each.curve for each in classes], axis=0)
    return " ".join(f"{recall},{100 * (1 - value):.1f}" for recall, value in enumerate(curve))


def as_html(result: Evaluation) -> bytes:
    """Return the page that --html writes for an evaluation."""
    from harness.report.page import render, thumbnail

    return render(
        "scores.html",
        result=result,
        headline=headline(result),
        details=details(result),
        rows=class_rows(result),
        points=_points,
        thumbnail=thumbnail,
    )
