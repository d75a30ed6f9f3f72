"""The archive branch of ultralytics/yolov3, and WongKinYiu/PyTorch_YOLOv4, which began from it.

Both build their model from a cfg.
"""

from dataclasses import replace

from harness.sources.records.code_bases.description import (
    ONLY_LEAKY,
    YOLOV3_KINDS,
    CfgReader,
    CodeBase,
    LoneClass,
    Padding,
)

NAMED_CONV = r"module_list\.\d+\.Conv2d\."
_ARCHIVE_2019 = CodeBase(
    "ultralytics/yolov3's archive",
    key_patterns=(NAMED_CONV,),
    period="August to November 2019",
    letterboxes=True,
    lone_class=LoneClass.IGNORED,
    reader=CfgReader(ONLY_LEAKY, YOLOV3_KINDS, Padding.AS_DARKNET, takes_first_group=True),
)
_ARCHIVE_SWISH = replace(
    _ARCHIVE_2019.with_activations("swish"), period="November 2019 to March 2020"
)
_ARCHIVE_2020 = replace(
    _ARCHIVE_SWISH, period="March to April 2020", eps=1e-4, lone_class=LoneClass.UNTRAINED
)
_ARCHIVE_MISH = replace(
    _ARCHIVE_2020.with_activations("mish"),
    period="from April 2020, and WongKinYiu/PyTorch_YOLOv4 until November 2020",
)
_WONG_2020 = CodeBase(
    "WongKinYiu/PyTorch_YOLOv4",
    key_patterns=(NAMED_CONV,),
    period="November 2020 to September 2021",
    telltale_entry="best_fitness_p",
    letterboxes=True,
    eps=1e-4,
    v5=True,
    scale=2.0,
    lone_class=LoneClass.UNTRAINED,
    reader=CfgReader(
        frozenset({"leaky", "swish", "mish"}),
        YOLOV3_KINDS | {"avgpool", "sam", "scale_channels"},
        Padding.AS_DARKNET,
        takes_first_group=True,
    ),
)
_WONG_2021 = replace(_WONG_2020.with_activations("logistic"), period="from September 2021")

# The archive's own converter made such a file, so darknet trained it and the cfg is the truth.
CONVERTED = CodeBase(
    "darknet, whose weights ultralytics/yolov3's archive converted",
    key_patterns=(NAMED_CONV,),
    v5=None,
    scale=None,
)

ENTRIES = (_ARCHIVE_MISH, _ARCHIVE_2020, _ARCHIVE_SWISH, _ARCHIVE_2019, _WONG_2021, _WONG_2020)
