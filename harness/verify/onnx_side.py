"""An ONNX file as one side of a check.

The file shows no layers, so the reference module supplies those. The engine gets the file's own
outputs to agree with. It reports no box below the threshold, so the reference judges every row.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.causes import Cause, Difference
from harness.detection.detections import Candidates, joined
from harness.detection.heads import decode
from harness.engines.onnx_runtime import OnnxModel
from harness.errors import BadInput
from harness.formats import onnx_layout as layout
from harness.formats.layer import Layer, dims
from harness.formats.network import Network
from harness.formats.params import Params
from harness.onnx_writer import plain_outputs
from harness.verify.boxes import BOX_SLACK, MOST_SLACK, slack_for
from harness.verify.compare import layer_error
from harness.verify.decoding_faults import CONVERT_AGAIN, decoding_fault
from harness.verify.rows import PARTS, RowUnits, in_order_of
from harness.verify.sides import CfgSide, Emit, Side

Outputs = dict[int, Tensor]  # by layer
# What a file may expect in place of RGB in 0..1, and how to feed it that.
_OTHER_INPUTS: tuple[tuple[Cause, str, Callable[[np.ndarray], np.ndarray]], ...] = (
    (Cause.RGB_BGR, "BGR", lambda x: x[:, ::-1]),
    (Cause.NORMALISATION, "RGB in 0..255", lambda x: x * 255),
    (Cause.NORMALISATION, "BGR in 0..255", lambda x: x[:, ::-1] * 255),
    (Cause.NORMALISATION, "RGB in -1..1", lambda x: x * 2 - 1),
)


class OnnxSide(Side):
    """Gives the engine the file's outputs, and compares those with the reference itself."""

    def __init__(
        self, net: Network, params: Mapping[int, Params], model: OnnxModel, tolerance: float
    ) -> None:
        super().__init__(net)
        self.reference = CfgSide(net, params)
        self.model = model
        self.tolerance = tolerance
        # For each image so far, the smallest tolerance at which the file equals the reference.
        self.errors: list[float] = []
        self.fault: Difference | None = None  # on the first image where it does not
        self._gives_boxes = bool(net.heads) and model.is_detector
        self._plain = {} if self._gives_boxes else _plain_names(net, model)
        self._ends = {layer.index for layer in (*net.heads, *plain_outputs(net).values())}

    def run(self, x: Tensor, emit: Emit) -> Candidates | None:
        """Emit every layer for one image, and record how far the file is from the reference."""
        image = x.numpy()
        own = self._plain_outputs(image)
        ends: Outputs = {}

        def pass_on(layer: Layer, y: Tensor) -> None:
            if layer.index in self._ends:
                ends[layer.index] = y
            emit(layer, own.get(layer.index, y))

        self.reference.run(x, pass_on)
        boxes = self._boxes(image, ends) if self._gives_boxes else None
        self.errors.append(self._error(boxes or own, ends))
        if self.errors[-1] > self.tolerance and not self.fault:
            self.fault = self._explain(image, boxes or own, ends)
        return boxes

    def _plain_outputs(self, image: np.ndarray) -> Outputs:
        """Run a file that gives layers' outputs and no boxes. Empty for a detector's."""
        found = self.model.run_one(image) if self._plain else {}
        outputs = {}
        for name, layer in self._plain.items():
            if found[name].size != math.prod(layer.shape):
                raise BadInput(
                    f"{self.model.path}: expected {dims(layer.shape)} values in {name}, as from "
                    f"{layer.place()}, found {dims(found[name].shape)}. Pass the model's own cfg."
                )
            outputs[layer.index] = torch.from_numpy(found[name]).reshape(1, *layer.shape)
        return outputs

    def _expected_boxes(self, ends: Outputs) -> Candidates:
        heads = self.net.heads
        return joined([decode(head, ends[head.index].numpy(), self.net.shape) for head in heads])

    def _boxes(self, image: np.ndarray, ends: Outputs) -> Candidates:
        """Run a detector's file. Its rows come in our order, if they are right."""
        found = self.model.candidates(image)
        if self._error(found, ends) <= self.tolerance:
            return found
        reordered = in_order_of(self._expected_boxes(ends), found)
        return min(found, reordered, key=lambda rows: self._error(rows, ends))

    def _error(self, found: Candidates | Outputs, ends: Outputs) -> float:
        """Return the smallest tolerance at which the file's output equals the reference's."""
        if not isinstance(found, Candidates):
            return max(layer_error(ends[index], y.numpy()) for index, y in found.items())
        worst = RowUnits.of(self.net, self.net.heads).worst(self._expected_boxes(ends), found)
        return worst / BOX_SLACK if worst <= MOST_SLACK else math.inf

    def _explain(self, image: np.ndarray, found: Candidates | Outputs, ends: Outputs) -> Difference:
        """Name the cause: another input, other boxes, or none that we know."""
        if fault := self._input_fault(image, ends):
            return fault
        if isinstance(found, Candidates):
            return self._box_fault(found, ends)
        errors = {index: layer_error(ends[index], y.numpy()) for index, y in found.items()}
        layer = self.net.layers[max(errors, key=errors.__getitem__)]
        what = f"is off by {errors[layer.index]:.2g} of the range of {layer}"
        return _unknown(f"The ONNX file's output {what}")

    def _input_fault(self, image: np.ndarray, ends: Outputs) -> Difference | None:
        """See whether the file agrees when it is fed in another way."""
        for cause, wanted, change in _OTHER_INPUTS:
            other = change(image).copy()
            found = self._boxes(other, ends) if self._gives_boxes else self._plain_outputs(other)
            if self._error(found, ends) <= self.tolerance:
                message = f"The ONNX file agrees only if it is fed {wanted}, and not RGB in 0..1."
                return Difference(cause, None, message, f"Feed it that. Or: {CONVERT_AGAIN}")
        return None

    def _box_fault(self, found: Candidates, ends: Outputs) -> Difference:
        """See whether the boxes have another count or form, or a known mistake in them."""
        net = self.net
        expected = self._expected_boxes(ends)
        if expected.scores.shape != found.scores.shape:
            message = (
                f"Expected {dims(expected.scores.shape)} rows and classes in {layout.CONFS}, as "
                f"{net.file} gives, found {dims(found.scores.shape)}."
            )
            fix = f"Check that the cfg is this model's own. If it is: {CONVERT_AGAIN}"
            return Difference(Cause.BOX_DECODING, None, message, fix)
        for form, boxes in _other_forms(found.boxes, net).items():
            if self._error(replace(found, boxes=boxes), ends) <= self.tolerance:
                message = f"Expected boxes as corners in 0..1, and the ONNX file has {form}."
                return Difference(Cause.BOX_DECODING, None, message, CONVERT_AGAIN)
        slack = slack_for(self.tolerance)
        inputs = {head.index: ends[head.input_indices[0]] for head in net.heads}
        if fault := decoding_fault(net, inputs, found, slack):
            return fault
        errors = RowUnits.of(net, net.heads).errors(expected, found)
        counts = [f"the {part} of {np.sum(errors[part] > slack):,}" for part in PARTS]
        return _unknown(f"Of the ONNX file's {len(found.boxes):,} rows, {', '.join(counts)} differ")


