"""Other converters' files, each with one planted mistake, beside the reference."""

import pytest
import torch
from torch import nn

from harness.causes import Cause
from harness.engines.onnx_runtime import OnnxModel
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from harness.formats.weights_match import read_params
from harness.reference.module import Darknet
from harness.verify.compare import TOLERANCE
from harness.verify.onnx_side import OnnxSide
from tests.support.common import cfg_file
from tests.support.networks import ANCHORS, START, head
from tests.support.onnx_files import seeded_weights
from tests.support.seeded import photos

pytestmark = [
    pytest.mark.usefixtures("here"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]
SIDE = 16
CELLS = 8
V3 = f"{START} {head(21)} [yolo] {ANCHORS} scale_x_y=1.05"
V5 = f"{START} {head(21, 'logistic')} [yolo] {ANCHORS} scale_x_y=2 new_coords=1"


class Converter(nn.Module):
    """Decodes in its own way, as another project would."""

    def __init__(self, darknet, mistakes):
        super().__init__()
        self.darknet = darknet
        self.mistakes = mistakes

    def forward(self, x):
        mistakes = self.mistakes
        section = self.darknet.net.heads[0]
        x = x.flip(1) if "bgr" in mistakes else x
        x = x / 255 if "255" in mistakes else x
        first, last, _ = self.darknet.blocks
        logits = last.linear(first(x)).reshape(1, 3, 7, CELLS, CELLS).permute(0, 1, 3, 4, 2)
        y = logits if "no sigmoid" in mistakes else logits.sigmoid()
        y = y.sigmoid() if "two sigmoids" in mistakes else y
        scale = 1 if "no scale" in mistakes else section["scale_x_y"]
        steps = torch.arange(CELLS).float()
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
        centres = (y[..., :2] * scale - (scale - 1) / 2 + grid) / CELLS
        if "exp" in mistakes:
            growth = logits[..., 2:4].sigmoid().exp()
        else:
            growth = (2 * y[..., 2:4]) ** 2 if section["new_coords"] else logits[..., 2:4].exp()
        anchors = torch.tensor(section["anchors"]).reshape(3, 1, 1, 2)
        sizes = growth * (anchors.flip(0) if "masks" in mistakes else anchors) / SIDE
        boxes = torch.cat([centres - sizes / 2, centres + sizes / 2], -1)
        boxes = torch.cat([centres, sizes], -1) if "centres" in mistakes else boxes
        boxes = boxes * SIDE if "pixels" in mistakes else boxes
        scores = y[..., 5:] if "no objectness" in mistakes else y[..., 5:] * y[..., 4:5]
        if "by cell" in mistakes:
            boxes, scores = (each.permute(0, 2, 3, 1, 4) for each in (boxes, scores))
        scores = scores.reshape(1, -1, 2)
        if "one row" in mistakes:
            scores = torch.cat([scores[:, :-1], scores[:, -1:] * 0.9], 1)
        return boxes.reshape(1, -1, 1, 4), scores


def fault_of(body, *mistakes):
    cfg = cfg_file(body, SIDE, SIDE)
    net = read_network(cfg)
    params = read_params(WeightsFile(seeded_weights(cfg)), net)
    image = photos(net.shape, 1)
    converter = Converter(Darknet(net, params), mistakes).eval()
    outputs = ["boxes", "confs"]
    torch.onnx.export(converter, (image,), "theirs.onnx", dynamo=False, output_names=outputs)
    side = OnnxSide(net, params, OnnxModel("theirs.onnx"), TOLERANCE)
    side.run(image, lambda layer, y: None)
    return side.fault


@pytest.mark.parametrize(("body", "mistakes"), [(V3, []), (V5, []), (V5, ["by cell"])])
def test_a_right_file_passes_in_any_order_of_rows(body, mistakes):
    assert fault_of(body, *mistakes) is None


@pytest.mark.parametrize(
    ("body", "mistake", "cause", "words"),
    [
        (
            V5,
            "exp",
            Cause.BOX_DECODING,
            "file takes exp of a size, as if there were no new_coords=1.",
        ),
        (V3, "no scale", Cause.BOX_DECODING, "file ignores scale_x_y."),
        (V3, "no objectness", Cause.BOX_DECODING, "file does not multiply class scores by"),
        (V3, "no sigmoid", Cause.BOX_DECODING, "file leaves out a sigmoid."),
        (V5, "no sigmoid", Cause.BOX_DECODING, "file leaves out a sigmoid."),
        (V3, "two sigmoids", Cause.BOX_DECODING, "file takes a sigmoid too many."),
        (V5, "two sigmoids", Cause.BOX_DECODING, "file takes a sigmoid too many."),
        (V3, "pixels", Cause.BOX_DECODING, "corners in pixels"),
        (V3, "centres", Cause.BOX_DECODING, "has centres and sizes."),
        (V3, "masks", Cause.ANCHORS, "uses 12,14,9,7,4,6."),
        (V3, "bgr", Cause.RGB_BGR, "fed BGR,"),
        (V3, "255", Cause.NORMALISATION, "fed RGB in 0..255"),
        (V3, "one row", Cause.UNKNOWN, "the scores of 1 differ"),
    ],
    ids=lambda value: {V3: "v3", V5: "v5"}.get(value, value[:14]),
)
def test_a_mistake_is_named(body, mistake, cause, words):
    fault = fault_of(body, mistake)
    assert fault.cause == cause
    assert words in fault.message


def test_several_mistakes_are_all_named():
    message = fault_of(V5, "exp", "no scale", "no objectness").message
    assert all(word in message for word in ("exp", "scale_x_y", "objectness"))
