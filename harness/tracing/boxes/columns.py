"""Sort the numbers of an output into columns, each with one number for every candidate.

A number belongs to the candidate, and to the entries, whose logits change it. So the shapes and
the order of the output's tensors and rows do not matter.
"""

from enum import IntFlag

import numpy as np

from harness.tracing import heads
from harness.tracing.boxes.probe import CandidateProbe, Unreadable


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

_ENTRIES: dict[Role, int | slice] = {
    Role.X: heads.X,
    Role.Y: heads.Y,
    Role.WIDTH: heads.WIDTH,
    Role.HEIGHT: heads.HEIGHT,
    Role.OBJECTNESS: heads.OBJECTNESS,
    Role.CLASSES: slice(heads.FIRST_CLASS, None),
}


def with_role(columns: Columns, role: Role) -> list[np.ndarray]:
    return list(columns[role].T) if role in columns else []


def resting_logits(probe: CandidateProbe) -> np.ndarray:
    """Each box is its anchor, in the middle of its cell. The last class is the best."""
    row = np.zeros(probe.entries, np.float32)
    row[heads.FIRST_CLASS :] = np.linspace(0.1, 0.5, probe.entries - heads.FIRST_CLASS)
    return np.tile(row, (probe.count, 1))


def _moved_row(entries: int) -> np.ndarray:
    """Differs from the resting logits in every entry, by amounts that do not cancel in a corner."""
    row = np.empty(entries, np.float32)
    row[: heads.FIRST_CLASS] = 0.71, 0.83, 0.37, 0.43, 1.3
    row[heads.FIRST_CLASS :] = np.linspace(2.9, 1.1, entries - heads.FIRST_CLASS)
    return row


def find_columns(probe: CandidateProbe, at_rest: np.ndarray) -> Columns:
    """`at_rest` is the output for `resting_logits`."""
    roles = _roles(probe, at_rest)
    owners = _owners(probe, at_rest)
    columns = {}
    for role in np.flatnonzero(np.bincount(roles)):
        if not role:  # a constant, such as the index in the batch
            continue
        members = np.flatnonzero(roles == role)
        counts = np.bincount(owners[members], minlength=probe.count)
        if len(counts) == probe.count and counts.min() == counts.max():
            by_owner = members[np.argsort(owners[members], kind="stable")]
            columns[Role(int(role))] = by_owner.reshape(probe.count, -1)
    return columns


def _roles(probe: CandidateProbe, at_rest: np.ndarray) -> np.ndarray:
    moved = _moved_row(probe.entries)
    roles = np.zeros(len(at_rest), np.uint8)
    for role, entries in _ENTRIES.items():
        logits = resting_logits(probe)
        logits[:, entries] = moved[entries]
        changed = probe(logits) != at_rest
        count = np.count_nonzero(changed)
        if count % probe.count or (not count and role != Role.CLASSES):
            raise Unreadable("it does not hold one box and its scores for each anchor and cell")
        roles[changed] |= np.uint8(role)
    return roles


def _owners(probe: CandidateProbe, at_rest: np.ndarray) -> np.ndarray:
    """Each number's candidate. A run moves the candidates that have one bit of their index set."""
    moved = _moved_row(probe.entries)
    candidates = np.arange(probe.count)
    owners = np.zeros(len(at_rest), np.int32)
    for bit in range((probe.count - 1).bit_length()):
        logits = resting_logits(probe)
        logits[candidates >> bit & 1 == 1] = moved
        changed = probe(logits) != at_rest
        owners |= changed.astype(np.int32) << bit
    return owners
