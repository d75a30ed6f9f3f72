"""Score a detector on a data set, and compare it with another."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from harness.datasets.classes import NOT_IN_THE_DATA, ClassMatch, match_classes
from harness.datasets.labelled import DataSet
from harness.detection.detections import ImageBoxes
from harness.errors import BadInput
from harness.formats.names import plain_name
from harness.inference.detector import Choices, Detector, Fit, find_boxes
from harness.inference.results import Method, as_detections, class_name
from harness.scoring.precision import mean_precisions
from harness.scoring.results import SCORED, ClassScore, Evaluation, ImageDifference, Score
from harness.scoring.scorecard import Scorecard
from harness.verify.result import FAIL, PASS

MARGIN = 0.005  # the largest drop in mAP, in 0..1, that passes by default
PROTOCOL = "COCO's, by pycocotools: 101 points of recall, boxes of all sizes, crowds ignored"
_MOST_DIFFERENCES = 12  # images that a comparison keeps, for its reports
_CONFIDENT = 0.25  # the score from which a box is shown, as in the newer forks


@dataclass(frozen=True)
class _Run:
    """One detector, and what it has found on the data set so far."""

    detector: Detector
    method: Method
    card: Scorecard
    confident: list[ImageBoxes]  # by image. They are kept only for a comparison


def evaluation(
    data: DataSet, detector: Detector, against: Detector | None, choices: Choices, margin: float
) -> Evaluation:
    """Score `detector`. With `against`, fail it if its mAP is lower by more than `margin`."""
    detectors = [detector, against] if against else [detector]
    data = _with_names(data, detectors)
    matches = [match_classes(data, each.classes, each.names, each.file) for each in detectors]
    scored = _shared_classes(data, matches)

    method = choices.method(detector)
    ours = _Run(detector, method, Scorecard(matches[0].numbers, scored), [])
    theirs = None
    if against:  # it has to see the same pixels
        against = replace(against, aligns_corners=detector.aligns_corners)
        its_method = choices.method(against, Fit(method.fit, f"as for {detector.file}"))
        theirs = _Run(against, its_method, Scorecard(matches[1].numbers, scored), [])
    for run in filter(None, (ours, theirs)):
        _add_images(run, data, keep_boxes=against is not None)

    score = _score(ours, data)
    result = Evaluation(
        verdict=SCORED,
        map50=score.map50,
        map=score.map,
        method=method,
        protocol=PROTOCOL,
        images=len(data.images),
        boxes=sum(each.boxes for each in score.classes),
        notes=_distinct_notes(detectors, data, matches),
        classes=score.classes,
    )
    return _compared(result, ours, theirs, data, margin) if theirs else result


def _with_names(data: DataSet, detectors: list[Detector]) -> DataSet:
    """Give labels that are only numbers the names of the first detector that has any."""
    named = next((detector for detector in detectors if detector.names), None)
    if data.names or not named:
        return data
    if len(detectors) > 1:
        _require_same_numbering(*detectors)
    match_classes(data, named.classes, named.names, named.file)  # refuses numbers that it lacks
    return replace(data, names=named.names, names_from=named.file)


def _shared_classes(data: DataSet, matches: list[ClassMatch]) -> set[int]:
    """Return the data set's classes that every detector has."""
    shared = set.intersection(*(set(match.numbers.tolist()) for match in matches))
    shared.discard(NOT_IN_THE_DATA)
    if not shared.intersection(data.used_classes):
        raise BadInput("The two models share no class that has a labelled box. Score each alone.")
    return shared


def _distinct_notes(
    detectors: list[Detector], data: DataSet, matches: list[ClassMatch]
) -> list[str]:
    notes = [note for detector in detectors for note in detector.notes]
    notes += data.notes
    notes += [note for match in matches for note in match.notes]
    return list(dict.fromkeys(notes))


def _require_same_numbering(first: Detector, second: Detector) -> None:
    """Refuse two models that number a class differently, since the labels could mean either."""
    numbers = {plain_name(name): number for number, name in enumerate(second.names)}
    for number, name in enumerate(first.names):
        other = numbers.get(plain_name(name), number)
        is_repeated = other < len(first.names) and first.names[other] == name
        if other != number and not is_repeated:
            raise BadInput(
                f"{first.file} has {name!r} as class {number}, and {second.file} as class {other}. "
                "The labels are only numbers. Correct the names that are wrong, or name the "
                "labels' classes in a classes.txt beside them."
            )


def _add_images(run: _Run, data: DataSet, keep_boxes: bool) -> None:
    """Run the detector on every image, and add its boxes to the run's scorecard."""
    paths = [image.path for image in data.images]
    with closing(find_boxes(run.detector, run.method, paths)) as boxes:
        for image, found in zip(data.images, boxes, strict=True):
            run.card.add(image, found)
            if keep_boxes:
                run.confident.append(found[found.scores > _CONFIDENT])


def _score(run: _Run, data: DataSet) -> Score:
    """Sum up a run's precision curves, for each class and over all of them."""
    counts = Counter(label for image in run.card.images for label in image.wanted.tolist())
    classes = [
        ClassScore(
            name=class_name(data.names, label),
            boxes=counts[label],
            ap50=float(curves[0].mean()),
            ap=float(curves.mean()),
            curve=curves[0].round(4).tolist(),
        )
        for label, curves in run.card.curves.items()
    ]
    map50, overall = mean_precisions(run.card.curves)
    return Score(map50, overall, run.method, classes)


def _compared(
    result: Evaluation, ours: _Run, theirs: _Run, data: DataSet, margin: float
) -> Evaluation:
    """Add the baseline's score, a verdict, and the images on which the two differ most."""
    baseline = _score(theirs, data)
    if not baseline.map50 and not result.map50:
        raise BadInput(
            "Neither file finds any labelled box, so their scores prove nothing. Check that the "
            "labels belong to these images, and that their classes are the model's."
        )
    drop = max(baseline.map50 - result.map50, baseline.map - result.map)
    gaps = np.nan_to_num(np.abs(ours.card.by_image - theirs.card.by_image))
    largest = np.argsort(-gaps, kind="stable")[:_MOST_DIFFERENCES]
    return replace(
        result,
        verdict=FAIL if drop > margin else PASS,
        against=baseline,
        margin=margin,
        differences=[_difference(index, ours, theirs, data) for index in largest if gaps[index]],
    )


def _difference(index: int, ours: _Run, theirs: _Run, data: DataSet) -> ImageDifference:
    """Return both detectors' AP and boxes on the image at this index, with its labels."""
    image = data.images[index]
    size = ours.confident[index].size
    truth = image.truth_in_pixels(size)
    labelled = ImageBoxes(truth.boxes, truth.labels, np.ones(len(truth)), size)
    return ImageDifference(
        path=str(image.path),
        size=size,
        ap=float(ours.card.by_image[index]),
        against_ap=float(theirs.card.by_image[index]),
        boxes=as_detections(ours.confident[index], ours.detector.names),
        against_boxes=as_detections(theirs.confident[index], theirs.detector.names),
        labelled=as_detections(labelled, data.names),
    )
