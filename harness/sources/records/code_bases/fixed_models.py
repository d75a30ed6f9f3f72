"""Code bases whose layers, activations and masks are written out in Python."""

from dataclasses import replace

from harness.sources.records.code_bases.description import (
    YOLOV3_MASKS,
    CodeBase,
)

_BUBBLIIIING_V4 = CodeBase(
    "bubbliiiing/yolov4-pytorch",
    key_patterns=(r"yolo_head1\.", r"make_five_conv1\.", r"backbone\.stages\."),
    activations={r"backbone\.": "mish", "": "leaky"},
    masks=YOLOV3_MASKS,
)

ENTRIES = (
    CodeBase(
        "bubbliiiing/yolo3-pytorch",
        key_patterns=(r"last_layer0\.", r"last_layer1_conv\.", r"backbone\.layer1\.ds_conv\."),
        declares_in_order=True,
        activations={"": "leaky"},
        masks=YOLOV3_MASKS,
    ),
    _BUBBLIIIING_V4,
    replace(
        _BUBBLIIIING_V4,
        period="with another backbone",
        key_patterns=(r"yolo_head1\.", r"make_five_conv1\."),
        absent_patterns=(r"backbone\.stages\.",),
        activations={},
    ),
    CodeBase(
        "bubbliiiing/yolov4-tiny-pytorch",
        key_patterns=(r"yolo_headP5\.", r"yolo_headP4\."),
        activations={r"backbone\.|conv_for_P5\.|upsample\.|yolo_head": "leaky"},
        masks=((3, 4, 5), (1, 2, 3)),
    ),
    CodeBase(
        "bubbliiiing/yolov5-pytorch",
        key_patterns=(r"yolo_head_P3\.", r"conv_for_feat3\."),
        eps=1e-3,
        v5=True,
        scale=2.0,
        activations={"": "swish"},
        masks=YOLOV3_MASKS,
    ),
    CodeBase(
        "bubbliiiing/yolov7-tiny-pytorch",
        key_patterns=(r"yolo_head_P3\.", r"sppcspc\.", r"rep_conv_1\.conv\."),
        eps=1e-3,
        v5=True,
        scale=2.0,
        activations={"": "leaky"},
        masks=YOLOV3_MASKS,
    ),
    CodeBase(
        "BobLiu20/YOLOv3_PyTorch",
        key_patterns=(
            r"embedding0\.conv_out\.",
            r"embedding1_cbl\.",
            r"backbone\.layer1\.ds_conv\.",
        ),
        declares_in_order=True,
        activations={"": "leaky"},
        masks=YOLOV3_MASKS,
    ),
    CodeBase(
        "mmdetection's YOLOv3",
        key_patterns=(r"neck\.detect1\.", r"bbox_head\.convs_bridge\.", r"bbox_head\.convs_pred\."),
        activations={r"neck\.|bbox_head\.": "leaky"},
    ),
)
