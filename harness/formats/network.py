"""A cfg as a typed network: the one description that every other part works from."""

import itertools
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from harness.errors import BadInput
from harness.files import StrPath, existing
from harness.formats import cfg, options
from harness.formats.kinds import KINDS, NET, REFUSED
from harness.formats.layer import IMAGE, Layer, Shape, dims
from harness.formats.size_limits import SizeLimit, WrongSize, read_size_limits

MAX_TENSOR = 2**30  # values; darknet counts them in an int
MAX_TOTAL = 2**32  # values in all weights and outputs
_SMALL_SIDE = 224  # pixels. It is ImageNet's usual size, and a multiple of 32
_ALIASES = {kind.alias: name for name, kind in KINDS.items() if kind.alias}


@dataclass
class Network:
    """A parsed cfg, in which every layer's inputs, shape and arrays are known."""

    file: str
    text: str
    section: cfg.Section  # [net]
    shape: Shape  # of the input
    layers: list[Layer]
    letter_box: bool  # whether the cfg asks to pad an image to the input's shape, not stretch it
    size_limits: dict[int, SizeLimit]  # by layer, where `export` recorded one

    @cached_property
    def weighted(self) -> list[Layer]:
        """The layers that store arrays in a .weights file."""
        return [layer for layer in self.layers if layer.arrays]

    @property
    def states_fit(self) -> bool:
        """Whether the cfg says, either way, if images are letterboxed."""
        return "letter_box" in self.section.values

    @cached_property
    def heads(self) -> list[Layer]:
        return [layer for layer in self.layers if layer.is_head]

    @property
    def output(self) -> Layer:
        """The layer whose output darknet returns: the last one that is not a [cost]."""
        return next(layer for layer in reversed(self.layers) if layer.kind != "cost")

    @cached_property
    def outputs(self) -> list[Layer]:
        """The layers that no other reads. Darknet returns the last, and keeps the others."""
        unread = [
            layer for layer in self.layers[: self.output.index] if not self.readers[layer.index]
        ]
        return [*unread, self.output]

    @property
    def classes(self) -> int:
        """A detector's number of classes, or the number of values in any other's output."""
        return int(self.heads[-1]["classes"]) if self.heads else math.prod(self.output.shape)

    @property
    def floats(self) -> int:
        """How many values its .weights file holds."""
        return self.layers[-1].start + self.layers[-1].floats

    @cached_property
    def readers(self) -> dict[int, list[Layer]]:
        """The layers that read each layer's output, in order."""
        found: dict[int, list[Layer]] = {index: [] for index in range(IMAGE, len(self.layers))}
        for layer in self.layers:
            for index in layer.input_indices:
                found[index].append(layer)
        return found

    def finished_outputs(self, layer: Layer) -> set[int]:
        """Return the indices of the outputs that nothing needs once `layer` has run."""
        return {
            index
            for index in (*layer.input_indices, layer.index)
            if not self.readers[index] or self.readers[index][-1] is layer
        }


def read_network(path: StrPath) -> Network:
    return parse_network(cfg.read_text(path), str(path))


def parse_network(text: str, file: str = "cfg") -> Network:
    """Return the network that a cfg's text describes. `file` stands for it in messages."""
    sections = cfg.parse(text, file)
    if len(sections) < 2 or sections[0].name not in ("net", "network"):
        found = f"[{sections[0].name}] first" if len(sections) > 1 else "no layers"
        raise BadInput(f"{file}: expected [net] and then layers, found {found}. Is this a cfg?")
    net_section, *layer_sections = sections
    layers = [_layer(index, section, file) for index, section in enumerate(layer_sections)]
    settings = options.read(net_section, NET, file, "[net]")
    if missing := [key for key, value in settings.items() if value is None]:
        raise BadInput(f"{file}, line {net_section.line}: [net] has no {missing[0]}. Add it.")
    shape = (settings["channels"], settings["height"], settings["width"])
    limits = read_size_limits(text, layers)
    stored_floats = 0
    output_floats = 0
    for layer in layers:
        _connect(layer, layers, shape, limits.get(layer.index))
        layer.start = stored_floats
        stored_floats += layer.floats
        output_floats += math.prod(layer.shape)
        _require_within_limits(layer, stored_floats + output_floats)
    return Network(file, text, net_section, shape, layers, bool(settings["letter_box"]), limits)


def _require_within_limits(layer: Layer, total: int) -> None:
    """Refuse a layer with a huge tensor, or one at which the network's `total` gets too large."""
    for tensor in (*layer.inputs, layer.shape, *layer.arrays.values(), _workspace(layer)):
        layer.require(
            math.prod(tensor) <= MAX_TENSOR,
            "",
            f"a tensor of {dims(tensor)} is past the limit of {MAX_TENSOR:,} values.",
        )
    layer.require(total <= MAX_TOTAL, "", f"the network is past {MAX_TOTAL:,} values here.")


def at_size(net: Network, size: tuple[int, int]) -> Network:
    """Return the same network for an input of another width and height, with the same arrays."""
    width, height = size
    if (height, width) == net.shape[1:]:
        return net
    text = cfg.edit(net.text, [(net.section, {"height": height, "width": width})])
    try:
        other = parse_network(text, net.file)
    except WrongSize as error:
        raise WrongSize(f"At {width}×{height}: {error}") from None
    except BadInput as error:
        advice = "Choose another size. Most networks take multiples of 32."
        raise BadInput(f"At {width}×{height}: {error} {advice}") from None
    for old, new in zip(net.layers, other.layers, strict=True):
        message = f"its weights fit only the cfg's own size, not {width}×{height}. Keep that size."
        old.require(old.arrays == new.arrays, "", message)
    return other


