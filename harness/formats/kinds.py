"""Every layer kind: its keys, their defaults, and the forks that honour them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness.formats import shapes
from harness.formats.head_layout import BOX_ENTRIES
from harness.formats.layer import Layer, Shape

# The forks' names, abbreviated for the tables below.
P = "pjreddie"
A = "alexeyab"
H = "hank"
CV = "opencv"
Forks = tuple[str, ...]
ALL: Forks = (P, A, H, CV)
DARKNETS: Forks = (P, A, H)
NEWER: Forks = (A, H, CV)
NONE: Forks = ()  # changes the result in a way that the harness does not model

# The forks that compute each activation.
ACTIVATIONS: dict[str, Forks] = {
    **dict.fromkeys(("linear", "logistic", "relu", "leaky", "tanh"), ALL),
    **dict.fromkeys(("relie", "loggy", "ramp", "elu", "selu", "hardtan", "lhtan"), DARKNETS),
    **dict.fromkeys(("plse", "stair"), DARKNETS),
    **dict.fromkeys(("swish", "mish"), NEWER),
    **dict.fromkeys(("gelu", "hard_mish", "revleaky", "normalize_channels"), (A, H)),
    **dict.fromkeys(("normalize_channels_softmax", "normalize_channels_softmax_maxval"), (A, H)),
    "relu6": (H,),  # AlexeyAB's CPU code returns 0 for every input
}


@dataclass(frozen=True)
class Key:
    """One key of a section: its default, and the values that it may have."""

    default: Any
    forks: Forks = ALL  # those that honour a value other than the default
    type: Any = int  # int, float, str, or a list of int or float
    least: int | None = 0  # the lowest value, or None if there is no bound
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Kind:
    """One kind of section, such as [convolutional]."""

    shape: Callable[[Layer], Shape]
    forks: Forks  # those that run it
    keys: dict[str, Key] = field(default_factory=dict)
    alias: str = ""  # a second name for the section, such as "conv"


def _count(default: int | None, forks: Forks = ALL) -> Key:
    """Return a key for a whole number from 1."""
    return Key(default, forks, least=1)


def _real(default: float, forks: Forks = ALL) -> Key:
    """Return a key for any real number."""
    return Key(default, forks, float, None)


def _choice(*choices: str, forks: Forks = ALL) -> Key:
    """Return a key for one of several words. The first is the default."""
    return Key(choices[0], forks, str, choices=choices)


def _activation(default: str) -> dict[str, Key]:
    return {"activation": Key(default, ALL, str, choices=tuple(ACTIVATIONS))}


def _unmodelled(*names: str) -> dict[str, Key]:
    """Return keys that are refused unless they are 0, since we do not compute their effect."""
    return dict.fromkeys(names, Key(0, NONE))


_LAYERS = Key((), ALL, list[int], None)
_LOADING = _unmodelled("dontload", "dontloadscales", "numload")
_WINDOW = {"stride": _count(1), "stride_x": _count(None, (A, H)), "stride_y": _count(None, (A, H))}
_POOL = {**_WINDOW, "size": _count(None), "padding": Key(None)}
_ANCHORED = {"classes": _count(20), "num": _count(1), "anchors": Key((), ALL, list[float])}
_YOLO = {
    **_ANCHORED,
    "mask": Key((), ALL, list[int]),
    "scale_x_y": _real(1.0, NEWER),
    # These two choose how boxes are suppressed. A fork without them gets a note, not a refusal.
    "nms_kind": _choice("default", "greedynms", "diounms", "cornersnms"),
    "beta_nms": _real(0.6),
}

# The keys of [net] that affect inference.
NET = {
    **dict.fromkeys(("channels", "height", "width"), _count(None)),
    "letter_box": Key(0, (A, H)),
}

KINDS: dict[str, Kind] = {
    "convolutional": Kind(
        shapes.convolutional,
        ALL,
        {
            "batch_normalize": Key(0),
            "filters": _count(1),
            "size": _count(1),
            **_WINDOW,
            "pad": Key(0),
            "padding": Key(0),
            "groups": _count(1),
            "dilation": _count(1, (A, H)),
            "share_index": Key(None, (A, H), least=None),
            **_activation("logistic"),
            **_unmodelled("binary", "xnor", "flipped", "antialiasing", "coordconv", "cbn"),
            **_unmodelled("sway", "rotate", "stretch", "stretch_sway"),
            **_LOADING,
        },
        "conv",
    ),
    "connected": Kind(
        shapes.connected,
        ALL,
        {"output": _count(1), "batch_normalize": Key(0), **_activation("logistic"), **_LOADING},
        "conn",
    ),
    # The original stores no beta for this layer, and crashes on it without a GPU.
    "batchnorm": Kind(shapes.batchnorm, (A,), _LOADING),
    "local": Kind(
        shapes.local,
        (P, A),
        {"filters": _count(1), "size": _count(1), "stride": _count(1), "pad": Key(0)}
        | _activation("logistic")
        | _LOADING,
    ),
    "maxpool": Kind(shapes.pool, ALL, _POOL | _unmodelled("maxpool_depth", "antialiasing"), "max"),
    "local_avgpool": Kind(shapes.pool, (A, H), _POOL, "local_avg"),
    "avgpool": Kind(shapes.avgpool, ALL, alias="avg"),
    "route": Kind(
        shapes.route,
        ALL,
        {"layers": _LAYERS, "groups": _count(1, NEWER), "group_id": Key(0, NEWER)},
    ),
    "shortcut": Kind(
        shapes.shortcut,
        ALL,
        {
            "from": _LAYERS,
            **_activation("linear"),
            "alpha": _real(1.0, (P,)),
            "beta": _real(1.0, (P,)),
            "weights_type": _choice("none", "per_feature", "per_channel", forks=(A, H)),
            "weights_normalization": _choice("none", "relu", "softmax", forks=(A, H)),
            **_LOADING,
        },
    ),
    "scale_channels": Kind(
        shapes.product,
        NEWER,
        {"from": _LAYERS, "scale_wh": Key(0, (A, H)), **_activation("linear")},
    ),
    "sam": Kind(shapes.product, NEWER, {"from": _LAYERS, **_activation("linear")}),
    "upsample": Kind(shapes.upsample, ALL, {"stride": _count(2), "scale": _real(1.0, DARKNETS)}),
    "reorg": Kind(
        shapes.reorg,
        (P, A, CV),
        {"stride": _count(1), "reverse": Key(0, (P, A)), "extra": Key(0, (P,))}
        | _unmodelled("flatten"),
    ),
    "reorg3d": Kind(shapes.reorg, (A, H), {"stride": _count(1), **_unmodelled("reverse")}),
    "crop": Kind(
        shapes.crop,
        (P, A, CV),
        {"crop_height": _count(1), "crop_width": _count(1), "noadjust": Key(0)},
    ),
    "dropout": Kind(shapes.same, ALL),
    "activation": Kind(shapes.same, (P, A), _activation("linear")),
    "logistic": Kind(shapes.same, (P,)),
    "l2norm": Kind(shapes.same, (P,)),
    "normalization": Kind(
        shapes.same,
        (P, A),
        {"size": _count(5), "alpha": _real(1e-4), "beta": _real(0.75), "kappa": _real(1.0)},
        "lrn",
    ),
    "softmax": Kind(
        shapes.softmax,
        ALL,
        {
            "groups": _count(1, DARKNETS),
            "temperature": _real(1.0, DARKNETS),
            "tree": Key("", DARKNETS, str),
            **_unmodelled("spatial"),
        },
        "soft",
    ),
    "cost": Kind(shapes.same, ALL),
    "yolo": Kind(shapes.anchored, ALL, _YOLO | {"new_coords": Key(0, NEWER)}),
    # hank-ai's darknet runs the next two, but then reports no boxes for them.
    "Gaussian_yolo": Kind(
        shapes.anchored,
        (A,),
        _YOLO | {"yolo_point": _choice("center", "left_top", "right_bottom", forks=NONE)},
    ),
    "region": Kind(
        shapes.anchored,
        (P, A, CV),
        {
            **_ANCHORED,
            "softmax": Key(0),
            "coords": Key(BOX_ENTRIES, NONE),
            "tree": Key("", NONE, str),
        }
        | _unmodelled("background", "classfix"),
    ),
    "detection": Kind(
        shapes.detection,
        (P, A),
        {"classes": _count(1), "num": _count(1), "side": _count(7), "coords": _count(1)}
        | dict.fromkeys(("rescore", "softmax", "sqrt"), Key(0)),
    ),
}

_REMOVE = "Remove the section, and renumber the routes and shortcuts that count past it"
# Kinds that some darknet has, each with the reason why we refuse it.
REFUSED = {
    **dict.fromkeys(
        ("rnn", "gru", "lstm", "crnn", "conv_lstm", "history"),
        "recurrent layers keep state between images, and only feed-forward networks are supported",
    ),
    **dict.fromkeys(
        ("deconvolutional", "deconv"), "the only darknet that has it crashes on loading its weights"
    ),
    "iseg": f"darknet reads the training labels in this layer, even at inference. {_REMOVE}",
    "contrastive": f"the harness does not compute this training loss. {_REMOVE}",
    **dict.fromkeys(
        ("empty", "silence"),
        "the harness lacks this layer, which only copies its input. Write a [route] with layers=-1",
    ),
    "implicit": "the harness lacks this layer. `export --model` folds it into a convolution",
}


def matters(layer: Layer, name: str) -> bool:
    """Whether the layer would compute something else without the key `name`."""
    key = KINDS[layer.kind].keys.get(name)
    if key is None or name not in layer.section.values:
        return False
    without = layer["stride"] if name in ("stride_x", "stride_y") else key.default
    return bool(layer[name] != without)
