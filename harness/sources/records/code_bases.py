"""The code bases that are known by their keys, and what each does whatever the cfg says.

Where the same keys span several behaviours, each period of a code base has an entry.
docs/code-bases.md is generated from this file.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from enum import Enum

from harness.checkpoint.load import plain_key
from harness.checkpoint.units import natural, numbers
from harness.sources.records.activation_fit import was_applied
from harness.sources.source import Source


class Padding(Enum):
    """How a cfg's convolution is padded. Darknet pads by size // 2 under pad=1."""

    AS_DARKNET = "as darknet does"
    CENTRED_IF_PAD = "by (size − 1) // 2 under `pad=1`"
    CENTRED = "by (size − 1) // 2, even under `pad=0`"


class LoneClass(Enum):
    """What becomes of the class output of a model with one class."""

    TRAINED = "trained"
    UNTRAINED = "not trained, yet used"  # darknet then computes the same scores
    IGNORED = "ignored"  # a box is scored by objectness alone


@dataclass(frozen=True)
class CfgReader:
    """How a code base builds its model from a cfg."""

    activations: frozenset[str]  # that it applies to a convolution. It takes others as linear.
    kinds: frozenset[str]  # of layers without weights that it computes as darknet does
    padding: Padding
    shortcut_activations: frozenset[str] = frozenset()
    centres_pools: bool = True  # by (size − 1) // 2, and with zeros at size 2 and stride 1
    takes_first_group: bool = False  # its only way to split a route's channels
    splits_after_joining: bool = False  # darknet splits each of a route's sources


@dataclass(frozen=True)
class CodeBase:
    name: str
    marks: tuple[str, ...]  # patterns, each of which some key has
    period: str = ""
    lacks: tuple[str, ...] = ()  # patterns that no key has
    entry: str = ""  # what its training checkpoints hold, and those of its look-alikes do not
    eps: float = 1e-5
    v5: bool | None = False  # whether it decodes boxes as YOLOv5 does. None follows the cfg.
    scale: float | None = 1.0  # its scale_x_y. None follows the cfg.
    lone_class: LoneClass = LoneClass.TRAINED
    reader: CfgReader | None = None  # None where the model is written by hand
    activations: dict[str, str] = field(default_factory=dict)  # by a pattern of the kernel's key
    masks: tuple[tuple[int, ...], ...] = ()  # coarsest head first
    anchors: tuple[int, ...] = ()  # where its code spells them out
    anchors_in_cells: bool = False  # the unit of its buffer `anchors`
    letterboxes: bool = False  # it always pads an image to a square, and never stretches it
    usual_size: int = 0  # the side of the images that its training script takes by default
    anchor_free: bool = False  # only its own `forward` shows how it makes boxes
    declares_in_order: bool = False  # its state dict lists the modules as darknet's cfg does

    def __str__(self) -> str:
        return f"{self.name} ({self.period})" if self.period else self.name


def _learning(base: CodeBase, *activations: str) -> CodeBase:
    """A later version, which knows more activations."""
    assert base.reader
    known = base.reader.activations.union(activations)
    return replace(base, reader=replace(base.reader, activations=known))


_LEAKY = frozenset({"leaky"})
_YOLOV3_KINDS = frozenset({"maxpool", "upsample", "route", "shortcut"})
_THREE_MASKS = ((6, 7, 8), (3, 4, 5), (0, 1, 2))

