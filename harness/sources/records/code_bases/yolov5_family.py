"""YOLOv5 and its relatives, which build their model from a yaml."""

from dataclasses import replace

from harness.formats.implicit import FIRST_HEAD_KEYS
from harness.sources.records.code_bases.description import (
    CodeBase,
    LoneClass,
)

_DETECT_ANCHORS = r"\d+\.anchors$"
_DETECT_CONV = r"\d+\.m\.0\.weight"
_IMPLICIT = rf"\d+\.{FIRST_HEAD_KEYS}"
_YOLOV5 = CodeBase(
    "ultralytics/yolov5 and its relatives",
    key_patterns=(_DETECT_ANCHORS, _DETECT_CONV),
    period="from July 2020, with YOLOv5-Lite and ultralytics/yolov3 from v9",
    absent_patterns=(_IMPLICIT,),
    eps=1e-3,
    v5=True,
    scale=2.0,
    lone_class=LoneClass.UNTRAINED,
    anchors_in_cells=True,
    letterboxes=True,
    usual_size=640,
)
_YOLOV5_FIRST = replace(
    _YOLOV5,
    period="v1.0, and the u5 previews of WongKinYiu/PyTorch_YOLOv4",
    key_patterns=(rf"model\.{_DETECT_ANCHORS}", r"model\.\d+\.anchor_grid", r"model\.\d+\.conv\."),
    absent_patterns=(_DETECT_CONV,),
    eps=1e-4,
)
_YOLOV7 = replace(
    _YOLOV5,
    name="WongKinYiu/yolov7",
    period="with implicit layers",
    key_patterns=(_DETECT_ANCHORS, _DETECT_CONV, _IMPLICIT),
    absent_patterns=(),
    lone_class=LoneClass.IGNORED,
)
_YOLOV7_DEPLOYED = replace(
    _YOLOV7,
    period="with a plain Detect, or with its implicit layers folded in",
    key_patterns=(_DETECT_ANCHORS, _DETECT_CONV, r"\d+\.anchor_grid"),
    absent_patterns=(_IMPLICIT,),
)

# Its head has a branch for the boxes and one for the classes, at each stride.
_ULTRALYTICS = CodeBase(
    "ultralytics",
    key_patterns=(r"\d+\.(one2one_)?cv2\.0\.2\.weight", r"\d+\.(one2one_)?cv3\.0\.2\.weight"),
    period="YOLOv8 and later, with YOLOv5u and YOLOv3u",
    eps=1e-3,
    v5=None,
    scale=None,
    anchor_free=True,
    letterboxes=True,
    usual_size=640,
)

ENTRIES = (_YOLOV5, _YOLOV5_FIRST, _YOLOV7, _YOLOV7_DEPLOYED, _ULTRALYTICS)
