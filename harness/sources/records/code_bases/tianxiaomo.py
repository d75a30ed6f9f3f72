"""Tianxiaomo/pytorch-YOLOv4, which has one model that reads a cfg and one that is written out."""

from harness.sources.records.code_bases.description import (
    YOLOV3_KINDS,
    YOLOV3_MASKS,
    CfgReader,
    CodeBase,
    Padding,
)

ENTRIES = (
    CodeBase(
        "Tianxiaomo/pytorch-YOLOv4",
        key_patterns=(r"models\.\d+\.conv\d+\.weight", r"models\.\d+\.bn\d+\.weight"),
        period="built from a cfg",
        scale=None,
        reader=CfgReader(
            frozenset({"leaky", "relu", "mish", "logistic"}),
            YOLOV3_KINDS | {"avgpool", "sam", "softmax"},
            Padding.CENTRED_IF_PAD,
            shortcut_activations=frozenset({"leaky", "relu"}),
            centres_pools=False,
        ),
    ),
    CodeBase(
        "Tianxiaomo/pytorch-YOLOv4",
        key_patterns=(
            r"down1\.conv1\.conv\.0\.",
            r"ne[ec]k\.conv1\.conv\.0\.",
            r"head\.conv1\.conv\.0\.",
        ),
        period="its class Yolov4",
        activations={r"down\d\.": "mish", "": "leaky"},
        anchors=(12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401),
        masks=YOLOV3_MASKS,
    ),
)
