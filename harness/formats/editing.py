"""The comments that we write above a cfg's layers, and a layer that we can add to any cfg."""

import io
import re
from collections.abc import Mapping
from functools import lru_cache

from harness.formats import cfg
from harness.formats.layer import Layer
from harness.formats.network import Network, parse_network

SCALING_TITLE = "input scaling from --mean and --std"
_BEFORE_A_MARK = "; "
_COMMENT = re.compile(r"\s*#\s*(?P<index>\d{1,9})(?::\s*(?P<title>.*?))?\s*")  # "# 3: stem.conv"
_INDEX_KEYS = ("layers", "from", "share_index")  # whose values are the indices of other layers


@lru_cache(maxsize=1)
def _lines(text: str) -> tuple[str, ...]:
    """Return the lines with their ends, as the parser counts them. Every layer asks for them."""
    return tuple(io.StringIO(text, newline=""))


def _position_above(layer: Layer) -> int:
    """Return the position, from 0, of the line above the layer's header."""
    return layer.section.line - 2


def _comment(net: Network, layer: Layer) -> re.Match[str] | None:
    """Match our comment above the layer. One with another index is stale, and does not count."""
    found = _COMMENT.fullmatch(_lines(net.text)[_position_above(layer)])
    return found if found and int(found["index"]) == layer.index else None


def title(net: Network, layer: Layer) -> str:
    """Return what `export` wrote above the layer: its module's name, an operation, or ""."""
    return _title_and_marks(net, layer)[0]


def marks(net: Network, layer: Layer) -> list[str]:
    """Return what `export` added to the title, about what it did to the module's tensors."""
    return _title_and_marks(net, layer)[1:]


def _title_and_marks(net: Network, layer: Layer) -> list[str]:
    comment = _comment(net, layer)
    if not comment or not comment["title"]:
        return [""]
    return comment["title"].split(_BEFORE_A_MARK)


def with_marks(net: Network, by_layer: Mapping[int, list[str]]) -> Network:
    """Return the network with marks after its layers' titles, which `export` has just written."""
    lines = net.text.split("\n")
    for index, new_marks in by_layer.items():
        above = _position_above(net.layers[index])
        lines[above] += "".join(_BEFORE_A_MARK + mark for mark in new_marks)
    return parse_network("\n".join(lines), net.file)


def with_moved_places(messages: list[str], old: Network, new: Network) -> list[str]:
    """Return messages about `old`, with the lines that the same layers have in `new`."""
    moves = {
        before.place(key): after.place(key)
        for before, after in zip(old.layers, new.layers, strict=False)  # a [softmax] may be added
        for key in ("", *before.section.lines)
    }
    places = re.compile(rf"{re.escape(old.file)}, line \d+, layer \d+ \[\w+\]")
    return [places.sub(lambda found: moves.get(found[0], found[0]), text) for text in messages]


def is_helper(title: str) -> bool:
    """Whether a layer with this title stands for an operation, as in "sub in forward"."""
    return title == SCALING_TITLE or " in " in title


def has_scaling_layer(net: Network) -> bool:
    """Whether the first layer is one that we added to scale and shift each channel of the image."""
    first = net.layers[0]
    channels = net.shape[0]
    return (
        first.arrays == {"bias": (channels,), "kernel": (channels, 1, 1, 1)}
        and first.shape == net.shape
        and first["activation"] == "linear"
        and is_helper(title(net, first))
    )


def with_scaling_layer(net: Network) -> Network:
    """Return the network behind a depthwise 1×1 convolution, so every index is one higher."""
    if has_scaling_layer(net):
        return net
    changes = [(layer.section, _shifted_indices(layer)) for layer in net.layers]
    lines = list(_lines(cfg.edit(net.text, changes)))
    for layer in net.layers:
        if _comment(net, layer):
            above = _position_above(layer)
            lines[above] = re.sub(r"\d+", str(layer.index + 1), lines[above], count=1)
    position = net.layers[0].section.line - 1
    line_end = cfg.line_end(lines[position])
    if lines[position - 1].lstrip().startswith("#"):  # a comment stays with its layer
        position -= 1
    lines.insert(position, _scaling_section(net.shape[0]).replace("\n", line_end))
    return parse_network("".join(lines), net.file)


def _shifted_indices(layer: Layer) -> dict[str, str]:
    """Return the layer's keys that change when a layer is put first.

    Negative indices count back from the layer, and stay as they are.
    """
    shifted = {}
    for key in _INDEX_KEYS:
        value = layer.options.get(key)
        if value is None:
            continue
        indices = (value,) if isinstance(value, int) else value
        if any(index >= 0 for index in indices):
            shifted[key] = cfg.format_value(
                [index + 1 if index >= 0 else index for index in indices]
            )
    return shifted


def _scaling_section(channels: int) -> str:
    count = str(channels)
    values = {"filters": count, "size": "1", "stride": "1", "groups": count, "activation": "linear"}
    return cfg.dump([cfg.Section("convolutional", values, f"0: {SCALING_TITLE}")]) + "\n"
