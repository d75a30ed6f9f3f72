"""Find which columns of a flat output hold the scores.

We compute what each known formula gives for random logits, and look for columns with those values.
"""

from dataclasses import dataclass

import numpy as np
import torch

from harness.formats.head_layout import FIRST_CLASS, OBJECTNESS
from harness.tracing.heads.boxes.columns import Columns, Role
from harness.tracing.heads.boxes.errors import Misordered, Unreadable

_PROBABILITY_SLACK = 1e-5  # float32's rounding, with room to spare
_SAMPLE_ROWS = 8  # enough candidates to tell random columns apart
_SCORE_ROLE = Role.OBJECTNESS | Role.CLASSES


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()


def class_probabilities(logits: np.ndarray, softmax: bool) -> np.ndarray:
    """Return the softmax or the sigmoid of the classes, from whole rows of candidates' logits."""
    classes = logits[:, FIRST_CLASS:]
    return torch.from_numpy(classes).softmax(1).numpy() if softmax else sigmoid(classes)


@dataclass
class _Factor:
    """Columns that hold the objectness, the classes' probabilities, or their product."""

    indices: np.ndarray
    are_logits: bool = False  # the model leaves the sigmoid to its caller

    def read(self, output: np.ndarray) -> np.ndarray:
        values = output[self.indices]
        return sigmoid(values) if self.are_logits else values


@dataclass
class ScorePlaces:
    """Where a flat output has its scores, and how they were made."""

    factors: list[_Factor]  # their product is the scores
    softmax: bool = False  # over the classes, instead of a sigmoid on each
    labels: np.ndarray | None = None  # where each best class's number is, if only that is scored
    ignores_class: bool = False  # there is one class, and its score is just the objectness

    @property
    def are_apart(self) -> bool:
        """Whether the model leaves it to its caller to multiply objectness and class."""
        return len(self.factors) > 1

    def without_class(self) -> "ScorePlaces":
        """Return places that take the objectness for the score. The factors must be apart."""
        return ScorePlaces(self.factors[:1], ignores_class=True)

    def read(self, output: np.ndarray) -> np.ndarray:
        """Return a row for each candidate, with the score of each class or only of the best."""
        scores = np.ones((1, 1))
        for factor in self.factors:
            scores = scores * factor.read(output)
        return scores


def locate_scores(columns: Columns, logits: np.ndarray, output: np.ndarray) -> ScorePlaces:
    """Find the scores of heads with an objectness. `output` is the flat output for `logits`."""
    search = _ScoreSearch(columns, logits, output)
    has_one_class = logits.shape[1] == FIRST_CLASS + 1
    softmax_choices = [False] if has_one_class else [False, True]  # the softmax of one class is 1
    for softmax in softmax_choices:
        if places := search.every_class(softmax) or search.best_class(softmax):
            return places
    uses_class = any(Role.CLASSES in role for role in columns)
    if has_one_class and not uses_class and (objectness := search.objectness()):
        return ScorePlaces([objectness], ignores_class=True)
    raise Unreadable("its scores are not the objectness times each class's, or the best class's")


def locate_class_scores(
    columns: Columns, class_logits: np.ndarray, output: np.ndarray
) -> ScorePlaces:
    """Find the scores of heads without an objectness, which are the sigmoid of `class_logits`."""
    indices = _matching_columns(columns, output, Role.CLASSES, sigmoid(class_logits))
    if indices is None:
        raise Unreadable("its scores are not the sigmoid of each class's logit")
    classes = _Factor(indices)
    _require_class_order(classes)
    return ScorePlaces([classes])


def _require_class_order(classes: _Factor) -> None:
    """Refuse a model that returns its classes in another order than its heads hold them.

    Darknet numbers the classes as the heads do, while the user's names follow the output.
    """
    order = np.argsort(classes.indices[0]).tolist()
    if order != sorted(order):
        raise Misordered(
            "classes in another order than it returns them",
            f"Reorder them with harness.set_classes(model, keep=[{', '.join(map(str, order))}])",
        )


def _matching_columns(
    columns: Columns, output: np.ndarray, role: Role, expected: np.ndarray
) -> np.ndarray | None:
    """For each column of `expected`, return the output's column of this role that equals it.

    Returns None unless all are found. A few candidates pick the nearest column, and all confirm it.
    """
    if role not in columns:
        return None
    indices = columns[role]
    sample = output[indices[:_SAMPLE_ROWS]]
    distances = np.abs(sample[:, :, None] - expected[:_SAMPLE_ROWS, None, :]).max(0)
    nearest = indices[:, distances.argmin(0)]
    error = np.abs(output[nearest] - expected).max()
    return nearest if error <= _PROBABILITY_SLACK else None


@dataclass
class _ScoreSearch:
    """Looks in one run's output for each way to give scores. A method returns None if it fails."""

    columns: Columns
    logits: np.ndarray
    output: np.ndarray

    def every_class(self, softmax: bool) -> ScorePlaces | None:
        """Find a score for each class."""
        probabilities = class_probabilities(self.logits, softmax)
        class_logits = None if softmax else self.logits[:, FIRST_CLASS:]
        factors = self._factors(probabilities, class_logits)
        if not factors:
            return None
        _require_class_order(factors[-1])
        return ScorePlaces(factors, softmax)

    def best_class(self, softmax: bool) -> ScorePlaces | None:
        """Find the number of each candidate's best class, and the score of that class."""
        probabilities = class_probabilities(self.logits, softmax)
        labels = self._matching(Role.CLASSES, probabilities.argmax(1)[:, None])
        if labels is None:
            return None
        factors = self._factors(probabilities.max(1, keepdims=True))
        return ScorePlaces(factors, softmax, labels[:, 0]) if factors else None

    def objectness(self) -> _Factor | None:
        logits = self.logits[:, [OBJECTNESS]]
        return self._factor(Role.OBJECTNESS, sigmoid(logits), logits)

    def _factors(
        self, probabilities: np.ndarray, class_logits: np.ndarray | None = None
    ) -> list[_Factor] | None:
        """Find objectness × `probabilities`, either as the product or as its two factors."""
        scores = sigmoid(self.logits[:, [OBJECTNESS]]) * probabilities
        if product := self._factor(_SCORE_ROLE, scores):
            return [product]
        objectness = self.objectness()
        classes = self._factor(Role.CLASSES, probabilities, class_logits)
        if not objectness or not classes or self._has_other_scores(scores):
            return None
        return [objectness, classes]

    def _has_other_scores(self, scores: np.ndarray) -> bool:
        """Whether the output mixes objectness and classes into anything but the best of `scores`.

        The model would then score its boxes by a formula of its own.
        """
        if _SCORE_ROLE not in self.columns:
            return False
        best = self._matching(_SCORE_ROLE, scores.max(1, keepdims=True))
        return best is None or self.columns[_SCORE_ROLE].shape[1] > 1

    def _factor(
        self, role: Role, probabilities: np.ndarray, logits: np.ndarray | None = None
    ) -> _Factor | None:
        """Find columns that hold these probabilities, or else the logits whose sigmoid they are."""
        if (indices := self._matching(role, probabilities)) is not None:
            return _Factor(indices)
        if logits is not None and (indices := self._matching(role, logits)) is not None:
            return _Factor(indices, are_logits=True)
        return None

    def _matching(self, role: Role, expected: np.ndarray) -> np.ndarray | None:
        return _matching_columns(self.columns, self.output, role, expected)
