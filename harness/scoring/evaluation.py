"""Score a detector on a data set, and compare it with another."""

from collections import Counter
from contextlib import closing
from dataclasses import dataclass, field, replace

import numpy as np

from harness.datasets.classes import NOT_IN_THE_DATA, match_classes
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

MARGIN = 0.005  # of mAP in 0..1
PROTOCOL = "COCO's, by pycocotools: 101 points of recall, boxes of all sizes, crowds ignored"
_MOST_DIFFERENCES = 12
_CONFIDENT = 0.25  # the score from which a box is shown, as in the newer forks


@dataclass
class _Run:
    detector: Detector
    method: Method
    card: Scorecard
    confident: list[ImageBoxes] = field(default_factory=list)  # by image, if they may be shown


def evaluation(
    data: DataSet, detector: Detector, against: Detector | None, choices: Choices, margin: float
) -> Evaluation:
    detectors = [detector, against] if against else [detector]
    if not data.names and (named := next((each for each in detectors if each.names), None)):
        if against:
            _require_same_numbering(detector, against)
        match_classes(data, named.classes, named.names, named.file)
        data = replace(data, names=named.names, names_from=named.file)
    matches = [match_classes(data, each.classes, each.names, each.file) for each in detectors]
    scored = set.intersection(*(set(match.numbers.tolist()) for match in matches))
    scored.discard(NOT_IN_THE_DATA)
    if not scored.intersection(data.used_classes):
        raise BadInput("The two models share no class that has a labelled box. Score each alone.")

    method = choices.method(detector)
    runs = [_Run(detector, method, Scorecard(matches[0].numbers, scored))]
    if against:
        against = replace(against, aligns_corners=detector.aligns_corners)
        its_method = choices.method(against, Fit(method.fit, f"as for {detector.file}"))
        runs.append(_Run(against, its_method, Scorecard(matches[1].numbers, scored)))
    for run in runs:
        _fill(run, data, keep_boxes=against is not None)

    score = _score(runs[0], data)
    notes = [note for each in detectors for note in each.notes]
    notes += data.notes
    notes += [note for match in matches for note in match.notes]
    result = Evaluation(
        verdict=SCORED,
        map50=score.map50,
        map=score.map,
        method=method,
        protocol=PROTOCOL,
        images=len(data.images),
        boxes=sum(each.boxes for each in score.classes),
        notes=list(dict.fromkeys(notes)),
        classes=score.classes,
    )
    return _compared(result, *runs, data=data, margin=margin) if against else result


def _require_same_numbering(first: Detector, second: Detector) -> None:
    """Labels that are only numbers could mean the classes of either model."""
    numbers = {plain_name(name): number for number, name in enumerate(second.names)}
    for number, name in enumerate(first.names):
        other = numbers.get(plain_name(name), number)
        is_repeated = other != number and first.names[other:][:1] == [name]
        if other != number and not is_repeated:
            raise BadInput(
                f"{first.file} has {name!r} as class {number}, and {second.file} as class {other}. "
                "The labels are only numbers. Correct the names that are wrong, or name the "
                "labels' classes in a classes.txt beside them."
            )


def _fill(run: _Run, data: DataSet, keep_boxes: bool) -> None:
    paths = [image.path for image in data.images]
    with closing(find_boxes(run.detector, run.method, paths)) as boxes:
        for image, found in zip(data.images, boxes, strict=True):
            run.card.add(image, found)
            if keep_boxes:
                run.confident.append(found[found.scores > _CONFIDENT])


def _score(run: _Run, data: DataSet) -> Score:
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
    return Score(*mean_precisions(run.card.curves), run.method, classes)


def _compared(
    result: Evaluation, ours: _Run, theirs: _Run, *, data: DataSet, margin: float
) -> Evaluation:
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