# eriklindernoren/PyTorch-YOLOv3, from which ultralytics/yolov3 began.
_NUMBERED_CONV = r"module_list\.\d+\.conv_\d+\."
_ANCHOR_BUFFER = r"module_list\.\d+\.yolo_\d+\.anchors"
_ERIK_2019 = CodeBase(
    "eriklindernoren/PyTorch-YOLOv3",
    (_NUMBERED_CONV,),
    "April 2019 to February 2021",
    lacks=(_ANCHOR_BUFFER,),
    letterboxes=True,
    reader=CfgReader(_LEAKY, _YOLOV3_KINDS, Padding.CENTRED, splits_after_joining=True),
)
_ERIK_2018 = replace(
    _ERIK_2019,
    period="until April 2019, and ultralytics/yolov3 until August 2019",
    reader=CfgReader(_LEAKY, _YOLOV3_KINDS, Padding.CENTRED_IF_PAD, splits_after_joining=True),
)
_ERIK_2021 = replace(
    _ERIK_2019, period="February to May 2021", marks=(_NUMBERED_CONV, _ANCHOR_BUFFER), lacks=()
)
_ERIK_MISH = replace(
    _learning(_ERIK_2021, "mish"),
    period="May 2021 to February 2023",
    lone_class=LoneClass.UNTRAINED,
)
_ERIK_2023 = replace(
    _learning(_ERIK_MISH, "swish", "logistic"), period="from February 2023", v5=None
)

# The archive branch of ultralytics/yolov3, from which WongKinYiu/PyTorch_YOLOv4 began.
_NAMED_CONV = r"module_list\.\d+\.Conv2d\."
_ARCHIVE_2019 = CodeBase(
    "ultralytics/yolov3's archive",
    (_NAMED_CONV,),
    "August to November 2019",
    letterboxes=True,
    lone_class=LoneClass.IGNORED,
    reader=CfgReader(_LEAKY, _YOLOV3_KINDS, Padding.AS_DARKNET, takes_first_group=True),
)
_ARCHIVE_SWISH = replace(_learning(_ARCHIVE_2019, "swish"), period="November 2019 to March 2020")
_ARCHIVE_2020 = replace(
    _ARCHIVE_SWISH, period="March to April 2020", eps=1e-4, lone_class=LoneClass.UNTRAINED
)
_ARCHIVE_MISH = replace(
    _learning(_ARCHIVE_2020, "mish"),
    period="from April 2020, and WongKinYiu/PyTorch_YOLOv4 until November 2020",
)
_WONG_2020 = CodeBase(
    "WongKinYiu/PyTorch_YOLOv4",
    (_NAMED_CONV,),
    "November 2020 to September 2021",
    entry="best_fitness_p",
    letterboxes=True,
    eps=1e-4,
    v5=True,
    scale=2.0,
    lone_class=LoneClass.UNTRAINED,
    reader=CfgReader(
        frozenset({"leaky", "swish", "mish"}),
        _YOLOV3_KINDS | {"avgpool", "sam", "scale_channels"},
        Padding.AS_DARKNET,
        takes_first_group=True,
    ),
)
_WONG_2021 = replace(_learning(_WONG_2020, "logistic"), period="from September 2021")

# The archive's own converter made such a file, so darknet trained it and the cfg is the truth.
CONVERTED = CodeBase(
    "darknet, converted by ultralytics/yolov3's archive", (_NAMED_CONV,), v5=None, scale=None
)

# YOLOv5 and its relatives, which build a model from a yaml.
_DETECT_ANCHORS = r"\d+\.anchors$"
_DETECT_CONV = r"\d+\.m\.0\.weight"
_IMPLICIT = r"\d+\.i[am]\.0\.implicit"
_YOLOV5 = CodeBase(
    "ultralytics/yolov5 and its relatives",
    (_DETECT_ANCHORS, _DETECT_CONV),
    "from July 2020, with YOLOv5-Lite and ultralytics/yolov3 from v9",
    lacks=(_IMPLICIT,),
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
    marks=(rf"model\.{_DETECT_ANCHORS}", r"model\.\d+\.anchor_grid", r"model\.\d+\.conv\."),
    lacks=(_DETECT_CONV,),
    eps=1e-4,
)
_YOLOV7 = replace(
    _YOLOV5,
    name="WongKinYiu/yolov7",
    period="with implicit layers",
    marks=(_DETECT_ANCHORS, _DETECT_CONV, _IMPLICIT),
    lacks=(),
    lone_class=LoneClass.IGNORED,
)
_YOLOV7_DEPLOYED = replace(
    _YOLOV7,
    period="with its implicit layers folded in",
    marks=(_DETECT_ANCHORS, _DETECT_CONV, r"\d+\.anchor_grid"),
    lacks=(_IMPLICIT,),
)