def at_small_size(net: Network) -> Network:
    """Return the same network for a small input, or unchanged if it cannot take one."""
    with suppress(BadInput):
        return at_size(net, (min(net.shape[2], _SMALL_SIDE), min(net.shape[1], _SMALL_SIDE)))
    return net


def _workspace(layer: Layer) -> tuple[int, ...]:
    """Return the shape of the windows that a layer unfolds, as darknet's im2col does."""
    return (layer.inputs[0][0], *layer.shape[1:], layer.options.get("size", 1) ** 2)


def _layer(index: int, section: cfg.Section, file: str) -> Layer:
    """Return a section as a layer with typed options. `_connect` completes it."""
    kind = _ALIASES.get(section.name, section.name)
    layer = Layer(index, kind, section, file, {})
    layer.require(kind not in REFUSED, "", f"{REFUSED.get(kind)}.")
    if kind not in KINDS:
        meant = options.nearest(kind, list(KINDS), options.LOOSE_LIKENESS)
        advice = f"Write [{meant}]." if meant else "Correct its name."
        raise BadInput(f"{layer.place()}: darknet has no such layer. {advice}")
    layer.options = options.read(section, KINDS[kind].keys, file, str(layer))
    return layer


def _earlier(layer: Layer, key: str, number: int) -> int:
    """Return the index that `number` means under `key`. A negative one counts back."""
    index = layer.index + number if number < 0 else number
    layer.require(0 <= index < layer.index, key, f"{key}={number} is not an earlier layer.")
    return index


def _connect(layer: Layer, layers: list[Layer], image: Shape, limit: SizeLimit | None) -> None:
    """Fill in the layer's inputs, shape and arrays. The layers before it must be complete."""
    layer.input_indices = _input_layers(layer)
    layer.require(layer.index or layer.kind not in ("dropout", "cost"), "", "it cannot come first.")
    layer.require(
        all(index == IMAGE or layers[index].kind != "cost" for index in layer.input_indices),
        "",
        "it reads a [cost] layer, which has no output. Remove that layer.",
    )
    layer.inputs = tuple(
        image if index == IMAGE else layers[index].shape for index in layer.input_indices
    )
    if limit:
        limit.require_fit(layer, layer.inputs[0])
    layer.shape = KINDS[layer.kind].shape(layer)
    if layer.options.get("share_index") is not None:
        owner = layers[_earlier(layer, "share_index", layer["share_index"])]
        layer.require(owner.arrays == layer.arrays, "share_index", f"{owner} has other shapes.")
        layer.options["owner"] = owner.index
        layer.arrays = {}
    if layer.options.get("tree"):
        layer.options |= _tree_options(layer)
    if layer.options.get("new_coords") and layer.index:
        _require_sigmoid(layer, layers[layer.index - 1])


def _input_layers(layer: Layer) -> tuple[int, ...]:
    """Return the indices that it reads: the previous one, but for a route, then those it names."""
    indices = [] if layer.kind == "route" else [layer.index - 1]
    takes_several = layer.kind in ("route", "shortcut")
    for key in {"layers", "from"} & layer.options.keys():
        layer.require(layer[key], "", f"the key {key} is missing. Add it.")
        layer.require(takes_several or len(layer[key]) == 1, key, f"expected one layer in {key}.")
        indices += [_earlier(layer, key, number) for number in layer[key]]
    return tuple(indices)


def _require_sigmoid(head: Layer, feeder: Layer) -> None:
    """Refuse new_coords=1 after a convolution that applies no sigmoid.

    Without one, two negative outputs multiply into a high score in nearly every cell.
    """
    activation = feeder.options.get("activation")
    feeder.require(
        feeder.kind != "convolutional" or activation not in ("linear", "leaky"),
        "activation",
        f"expected activation=logistic, found {activation}. With new_coords=1 (line "
        f"{head.line('new_coords')}) [yolo] applies no sigmoid of its own. Write "
        "activation=logistic, or remove new_coords if the model decodes as YOLOv3 does.",
    )


def named_file(cfg_file: str, name: str) -> Path:
    """Find a file that a cfg names. Darknet is usually run beside the cfg, or above it."""
    folder = Path(cfg_file).parent
    places = [base / name for base in (Path(), folder, folder.parent)]
    return next(filter(os.path.isfile, places), places[0])


def _tree_options(layer: Layer) -> dict[str, object]:
    """Read a softmax's class tree, and return its path and the sizes of its groups.

    Mirrors tree.c:read_tree, in which a group ends wherever the parent changes.
    """
    path = named_file(layer.file, layer["tree"])
    data = existing(path, f"the class tree of {layer.place('tree')}", cfg.MAX_BYTES).read_bytes()
    parents = [line.split()[-1] for line in data.splitlines() if line.strip()]
    layer.require(
        len(parents) == math.prod(layer.shape),
        "tree",
        f"expected {math.prod(layer.shape)} classes in {path}, found {len(parents)}.",
    )
    group_sizes = [len(list(group)) for _, group in itertools.groupby(parents)]
    return {"tree_file": path, "tree_groups": group_sizes}
