"""Signs that raw heads come from the YOLOv5 family, which decodes boxes in its own way."""

import math

from torch import Tensor

from harness.tracing.heads.branches import JoinedHead
from harness.tracing.heads.evidence import BoxEvidence
from harness.tracing.heads.grids import ops_before
from harness.tracing.lowering.idioms import simplified
from harness.tracing.recording.record import Value

_YOLOV5_EPS = 1e-3  # YOLOv5 sets this in every batch norm. PyTorch's default is 1e-5.


def yolov5_signs(evidence: BoxEvidence) -> list[str]:
    """Return each sign that the model has, in words for the user."""
    body = [simplified(op) for op in ops_before(evidence.heads)]
    names = {op.name for op in body}
    epsilons = {op.args["eps"] for op in body if "batch_norm" in op.name}
    signs = {
        "SiLU": "silu" in names,
        "a batch-norm epsilon of 0.001": any(math.isclose(eps, _YOLOV5_EPS) for eps in epsilons),
        "a sigmoid on the sizes": any(layout.has_sigmoid.all() for layout in evidence.layouts),
        "separate branches": isinstance(evidence.heads[0], JoinedHead),
        "implicit layers": any(map(_ends_in_implicit_layer, evidence.heads)),
        "anchors beside strides": bool(evidence.declared and evidence.declared.beside_strides),
    }
    return [sign for sign, is_there in signs.items() if is_there]


def _ends_in_implicit_layer(head: Value) -> bool:
    """Whether each channel of the head is multiplied by a learnt number, as in YOLOv7 and YOLOR."""
    by_channel = any(isinstance(arg, Tensor) and arg.numel() > 1 for arg in head.op.args.values())
    return head.op.name == "mul" and by_channel