# Its head has a branch for the boxes and one for the classes, at each stride.
_ULTRALYTICS = CodeBase(
    "ultralytics",
    (r"\d+\.(one2one_)?cv2\.0\.2\.weight", r"\d+\.(one2one_)?cv3\.0\.2\.weight"),
    "YOLOv8 and later, with YOLOv5u and YOLOv3u",
    eps=1e-3,
    v5=None,
    scale=None,
    anchor_free=True,
    letterboxes=True,
    usual_size=640,
)

_BUBBLIIIING_V4 = CodeBase(
    "bubbliiiing/yolov4-pytorch",
    (r"yolo_head1\.", r"make_five_conv1\.", r"backbone\.stages\."),
    activations={r"backbone\.": "mish", "": "leaky"},
    masks=_THREE_MASKS,
)

CODE_BASES = (  # among those with the same keys, the likeliest first
    _ERIK_2023,
    _ERIK_MISH,
    _ERIK_2021,
    _ERIK_2019,
    _ERIK_2018,
    _ARCHIVE_MISH,
    _ARCHIVE_2020,
    _ARCHIVE_SWISH,
    _ARCHIVE_2019,
    _WONG_2021,
    _WONG_2020,
    _YOLOV5,
    _YOLOV5_FIRST,
    _YOLOV7,
    _YOLOV7_DEPLOYED,
    _ULTRALYTICS,
    CodeBase(
        "Tianxiaomo/pytorch-YOLOv4",
        (r"models\.\d+\.conv\d+\.weight", r"models\.\d+\.bn\d+\.weight"),
        "built from a cfg",
        scale=None,
        reader=CfgReader(
            frozenset({"leaky", "relu", "mish", "logistic"}),
            _YOLOV3_KINDS | {"avgpool", "sam", "softmax"},
            Padding.CENTRED_IF_PAD,
            shortcut_activations=frozenset({"leaky", "relu"}),
            centres_pools=False,
        ),
    ),
    CodeBase(
        "Tianxiaomo/pytorch-YOLOv4",
        (r"down1\.conv1\.conv\.0\.", r"ne[ec]k\.conv1\.conv\.0\.", r"head\.conv1\.conv\.0\."),
        "its class Yolov4",
        activations={r"down\d\.": "mish", "": "leaky"},
        anchors=(12, 16, 19, 36, 40, 28, 36, 75, 76, 55, 72, 146, 142, 110, 192, 243, 459, 401),
        masks=_THREE_MASKS,
    ),
    CodeBase(
        "bubbliiiing/yolo3-pytorch",
        (r"last_layer0\.", r"last_layer1_conv\.", r"backbone\.layer1\.ds_conv\."),
        declares_in_order=True,
        activations={"": "leaky"},
        masks=_THREE_MASKS,
    ),
    _BUBBLIIIING_V4,
    replace(
        _BUBBLIIIING_V4,
        period="with another backbone",
        marks=(r"yolo_head1\.", r"make_five_conv1\."),
        lacks=(r"backbone\.stages\.",),
        activations={},
    ),
    CodeBase(
        "bubbliiiing/yolov4-tiny-pytorch",
        (r"yolo_headP5\.", r"yolo_headP4\."),
        activations={r"backbone\.|conv_for_P5\.|upsample\.|yolo_head": "leaky"},
        masks=((3, 4, 5), (1, 2, 3)),
    ),
    CodeBase(
        "bubbliiiing/yolov5-pytorch",
        (r"yolo_head_P3\.", r"conv_for_feat3\."),
        eps=1e-3,
        v5=True,
        scale=2.0,
        activations={"": "swish"},
        masks=_THREE_MASKS,
    ),
    CodeBase(
        "bubbliiiing/yolov7-tiny-pytorch",
        (r"yolo_head_P3\.", r"sppcspc\.", r"rep_conv_1\.conv\."),
        eps=1e-3,
        v5=True,
        scale=2.0,
        activations={"": "leaky"},
        masks=_THREE_MASKS,
    ),
    CodeBase(
        "BobLiu20/YOLOv3_PyTorch",
        (r"embedding0\.conv_out\.", r"embedding1_cbl\.", r"backbone\.layer1\.ds_conv\."),
        declares_in_order=True,
        activations={"": "leaky"},
        masks=_THREE_MASKS,
    ),
    CodeBase(
        "mmdetection's YOLOv3",
        (r"neck\.detect1\.", r"bbox_head\.convs_bridge\.", r"bbox_head\.convs_pred\."),
        activations={r"neck\.|bbox_head\.": "leaky"},
    ),
)


