"""Tell YOLOv7 with a plain Detect from YOLOv5. They have the same keys and the same first biases.

Neither trains a lone class output. YOLOv7's suppression ignores it, and YOLOv5's multiplies by it.
"""

import re
from pathlib import Path

import torch

from harness.checkpoint.audit import photograph_batch
from harness.checkpoint.unpickle import attributes
from harness.errors import BadInput
from harness.formats.layer import Layer
from harness.formats.network import at_small_size
from harness.reference.module import Darknet
from harness.sources.records.code_bases import has_pattern
from harness.sources.records.pickled import class_name, own_modules, settings
from harness.sources.request import SourceRequest
from harness.sources.source import Source

_SUPPRESSION_FILE = "utils/general.py"  # where both have non_max_suppression
_TAKES_OBJECTNESS = re.compile(r"^\s*x\[:, *5:\] *= *x\[:, *4:5\]", re.MULTILINE)
_MULTIPLIES = re.compile(r"^\s*x\[:, *5:\] *\*= *x\[:, *4:5\]", re.MULTILINE)
# From each one's models/common.py and models/yolo.py, and in none of the other's configurations.
_YOLOV5_CLASSES = {"DetectionModel", "C3", "BottleneckCSP", "Focus"}
_YOLOV7_CLASSES = {"SPPCSPC", "SP", "DownC", "RepConv"}
_FOCUS_KEY = r"0\.conv\.conv\.weight"  # YOLOv5 began with Focus while it saved `anchor_grid`
_BEST_CANDIDATES = 10  # of each head, by objectness. They stand for the boxes that are reported
# The first bias of both, 4.09, takes 1.6% off a score. Up to three times that is only noted.
_MATERIAL_LOSS = 0.05


def was_yolov7(source: Source, heads: list[Layer], request: SourceRequest) -> bool:
    """Whether YOLOv7 trained the model. Raises BadInput if nothing tells, and it matters."""
    told = scores_by_objectness(source, request)
    if told is not None:
        return told
    loss = _score_loss(source, heads)
    doubt = (
        "Nothing shows whether YOLOv5 or YOLOv7 trained this model. YOLOv5 multiplies by a lone "
        f"class output, and YOLOv7 ignores it, which changes these scores by up to {loss:.1%}."
    )
    if loss > _MATERIAL_LOSS and not request.trust_cfg:
        raise BadInput(
            f"{heads[0].place()}: {doubt} Pass the checkpoint as training wrote it, or that code's "
            "own model as --model. If it was YOLOv5, confirm that with --trust-cfg."
        )
    source.notes.append(f"{doubt} The output is kept, as for YOLOv5.")
    return False


def scores_by_objectness(source: Source, request: SourceRequest) -> bool | None:
    """Return what the folder of --code says, or else the model's modules, or None."""
    file = Path(request.code or "") / _SUPPRESSION_FILE
    if request.code is not None and file.is_file():
        code = file.read_text("utf-8", "replace")
        if _TAKES_OBJECTNESS.search(code):
            return True
        if _MULTIPLIES.search(code) and "nc == 1" not in code:
            return False
    return _built_by_yolov7(source)


def _built_by_yolov7(source: Source) -> bool | None:
    """Go by the strongest sign first, since people copy blocks from one code base to the other."""
    own = own_modules(source)
    pickled = source.checkpoint.modules if source.checkpoint else {}
    modules = [*pickled.values(), *own.values()]
    states = [settings(module) for module in modules]
    # YOLOv7's Model always has `traced`, and its hyperparameters always have `paste_in`.
    if any("traced" in state or "paste_in" in attributes(state.get("hyp")) for state in states):
        return True
    classes = set(map(class_name, modules))
    keys = "\n".join(params.key for params in source.params.values())
    if classes & _YOLOV5_CLASSES or has_pattern(keys, _FOCUS_KEY):
        return False
    if classes & _YOLOV7_CLASSES:
        return True
    is_built_from_yaml = any("yaml" in state for state in states)
    return False if is_built_from_yaml else None


@torch.no_grad()
def _score_loss(source: Source, heads: list[Layer]) -> float:
    """Return the largest share that the class output takes off a good box's score."""
    net = at_small_size(source.net)
    by_feeder = {head.input_indices[0]: head for head in heads}
    photographs = torch.tensor(photograph_batch(net.shape))
    losses = []
    for layer, output in Darknet(net, source.params).eval().outputs(photographs):
        if head := by_feeder.get(layer.index):
            chances = output if layer["activation"] == "logistic" else output.sigmoid()
            by_entry = chances.unflatten(1, (len(head["mask"]), -1)).movedim(2, 0).flatten(1)
            *_, objectness, lone_class = by_entry
            best = objectness.argsort(descending=True)[:_BEST_CANDIDATES]
            losses.append(1 - float(lone_class[best].min()))
    return max(losses)
