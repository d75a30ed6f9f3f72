"""eriklindernoren/PyTorch-YOLOv3, which builds its model from a cfg."""

from dataclasses import replace

from harness.sources.records.code_bases.description import (
    ONLY_LEAKY,
    YOLOV3_KINDS,
    CfgReader,
    CodeBase,
    LoneClass,
    Padding,
)

_NUMBERED_CONV = r"module_list\.\d+\.conv_\d+\."
_ANCHOR_BUFFER = r"module_list\.\d+\.yolo_\d+\.anchors"
_ERIK_2019 = CodeBase(
    "eriklindernoren/PyTorch-YOLOv3",
    key_patterns=(_NUMBERED_CONV,),
    period="April 2019 to February 2021",
    absent_patterns=(_ANCHOR_BUFFER,),
    letterboxes=True,
    reader=CfgReader(ONLY_LEAKY, YOLOV3_KINDS, Padding.CENTRED, splits_after_joining=True),
)
_ERIK_2018 = replace(
    _ERIK_2019,
    period="until April 2019, and ultralytics/yolov3 until August 2019",
    reader=CfgReader(ONLY_LEAKY, YOLOV3_KINDS, Padding.CENTRED_IF_PAD, splits_after_joining=True),
)
_ERIK_2021 = replace(
    _ERIK_2019,
    period="February to May 2021",
    key_patterns=(_NUMBERED_CONV, _ANCHOR_BUFFER),
    absent_patterns=(),
)
_ERIK_MISH = replace(
    _ERIK_2021.with_activations("mish"),
    period="May 2021 to February 2023",
    lone_class=LoneClass.UNTRAINED,
)
_ERIK_2023 = replace(
    _ERIK_MISH.with_activations("swish", "logistic"), period="from February 2023", v5=None
)

ENTRIES = (_ERIK_2023, _ERIK_MISH, _ERIK_2021, _ERIK_2019, _ERIK_2018)
