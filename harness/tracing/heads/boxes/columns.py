"""Sort the numbers of a flat output into columns, each with one number for every candidate.

A number belongs to the candidate, and to the entries, whose logits change it. So the shapes and
the order of the output's tensors and rows do not matter.
"""

from collections.abc import Mapping
from enum import IntFlag

import numpy as np

from harness.formats.head_layout import FIRST_CLASS
from harness.tracing.heads.boxes.errors import Unreadable
from harness.tracing.heads.boxes.probe import CandidateProbe

_ALL = slice(None)


class Role(IntFlag):
    """The entries of its candidate that a number is computed from. A left edge is X | WIDTH."""

    X = 1
    Y = 2
    WIDTH = 4
    HEIGHT = 8
    OBJECTNESS = 16
    CLASSES = 32


# For each role, indices into the flat output: a row for each candidate, a column for each number.
Columns = dict[Role, np.ndarray]

# For each single role, where its entries are in a candidate's row of logits.
RoleEntries = Mapping[Role, int | slice]


def columns_with_role(columns: Columns, role: Role) -> list[np.ndarray]:
    """Return each column that has exactly this role, as its indices into the flat output."""
    return list(columns[role].T) if role in columns else []


def find_columns(
    probe: CandidateProbe, entries: RoleEntries, baseline: np.ndarray, perturbed: np.ndarray
) -> Columns:
    """Find the role and the candidate of every number in the output, and group them by role.

    `baseline` and `perturbed` are two rows of logits for a candidate, which differ in every entry.
    """
    perturbation = _Perturbation(probe, baseline, perturbed)
    roles = perturbation.roles(entries)
    owners = perturbation.owners(_ALL)
    if probe.shares_classes:
        # A score then changes with two candidates: the one that holds its cell's classes, and the
        # one that holds its objectness. It belongs to the second.
        owners_without_classes = perturbation.owners(slice(FIRST_CLASS))
        owners = np.where(roles == Role.CLASSES, owners, owners_without_classes)

    columns = {}
    roles_present = np.flatnonzero(np.bincount(roles))
    for role in roles_present:
        if not role:  # a constant, such as the index in the batch
            continue
        wanted = probe.class_owners if role == Role.CLASSES else np.arange(probe.candidates)
        rows = _rows_by_owner(np.flatnonzero(roles == role), owners, wanted)
        if rows is not None:
            columns[Role(int(role))] = rows
    return columns


def _rows_by_owner(
    indices: np.ndarray, owners: np.ndarray, wanted: np.ndarray
) -> np.ndarray | None:
    """Arrange `indices` into a row for each of the `wanted` owners.

    Returns None unless just those own them, and each owns equally many.
    """
    found, counts = np.unique(owners[indices], return_counts=True)
    if not np.array_equal(found, np.unique(wanted)) or counts.min() != counts.max():
        return None
    by_owner = indices[np.argsort(owners[indices], kind="stable")]
    rows = by_owner.reshape(len(found), -1)
    return rows[np.searchsorted(found, wanted)]


class _Perturbation:
    """Runs in which some logits leave the baseline, to see which numbers of the output follow."""

    def __init__(self, probe: CandidateProbe, baseline: np.ndarray, perturbed: np.ndarray) -> None:
        self.probe = probe
        self.baseline_logits = np.tile(baseline, (probe.candidates, 1))
        self.baseline_output = probe(self.baseline_logits)
        self.perturbed = perturbed

    def changed_by(self, candidates: np.ndarray | slice, entries: int | slice) -> np.ndarray:
        """For each number, whether it changes with these entries of these candidates."""
        logits = self.baseline_logits.copy()
        logits[candidates, entries] = self.perturbed[entries]
        return np.asarray(self.probe(logits) != self.baseline_output)

    def roles(self, entries: RoleEntries) -> np.ndarray:
        """Return each number's role. This takes a run for each single role."""
        roles = np.zeros(len(self.baseline_output), np.uint8)
        for role, own_entries in entries.items():
            changed = self.changed_by(_ALL, own_entries)
            count = np.count_nonzero(changed)
            is_uneven = count % self.probe.candidates != 0
            is_missing = count == 0 and role != Role.CLASSES  # a single class may be ignored
            if is_uneven or is_missing:
                raise Unreadable("it does not hold one box and its scores for each anchor and cell")
            roles[changed] |= np.uint8(role)
        return roles

    def owners(self, entries: slice) -> np.ndarray:
        """Return the index of the candidate whose `entries` change each number.

        Each run perturbs the candidates that have one bit of their index set, and so gives that bit
        of every number's owner. Fifteen runs are enough for 32,768 candidates.
        """
        candidates = np.arange(self.probe.candidates)
        owners = np.zeros(len(self.baseline_output), np.int32)
        for bit in range((self.probe.candidates - 1).bit_length()):
            has_bit = (candidates >> bit) & 1 == 1
            changed = self.changed_by(has_bit, entries)
            owners |= changed.astype(np.int32) << bit
        return owners