def _unknown(evidence: str) -> Difference:
    fix = (
        "Check that it was made from these weights. If it holds half-precision or quantised "
        "numbers, raise --tolerance."
    )
    return Difference(Cause.UNKNOWN, None, f"{evidence}, and no known cause fits.", fix)


def _other_forms(boxes: np.ndarray, net: Network) -> dict[str, np.ndarray]:
    """What `boxes`, which were read as corners in 0..1, would be in each other form."""
    _, height, width = net.shape
    pixels = (width, height, width, height)
    centres, sizes = np.split(boxes, 2, axis=1)
    as_written = np.hstack([centres - sizes / 2, centres + sizes / 2])
    return {
        "corners in pixels": boxes / pixels,
        "centres and sizes": as_written,
        "centres and sizes in pixels": as_written / pixels,
    }


def _plain_names(net: Network, model: OnnxModel) -> dict[str, Layer]:
    """The layer that each output stands for. A lone output may have any name."""
    wanted = plain_outputs(net)
    if set(wanted) == set(model.output_names):
        return wanted
    if len(model.output_names) == len(wanted) == 1 and not net.heads:
        return {model.output_names[0]: net.output}
    expected = [layout.BOXES, layout.CONFS] if net.heads else list(wanted)
    raise BadInput(
        f"{model.path}: expected the outputs {', '.join(expected)}, found "
        f"{', '.join(model.output_names)}. Only that layout can be checked. {CONVERT_AGAIN}"
    )
