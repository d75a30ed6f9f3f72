"""A small detector's cfg and names, and the ways in which people and editors leave them untidy."""

import random
import re

from harness import BadInput
from harness.formats.network import parse_network

# Every layer feeds a head, and every key changes the boxes.
TIDY = """\
[net]
batch=1
subdivisions=1
width=64
height=32
channels=3
momentum=0.9
decay=0.0005
policy=steps
steps=400,450
scales=.1,.1

[convolutional]
batch_normalize=1
filters=8
size=3
stride=2
pad=1
activation=leaky

[maxpool]
size=2
stride=2

[convolutional]
filters=8
size=3
pad=1
activation=logistic

[shortcut]
from=-2
activation=logistic

[maxpool]
size=3
stride=2

[convolutional]
filters=16
size=1
activation=linear

[yolo]
mask=2,3
anchors=6,8, 10,7, 14,18, 22,16
classes=3
num=4
jitter=.3

[route]
layers=-3

[upsample]
stride=2

[route]
layers=-1,3

[convolutional]
filters=16
size=1
activation=linear

[yolo]
mask=0,1
anchors=6,8, 10,7, 14,18, 22,16
classes=3
num=4
"""
SUBDIVISIONS, JITTER = "subdivisions=1\n", "jitter=.3\n"
ANCHORS = "anchors=6,8, 10,7, 14,18, 22,16\n"


def swap(old, new):
    return lambda text: text.replace(old, new, 1)


def add(after, lines):
    return swap(after, after + lines.replace(" ", "\n") + "\n")


def in_net(lines):
    return add("channels=3\n", lines)


def in_head(lines):
    return add(JITTER, lines)


def batch(size, subdivisions):
    return swap(f"batch=1\n{SUBDIVISIONS}", f"batch={size}\nsubdivisions={subdivisions}\n")


EDITS = {
    "nothing": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n"),
    "BOM": lambda text: "\ufeff" + text,
    "BOM before a comment": lambda text: "\ufeff# shapes\n" + text,
    "BOM before an empty line": lambda text: "\ufeff\n" + text,
    "BOM and CRLF": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "CRLF on an empty first line": lambda text: "\r\n" + text,
    "no last line end": lambda text: text.rstrip(),
    "spaces around =": lambda text: text.replace("=", " = "),
    "indented": lambda text: text.replace("\n", " \n\t"),
    "Latin-1 comment": lambda text: "# r\udce9seau\n" + text,
    "long comment": in_net("#" + "x" * 3000),
    "; before [net]": lambda text: ";batch=64\n" + text,
    "form feed before [net]": lambda text: "\f\n" + text,
    "[network]": swap("[net]", "[network]"),
    "[conv]": swap("[convolutional]", "[conv]"),
    "[max]": swap("[maxpool]", "[max]"),
    "spaces in a header": swap("[upsample]", "[ upsample ]"),
    "comment on [net]": swap("[net]", "[net] # small"),
    "comment on a header": swap("[yolo]", "[yolo] # coarse head"),
    "brackets in a header's comment": swap("[yolo]", "[yolo] # see [1]"),
    "space in a key": swap("filters=8", "fil ters=8"),
    "space in a number": swap("width=64", "width=6 4"),
    "batch of 64": batch(64, 16),
    "batch of 2": batch(2, 1),
    "batch below subdivisions": batch(1, 16),
    "batch of 0": batch(0, 1),
    "no subdivisions": batch(1, 0),
    "batch twice": add(SUBDIVISIONS, "batch=64 subdivisions=16"),
    "time_steps=0": in_net("time_steps=0"),
    "time_steps=4": in_net("time_steps=4"),
    "max_crop": in_net("max_crop=448"),
    "mosiac": in_net("mosiac=1"),
    "mosaic": in_net("mosaic=1"),
    "letter_box": in_net("letter_box=1"),
    "inputs that fit": in_net("inputs=6144"),
    "inputs that do not fit": in_net("inputs=100"),
    "adam": in_net("adam=1 B1=0.9 B2=0.999"),
    "B1 without adam": in_net("B1=0.9"),
    "contrastive": in_net("contrastive=1"),
    "exponent": swap("decay=0.0005", "decay=5e-4"),
    "word for a number": swap("momentum=0.9", "momentum=high"),
    "unknown policy": swap("policy=steps", "policy=cosine"),
    "steps under another policy": swap("policy=steps", "policy=poly"),
    "sgdr": swap("policy=steps", "policy=sgdr"),
    "no scales": swap("scales=.1,.1\n", ""),
    "only a comment for scales": swap("scales=.1,.1", "scales= # later"),
    "few scales": swap("scales=.1,.1", "scales=.1"),
    "many scales": swap("scales=.1,.1", "scales=.1,.1,.1"),
    "comma after steps": swap("steps=400,450", "steps=400,450,"),
    "comma in the comment on steps": swap("steps=400,450", "steps=400,450 # 80%, 90%"),
    "comment on policy": swap("policy=steps", "policy=steps # default"),
    "batch_normalize=2": swap("batch_normalize=1", "batch_normalize=2"),
    "pad=2": swap("pad=1", "pad=2"),
    "activation twice": add("activation=leaky\n", "activation=tanh"),
    "no activation": swap("activation=logistic\n", ""),
    "no size": swap("size=1\n", ""),
    "no pool size": swap("[maxpool]\nsize=2\n", "[maxpool]\n"),
    "no pool stride": swap("[upsample]", "[maxpool]\nsize=2\n[upsample]"),
    "no pool keys": swap("[upsample]", "[maxpool]\n[upsample]"),
    "no upsample stride": swap("[upsample]\nstride=2\n", "[upsample]\n"),
    "activation on a pool": add("[maxpool]\n", "activation=logistic"),
    "linear on a route": add("[route]\n", "activation=linear"),
    "pad on a pool": add("[maxpool]\n", "pad=1"),
    "alpha=1": add("from=-2\n", "alpha=1"),
    "beta=1": add("from=-2\n", "beta=1"),
    "stopbackward": add("from=-2\n", "stopbackward=1"),
    "dontsave": add("pad=1\n", "dontsave=1"),
    "numload=0": add("pad=1\n", "numload=0"),
    "dilation=1": add("pad=1\n", "dilation=1"),
    "decimal in a list": swap("mask=2,3", "mask=2.0,3.0"),
    "plus in a list": swap("layers=-1,3", "layers=-1,+3"),
    "exponent in anchors": swap("14,18", "1.4e1,18"),
    "no mask": swap(f"mask=2,3\n{ANCHORS}classes=3\nnum=4", "anchors=6,8,9,7\nclasses=3\nnum=2"),
    "num above the anchors": swap("num=4", "num=6"),
    "comma after anchors": swap("22,16\n", "22,16,\n"),
    "surplus anchors": swap("22,16\n", "22,16, 30,30, 40,40, 50,50, 60,60\n"),
    "digits in a ; comment on mask": swap("mask=2,3", "mask=2,3 ; stride 8"),
    "missing map": in_head("map=absent.map"),
    "thresh": in_head("thresh=0.1"),
    "thresh twice": in_head("thresh=0.1 thresh=0.99"),
    "nms_threshold": in_head("nms_threshold=0.01"),
    "nms_threshold=0": in_head("nms_threshold=0"),
    "iou_loss": in_head("iou_loss=ciou iou_normalizer=0.07"),
    "unknown iou_loss": in_head("iou_loss=siou"),
    "counters": in_head("counters_per_class=5,6,7"),
    "too few counters": in_head("counters_per_class=5,6"),
    "embedding_layer": in_head("embedding_layer=-1"),
    "scale_x_y=1": in_head("scale_x_y=1.0"),
    "scale_x_y": in_head("scale_x_y=1.2"),
}

