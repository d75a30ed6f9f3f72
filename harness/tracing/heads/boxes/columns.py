"""Sort the numbers of an output into columns, each with one number for every candidate.

A number belongs to the candidate, and to the entries, whose logits change it. So the shapes and
the order of the output's tensors and rows do not matter.
"""

from collections.abc import Mapping
from enum import IntFlag

import numpy as np

from harness.tracing.heads import grids as heads
from harness.tracing.heads.boxes.probe import CandidateProbe, Unreadable


class Role(IntFlag):
    """The entries of its candidate that a number is computed from."""

    X = 1
    Y = 2
    WIDTH = 4
    HEIGHT = 8
    OBJECTNESS = 16
    CLASSES = 32


# For each role, indices into the flat output: a row for each candidate, a column for each number.
Columns = dict[Role, np.ndarray]

Entries = Mapping[Role, int | slice]

DARKNET_ENTRIES: Entries = {
    Role.X: heads.X,
    Role.Y: heads.Y,
    Role.WIDTH: heads.WIDTH,
    Role.HEIGHT: heads.HEIGHT,
    Role.OBJECTNESS: heads.OBJECTNESS,
    Role.CLASSES: slice(heads.FIRST_CLASS, None),
}


def with_role(columns: Columns, role: Role) -> list[np.ndarray]:
    return list(columns[role].T) if role in columns else []


def resting_row(entries: int) -> np.ndarray:
    """Each box is its anchor, in the middle of its cell. The last class is the best."""
    row = np.zeros(entries, np.float32)
    row[heads.FIRST_CLASS :] = np.linspace(0.1, 0.5, entries - heads.FIRST_CLASS)
    return row


def moved_row(entries: int) -> np.ndarray:
    """Differs from the resting logits in every entry, by amounts that do not cancel in a corner."""
    row = np.empty(entries, np.float32)
    row[: heads.FIRST_CLASS] = 0.71, 0.83, 0.37, 0.43, 1.3
    row[heads.FIRST_CLASS :] = np.linspace(2.9, 1.1, entries - heads.FIRST_CLASS)
    return row


def find_columns(
    probe: CandidateProbe, entries: Entries, resting: np.ndarray, moved: np.ndarray
) -> Columns:
    """`resting` and `moved` are two rows of logits, which differ in every entry."""
    changes = _Changes(probe, resting, moved)
    roles = changes.roles(entries)
    owners = changes.owners(slice(None))
    class_owners = probe.class_owners
    if probe.shares_classes:  # a score then moves with two candidates, but its objectness with one
        owners = np.where(roles == Role.CLASSES, owners, changes.owners(slice(heads.FIRST_CLASS)))
    columns = {}
    for role in np.flatnonzero(np.bincount(roles)):
        if not role:  # a constant, such as the index in the batch
            continue
        wanted = class_owners if role == Role.CLASSES else np.arange(probe.count)
        by_owner = _by_owner(np.flatnonzero(roles == role), owners, wanted)
        if by_owner is not None:
            columns[Role(int(role))] = by_owner
    return columns


def _by_owner(members: np.ndarray, owners: np.ndarray, wanted: np.ndarray) -> np.ndarray | None:
    """A row of `members` for each of the `wanted` owners, if they all own equally many."""
    found, counts = np.unique(owners[members], return_counts=True)
    if not np.array_equal(found, np.unique(wanted)) or counts.min() != counts.max():
        return None
    rows = members[np.argsort(owners[members], kind="stable")].reshape(len(found), -1)
    return rows[np.searchsorted(found, wanted)]


class _Changes:
    """Which numbers of the output change when some logits do."""

    def __init__(self, probe: CandidateProbe, resting: np.ndarray, moved: np.ndarray) -> None:
        self.probe = probe
        self.resting = np.tile(resting, (probe.count, 1))
        self.moved = moved
        self.at_rest = probe(self.resting)

    def after_moving(self, candidates: np.ndarray | slice, entries: int | slice) -> np.ndarray:
        logits = self.resting.copy()
        logits[candidates, entries] = self.moved[entries]
        return np.asarray(self.probe(logits) != self.at_rest)

    def roles(self, entries: Entries) -> np.ndarray:
        roles = np.zeros(len(self.at_rest), np.uint8)
        for role, own in entries.items():
            changed = self.after_moving(slice(None), own)
            count = np.count_nonzero(changed)
            if count % self.probe.count or (not count and role != Role.CLASSES):
                raise Unreadable("it does not hold one box and its scores for each anchor and cell")
            roles[changed] |= np.uint8(role)
        return roles

    def owners(self, entries: slice) -> np.ndarray:
        """Each number's candidate. A run moves the candidates with one bit of their index set."""
        candidates = np.arange(self.probe.count)
        owners = np.zeros(len(self.at_rest), np.int32)
        for bit in range((self.probe.count - 1).bit_length()):
            changed = self.after_moving(candidates >> bit & 1 == 1, entries)
            owners |= changed.astype(np.int32) << bit
        return owners
