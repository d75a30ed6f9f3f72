"""Run only what follows a model's raw heads, with the heads overwritten by values of our choice."""

import numpy as np
import torch
from torch import Tensor

from harness.tracing.heads.boxes.errors import Unreadable
from harness.tracing.heads.branches import JoinedHead, branches_of
from harness.tracing.heads.grids import Grid, ops_after, ops_before
from harness.tracing.recording.model import Model
from harness.tracing.recording.record import Op, Trace, Value, run

# Logits that can be recognised in an output, since no formula maps one onto another. The outer two
# show a clamp. Few are high, so that a model's own suppression has little to do.
_MARKER_LOGITS = torch.tensor([-9.7, -3.1, -2.3, -1.7, -1.3, -0.9, -0.6, 9.3])
_ROWS_VARY = "the number of rows depends on the scores"


class Probe:
    """The part of a model that follows its raw heads, as a function of the heads' values."""

    def __init__(self, model: Model, trace: Trace, heads: list[Value]) -> None:
        self.model = model
        self.heads = heads
        self.image = torch.zeros(trace.image.shape)
        self.skipped = ops_before(heads)  # their results are overwritten, so they need not run
        reached = {op.number for op in ops_after(trace, heads)}
        reached |= {branch.op.number for branch in branches_of(heads)}
        # The positions of outputs that the heads have no part in, such as feature maps.
        self.unrelated = {
            position
            for position, value in enumerate(trace.returned)
            if value and value.op.number not in reached
        }

    def outputs(self, head_values: list[Tensor]) -> list[Tensor]:
        """Return what the model returns if its heads hold these values."""
        by_op = {}
        for head, values in zip(self.heads, head_values, strict=True):
            parts = head.split(values) if isinstance(head, JoinedHead) else [values]
            for branch, part in zip(branches_of([head]), parts, strict=True):
                by_op[branch.op.number] = part

        def overwrite(op: Op, results: list[Tensor]) -> None:
            if op.number in by_op:
                results[0].copy_(by_op[op.number].reshape(results[0].shape))

        return run(self.model, self.image, overwrite, self.skipped)

    def decoded_positions(self) -> list[int]:
        """Return the positions of the outputs that are made from the heads, and are not copies.

        The list is empty for a model that only rearranges its heads, or takes their sigmoid.
        """
        outputs = self.outputs(self._random_markers(seed=0))
        dependent = self._dependent_positions(outputs)
        undecoded = [position for position in dependent if _holds_only_markers(outputs[position])]
        if undecoded == dependent:
            return []
        # An undecoded part of a head, such as its objectness, may belong with the decoded boxes.
        # An undecoded output that holds x as well is a copy of the head, returned beside them.
        with_other_x = self._outputs_with_other_x()
        copies = {
            position
            for position in undecoded
            if not torch.equal(outputs[position], with_other_x[position])
        }
        return [position for position in dependent if position not in copies]

    def _dependent_positions(self, outputs: list[Tensor]) -> list[int]:
        """Return the positions of those `outputs` that change when the heads hold other values."""
        others = self.outputs(self._random_markers(seed=1))
        if [output.shape for output in outputs] != [other.shape for other in others]:
            raise Unreadable(_ROWS_VARY)
        dependent = [
            position
            for position, (output, other) in enumerate(zip(outputs, others, strict=True))
            if position not in self.unrelated and not torch.equal(output, other)
        ]
        if not dependent:
            raise Unreadable("no tensor that it returns follows the heads' values")
        return dependent

    def _outputs_with_other_x(self) -> list[Tensor]:
        """Repeat the run with seed 0, with only the x of each head's first candidate changed."""
        head_values = self._random_markers(seed=0)
        for values in head_values:
            values.view(-1)[0] = 0
        return self.outputs(head_values)

    def _random_markers(self, seed: int) -> list[Tensor]:
        """Return values for each head, drawn from the marker logits."""
        generator = torch.Generator().manual_seed(seed)
        return [
            _MARKER_LOGITS[torch.randint(len(_MARKER_LOGITS), head.shape, generator=generator)]
            for head in self.heads
        ]


def _holds_only_markers(output: Tensor) -> bool:
    """Whether every number is a marker logit or the sigmoid of one, so that none was decoded."""
    allowed = torch.cat([_MARKER_LOGITS, _MARKER_LOGITS.sigmoid()])
    values = torch.from_numpy(np.unique(output.float().numpy()))
    return bool(torch.isclose(values[:, None], allowed).any(1).all())


class CandidateProbe:
    """A probe for one way to divide the heads' channels into anchors and entries.

    It takes a row of logits for each candidate, and returns the *flat output*: the model's outputs
    at `positions`, joined into one array.
    """

    def __init__(self, probe: Probe, positions: list[int], grids: list[Grid], entries: int) -> None:
        self._probe = probe
        self._output_shapes: list[torch.Size] = []  # from the first run
        self.positions = positions
        self.grids = grids
        self.entries = entries
        self.candidates = sum(grid.size for grid in grids)
        height, width = probe.image.shape[2:]
        self.image_size = (width, height)
        head = probe.heads[0]
        self.shares_classes = isinstance(head, JoinedHead) and head.joining.shares_classes

    @property
    def class_owners(self) -> np.ndarray:
        """For each candidate, the one whose class logits it has.

        That is itself, or its cell's first anchor where a cell's anchors share their classes.
        """
        if not self.shares_classes:
            return np.arange(self.candidates)
        by_head = []
        start = 0
        for grid in self.grids:
            first_anchor = start + np.arange(grid.cells)
            by_head.append(np.tile(first_anchor, grid.anchors))
            start += grid.size
        return np.concatenate(by_head)

    def random_logits(self, limit: float) -> np.ndarray:
        """Return a row for each candidate, between −limit and limit, and the same on every call."""
        shape = (self.candidates, self.entries)
        return np.random.default_rng(0).uniform(-limit, limit, shape).astype(np.float32)

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        by_head = torch.from_numpy(logits).split([grid.size for grid in self.grids])
        head_values = [
            rows.view(grid.anchors, grid.cells, self.entries).transpose(1, 2)
            for rows, grid in zip(by_head, self.grids, strict=True)
        ]
        outputs = self._probe.outputs(head_values)
        shapes = [output.shape for output in outputs]
        if not self._output_shapes:
            self._output_shapes = shapes
        if shapes != self._output_shapes:
            raise Unreadable(_ROWS_VARY)
        return flat_output(outputs, self.positions)


def flat_output(outputs: list[Tensor], positions: list[int]) -> np.ndarray:
    """Join the outputs at these positions into one array, so that one index names any number."""
    return torch.cat([outputs[position].float().flatten() for position in positions]).numpy()