def has_mark(key: str, pattern: str) -> bool:
    """A mark may follow the prefix that a trainer has added."""
    return bool(re.search(rf"(^|\.)({pattern})", key, re.MULTILINE))


def fitting(keys: Collection[str], entries: dict[object, object]) -> list[CodeBase]:
    """The code bases that write these keys, beside these entries at the top of the file."""
    lines = "\n".join(keys)
    found = [
        base
        for base in CODE_BASES
        if all(has_mark(lines, pattern) for pattern in base.marks)
        and not any(has_mark(lines, pattern) for pattern in base.lacks)
    ]
    if signed := [base for base in found if base.entry and base.entry in entries]:
        return signed
    if _is_converted(entries) and has_mark(lines, _NAMED_CONV):
        return [CONVERTED]
    if "epoch" in entries or "best_fitness" in entries:  # as training wrote it, with every entry
        return [base for base in found if not base.entry]
    return found


def _is_converted(entries: dict[object, object]) -> bool:
    epoch = entries.get("epoch")
    return isinstance(epoch, int) and epoch == -1 and entries.get("best_fitness", 0) is None


def recognise(source: Source) -> list[CodeBase]:
    """Every code base that may have trained this source, the likeliest first."""
    keys = list(source.checkpoint.tensors) if source.checkpoint else []
    if source.binding:
        keys += map(plain_key, source.binding.model.module.state_dict())
    found = fitting(keys, source.checkpoint.top if source.checkpoint else {})
    used = {layer.options.get("activation") for layer in source.net.weighted}
    for activation in sorted(filter(None, used)):
        found = _narrowed(found, source, activation)
    return found


def _narrowed(bases: list[CodeBase], source: Source, activation: str) -> list[CodeBase]:
    """Where only some versions know an activation, the statistics may show which one it was."""
    knowing = [base for base in bases if base.reader and activation in base.reader.activations]
    others = [base for base in bases if base not in knowing]
    if not knowing or not others:
        return bases
    applied = was_applied(source.net, source.params, activation)
    if applied is None:
        return bases
    return knowing if applied else others


def names(bases: list[CodeBase]) -> str:
    return " or ".join(dict.fromkeys(base.name for base in bases))


def declaring_in_order(source: Source) -> str:
    """The code base that vouches for a mapping by order, if the file still has its order."""
    bases = recognise(source)
    if not source.checkpoint or not bases or not all(base.declares_in_order for base in bases):
        return ""
    mapped = [source.params[index].key for index in sorted(source.params)]
    wanted = set(mapped)
    in_the_file = [key for key in source.checkpoint.tensors if key in wanted]
    if mapped != in_the_file:
        return ""
    # Keys that differ only in their numbers have to count up, or the file was rearranged.
    last: dict[tuple[str, ...], list[int]] = {}
    for key in mapped:
        family = tuple(natural(key)[::2])
        if last.get(family, []) > numbers(key):
            return ""
        last[family] = numbers(key)
    return names(bases)


def possible_epsilons(source: Source) -> tuple[tuple[float, ...], str]:
    """What the code bases that fit the keys use, likeliest first, and their names. Or nothing."""
    bases = recognise(source)
    return tuple(dict.fromkeys(base.eps for base in bases)), names(bases)