# Another value for a key, which would change the boxes.
_OTHER = {"activation": "tanh", "mask": "1,0", "from": "-1", "pad": "0", "filters": "4"}
# What can happen to any line that holds a key.
_SLIPS = {
    "a # comment": lambda key, value: f"{key}={value} # note",
    "a ; comment": lambda key, value: f"{key}={value} ; note",
    "an old value behind ;": lambda key, value: f";{key}=7\n{key}={value}",
    "an old value behind ; and a space": lambda key, value: f"; {key}=7\n{key}={value}",
    "an old value behind #": lambda key, value: f"#{key}=7\n{key}={value}",
    "the same twice": lambda key, value: f"{key}={value}\n{key}={value}",
    "another after it": lambda key, value: f"{key}={value}\n{key}={_OTHER.get(key, value)}",
    "an empty one first": lambda key, value: f"{key}=\n{key}={value}",
    "only a comment first": lambda key, value: f"{key}= # later\n{key}={value}",
    "a plus": lambda key, value: f"{key}=+{value}",
    "a decimal point": lambda key, value: f"{key}={value}.0",
    "a leading zero": lambda key, value: f"{key}=0{value}",
    "a CRLF": lambda key, value: f"{key}={value}\r",
    "tabs": lambda key, value: f"\t{key}\t=\t{value}\t",
    "nothing left": lambda key, value: "",
}


def _slip(text, rng):
    """One line's mishap, with its description."""
    line = rng.choice(list(re.finditer(r"^(\w+)=([^\r\n#;]+)$", text, re.MULTILINE)))
    name = rng.choice(list(_SLIPS))
    number = text.count("\n", 0, line.start()) + 1
    edited = text[: line.start()] + _SLIPS[name](*line.groups()) + text[line.end() :]
    return f"{line[1]} on line {number} with {name}", edited


def _is_read(text):
    try:
        net = parse_network(text)
    except BadInput:
        return False
    return len(net.heads) == 2


def untidy_cfgs(count=300):
    """Texts that we read, by description: each edit alone, then seeded slips and mixtures."""
    cfgs = {name: edit(TIDY) for name, edit in EDITS.items()}
    rng = random.Random(0)
    while len(cfgs) < count:
        name, text = _slip(TIDY, rng)
        if rng.random() < 0.3:
            other = rng.choice(list(EDITS))
            name, text = f"{name}, and {other}", EDITS[other](text)
        if _is_read(text) and text not in cfgs.values():
            cfgs[name] = text
    return cfgs


NAMES = {
    "tidy": b"circle\nred square\ntriangle\n",
    "no last line end": b"circle\nred square\ntriangle",
    "empty first line": b"\ncircle\nred square\ntriangle\n",
    "empty middle line": b"circle\n\nred square\ntriangle\n",
    "blank middle line": b"circle\n \nred square\ntriangle\n",
    "empty last line": b"circle\nred square\ntriangle\n\n",
    "spaces around": b" circle \nred square\t\ntriangle \n",
    "BOM": b"\xef\xbb\xbfcircle\nred square\ntriangle\n",
    "CRLF": b"circle\r\nred square\r\ntriangle\r\n",
    "CRLF without the last": b"circle\r\nred square\r\ntriangle",
    "CR": b"circle\rred square\rtriangle\r",
    "an accent": "circle\ncarré\ntriangle\n".encode(),
    "Chinese": "圆形\n正方形\n三角形\n".encode(),
    "a name of 300 bytes": b"circle\n" + b"x" * 300 + b"\ntriangle\n",
    "a name of 5000 bytes": b"circle\n" + b"x" * 5000 + b"\ntriangle\n",
}
