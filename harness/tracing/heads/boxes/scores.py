"""Where the scores are in an output. A column is known by its values, for random logits."""

from dataclasses import dataclass

import numpy as np
import torch

from harness.tracing.heads.boxes.columns import Columns, Role
from harness.tracing.heads.boxes.probe import Misordered, Unreadable
from harness.tracing.heads.grids import FIRST_CLASS, OBJECTNESS

_ROUNDING = 1e-5  # of a probability in float32, with room to spare
_FIRST_ROWS = 8  # enough to tell random columns apart


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()


def class_chances(logits: np.ndarray, softmax: bool) -> np.ndarray:
    classes = logits[:, FIRST_CLASS:]
    return torch.from_numpy(classes).softmax(1).numpy() if softmax else sigmoid(classes)


@dataclass
class _Factor:
    """Columns that hold a factor of the scores."""

    indices: np.ndarray
    are_logits: bool = False

    def read(self, flat: np.ndarray) -> np.ndarray:
        return sigmoid(flat[self.indices]) if self.are_logits else flat[self.indices]


@dataclass
class ScorePlaces:
    factors: list[_Factor]  # their product is the scores
    softmax: bool = False
    labels: np.ndarray | None = None  # where each best class's number is, if only that is scored
    ignores_class: bool = False

    @property
    def are_apart(self) -> bool:
        """Whether the model leaves it to its caller to multiply objectness and class."""
        return len(self.factors) > 1

    def without_class(self) -> "ScorePlaces":
        return ScorePlaces(self.factors[:1], ignores_class=True)

    def read(self, flat: np.ndarray) -> np.ndarray:
        """A column for each class, or one for the best."""
        scores = np.ones((1, 1))
        for factor in self.factors:
            scores = scores * factor.read(flat)
        return scores


def find_scores(columns: Columns, logits: np.ndarray, flat: np.ndarray) -> ScorePlaces:
    """`flat` is the output for `logits`."""
    finder = _Finder(columns, logits, flat)
    has_one_class = logits.shape[1] == FIRST_CLASS + 1
    for softmax in (False,) if has_one_class else (False, True):
        chances = class_chances(logits, softmax)
        if factors := finder.factors(chances, None if softmax else logits[:, FIRST_CLASS:]):
            _require_class_order(factors[-1])
            return ScorePlaces(factors, softmax)
        labels = finder.holding(Role.CLASSES, chances.argmax(1)[:, None])
        if labels is not None and (factors := finder.factors(chances.max(1, keepdims=True))):
            return ScorePlaces(factors, softmax, labels[:, 0])
    uses_class = any(Role.CLASSES in role for role in columns)
    if has_one_class and not uses_class and (objectness := finder.objectness()):
        return ScorePlaces([objectness], ignores_class=True)
    raise Unreadable("its scores are not the objectness times each class's, or the best class's")


def find_class_scores(columns: Columns, logits: np.ndarray, flat: np.ndarray) -> ScorePlaces:
    """For a head without objectness. `logits` are only the classes'."""
    classes = _Finder(columns, logits, flat).factor(Role.CLASSES, sigmoid(logits))
    if not classes:
        raise Unreadable("its scores are not the sigmoid of each class's logit")
    _require_class_order(classes)
    return ScorePlaces([classes])


def _require_class_order(classes: _Factor) -> None:
    """Darknet numbers the classes as the heads hold them, and the names follow the output."""
    order = np.argsort(classes.indices[0]).tolist()
    if order != sorted(order):
        raise Misordered(
            "classes in another order than it returns them",
            f"Reorder them with harness.set_classes(model, keep=[{', '.join(map(str, order))}])",
        )


@dataclass
class _Finder:
    columns: Columns
    logits: np.ndarray
    flat: np.ndarray

    def factors(self, chances: np.ndarray, logits: np.ndarray | None = None) -> list[_Factor]:
        """Those that multiply to objectness × `chances`, or none."""
        scores = sigmoid(self.logits[:, [OBJECTNESS]]) * chances
        if product := self.factor(Role.OBJECTNESS | Role.CLASSES, scores):
            return [product]
        objectness = self.objectness()
        classes = self.factor(Role.CLASSES, chances, logits)
        if not objectness or not classes or self.has_other_scores(scores):
            return []
        return [objectness, classes]

    def has_other_scores(self, scores: np.ndarray) -> bool:
        """Whether the output mixes both factors into anything but the best of `scores`."""
        mixed = Role.OBJECTNESS | Role.CLASSES
        if mixed not in self.columns:
            return False
        best = self.holding(mixed, scores.max(1, keepdims=True))
        return best is None or self.columns[mixed].shape[1] > 1

    def objectness(self) -> _Factor | None:
        logits = self.logits[:, [OBJECTNESS]]
        return self.factor(Role.OBJECTNESS, sigmoid(logits), logits)

    def factor(
        self, role: Role, chances: np.ndarray, logits: np.ndarray | None = None
    ) -> _Factor | None:
        if (indices := self.holding(role, chances)) is not None:
            return _Factor(indices)
        if logits is not None and (indices := self.holding(role, logits)) is not None:
            return _Factor(indices, are_logits=True)
        return None

    def holding(self, role: Role, wanted: np.ndarray) -> np.ndarray | None:
        """For each column of `wanted`, the column of the output that equals it."""
        if role not in self.columns:
            return None
        indices = self.columns[role]
        starts = self.flat[indices[:_FIRST_ROWS]]
        gaps = np.abs(starts[:, :, None] - wanted[:_FIRST_ROWS, None, :]).max(0)
        nearest = indices[:, gaps.argmin(0)]
        return nearest if np.abs(self.flat[nearest] - wanted).max() <= _ROUNDING else None
