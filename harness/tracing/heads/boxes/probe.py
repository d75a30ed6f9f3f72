"""Run only what follows a model's raw heads, on values of our choice."""

import numpy as np
import torch
from torch import Tensor

from harness.tracing.heads.branches import JoinedHead, branches_of
from harness.tracing.heads.grids import Grid, ops_after, ops_before
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Op, Trace, Value, run

# Logits that no formula maps onto each other. The outer two show a clamp. Few are high, so that
# suppression has little to do.
_LEVELS = torch.tensor([-9.7, -3.1, -2.3, -1.7, -1.3, -0.9, -0.6, 9.3])


class Unreadable(Exception):
    """The output is not boxes in a layout that we know. The message says what is amiss."""


class Misordered(Exception):
    """The heads hold something in another order than the output. Takes what, and the fix."""


class Probe:
    def __init__(self, model: Model, trace: Trace, heads: list[Value]) -> None:
        self.model = model
        self.heads = heads
        self.image = torch.zeros(trace.image.shape)
        self.skipped = ops_before(heads)
        reached = {op.number for op in ops_after(trace, heads)}
        reached |= {branch.op.number for branch in branches_of(heads)}
        # Outputs such as feature maps, which the heads have no part in.
        self.unrelated = {
            position
            for position, value in enumerate(trace.returned)
            if value and value.op.number not in reached
        }

    def outputs(self, planted: list[Tensor]) -> list[Tensor]:
        """What the model returns if its heads hold `planted`."""
        by_op = {}
        for head, values in zip(self.heads, planted, strict=True):
            parts = head.split(values) if isinstance(head, JoinedHead) else [values]
            for branch, part in zip(branches_of([head]), parts, strict=True):
                by_op[branch.op.number] = part

        def plant(op: Op, results: list[Tensor]) -> None:
            if op.number in by_op:
                results[0].copy_(by_op[op.number].reshape(results[0].shape))

        return run(self.model, self.image, plant, self.skipped)

    def computed_outputs(self) -> list[int]:
        """The positions of the outputs that are made from the heads, and are not copies of them.

        The list is empty for a model that only rearranges its heads, or takes their sigmoid.
        """
        first = self.outputs(self._levels(seed=0))
        second = self.outputs(self._levels(seed=1))
        if [y.shape for y in first] != [y.shape for y in second]:
            raise Unreadable("the number of rows depends on the scores")
        varying = [
            position
            for position, (a, b) in enumerate(zip(first, second, strict=True))
            if position not in self.unrelated and not torch.equal(a, b)
        ]
        if not varying:
            raise Unreadable("no tensor that it returns follows the heads' values")
        plain = {position for position in varying if _only_levels(first[position])}
        if len(plain) == len(varying):
            return []
        # A plain part of a head, such as its objectness, may belong to the decoded boxes.
        planted = self._levels(seed=0)
        for values in planted:
            values.view(-1)[0] = 0  # the first candidate's x
        moved = self.outputs(planted)
        copies = {
            position for position in plain if not torch.equal(first[position], moved[position])
        }
        return [position for position in varying if position not in copies]

    def _levels(self, seed: int) -> list[Tensor]:
        generator = torch.Generator().manual_seed(seed)
        return [
            _LEVELS[torch.randint(len(_LEVELS), head.shape, generator=generator)]
            for head in self.heads
        ]


def _only_levels(output: Tensor) -> bool:
    allowed = torch.cat([_LEVELS, _LEVELS.sigmoid()])
    values = torch.from_numpy(np.unique(output.float().numpy()))
    return bool(torch.isclose(values[:, None], allowed).any(1).all())


class CandidateProbe:
    """Takes a row of logits for each candidate, and gives the outputs as one flat array."""

    def __init__(self, probe: Probe, positions: list[int], grids: list[Grid], entries: int) -> None:
        self.probe = probe
        self.positions = positions
        self.grids = grids
        self.entries = entries
        self.count = sum(grid.size for grid in grids)
        self.shapes: list[torch.Size] = []
        head = probe.heads[0]
        self.shares_classes = isinstance(head, JoinedHead) and head.joining.shares_classes

    @property
    def class_owners(self) -> np.ndarray:
        """For each candidate, the one whose class logits it has."""
        owners = np.arange(self.count)
        if self.shares_classes:
            ends = np.cumsum([grid.size for grid in self.grids])
            for own, grid in zip(np.split(owners, ends[:-1]), self.grids, strict=True):
                by_anchor = own.reshape(grid.anchors, -1)
                by_anchor[1:] = by_anchor[0]
        return owners

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        by_head = torch.from_numpy(logits).split([grid.size for grid in self.grids])
        planted = [
            rows.view(grid.anchors, -1, self.entries).transpose(1, 2)
            for rows, grid in zip(by_head, self.grids, strict=True)
        ]
        outputs = self.probe.outputs(planted)
        shapes = [output.shape for output in outputs]
        self.shapes = self.shapes or shapes
        if shapes != self.shapes:
            raise Unreadable("the number of rows depends on the scores")
        return flattened(outputs, self.positions)


def flattened(outputs: list[Tensor], positions: list[int]) -> np.ndarray:
    return torch.cat([outputs[position].float().flatten() for position in positions]).numpy()
