"""Turn a finished graph into cfg sections, with the routes that darknet's numbering needs."""

from collections import Counter
from collections.abc import Mapping

from harness.errors import BadInput
from harness.formats import cfg
from harness.formats.head_layout import PLAIN_LAYOUT
from harness.formats.kinds import KINDS
from harness.formats.layer import IMAGE
from harness.formats.size_limits import SizeLimit
from harness.tracing.ending.endings import Ending, Heads
from harness.tracing.ending.obstacles import require_known
from harness.tracing.heads.layers import section_decoding
from harness.tracing.lowering.graph import Node, in_order
from harness.tracing.recording.record import Op

Options = dict[str, object]  # a section's keys and values, in the order in which they are written

_COPYING_POOL = {"size": 1, "stride": 1}  # a [maxpool] that gives its input back
_KEYS_WITH_DEFAULTS = ("groups", "group_id", "dilation", "scale_wh")  # written only if they differ
_ANCHOR_DECIMALS = 5  # far finer than a pixel, and short enough to read


def write_sections(
    ends: list[Node], ending: Ending, keeps_gradients: bool
) -> tuple[list[cfg.Section], list[Op]]:
    """Return the cfg's sections, and the operation that each layer comes from."""
    image, *nodes = in_order(ends)
    readers = Counter(input_node for node in nodes for input_node in node.inputs)
    writer = _Writer(image, readers, keeps_gradients)
    # No layer can name the image, so give it a layer of its own if it is needed twice.
    if readers[image] != 1 or nodes[0].kind == "route":
        writer.copy_image(image)
    for node in nodes:
        require_known(node)
        if node not in ends:
            writer.write(node)
        elif ending.heads:
            writer.write_head(node, ending.heads, ends.index(node))
        else:
            writer.write_output(node)
    if ending.size_step is not None:
        _, height, width = image.shape
        writer.limit_first_layer(SizeLimit(height, width, ending.size_step))
    return [_net_section(image, ending.title), *writer.sections], writer.origins


class _Writer:
    """The layers that are written so far."""

    def __init__(self, image: Node, readers: Counter[Node], keeps_gradients: bool) -> None:
        self.readers = readers
        self.keeps_gradients = keeps_gradients
        self.sections: list[cfg.Section] = []
        self.origins: list[Op] = []
        self.layer_of = {image: IMAGE}  # the number of the layer that holds each node's output

    def copy_image(self, image: Node) -> None:
        self.layer_of[image] = self._add(
            "maxpool", _COPYING_POOL, image.origin, "a copy of the image"
        )

    def write(self, node: Node) -> None:
        """Add the node's layer, after a route if it does not read the layer before it."""
        inputs = [self.layer_of[input_node] for input_node in node.inputs]
        if node.kind in ("shortcut", "sam"):  # either order gives the same, and this saves a route
            inputs.sort(reverse=True)
        options: Options = {}
        if node.kind == "route":
            options["layers"] = inputs
        else:
            self._make_previous(inputs[0], node)
            if len(inputs) > 1:
                options["from"] = inputs[1]
        options |= _layer_options(node)
        origin = node.activator or node.origin
        title = _title(node)
        if node.size_step is not None:
            _, height, width = node.inputs[0].shape
            title += SizeLimit(height, width, node.size_step).mark
        self.layer_of[node] = self._add(node.kind, options, origin, title)

    def write_head(self, node: Node, heads: Heads, position: int) -> None:
        # With new_coords=1 the section takes no sigmoid. A route's branches have had theirs.
        if heads.decodings[position].v5 and node.kind != "route":
            node.options["activation"] = "logistic"
        self.write(node)
        self._add("yolo", _yolo_options(node, heads, position), node.origin)

    def write_output(self, node: Node) -> None:
        self.write(node)
        if self.readers[node]:  # OpenCV returns only the layers that no other reads
            title = f"an output in {node.origin.module or 'forward'}"
            self._add("route", {"layers": self.layer_of[node]}, node.origin, title)

    def limit_first_layer(self, limit: SizeLimit) -> None:
        """Put the whole network's limit on the layer that reads the image."""
        first = self.sections[0]
        strictest = SizeLimit(limit.height, limit.width)
        if not first.title.endswith((limit.mark, strictest.mark)):
            first.title += limit.mark

    def _make_previous(self, layer: int, reader: Node) -> None:
        """See to it that the last layer holds this layer's output, for `reader` to read."""
        if layer != len(self.sections) - 1:
            self._add("route", {"layers": layer}, reader.origin)
        elif self._needs_own_input(reader):  # not a route, whose gradient the newer forks pile up
            self._add("maxpool", _COPYING_POOL, reader.origin, "a copy, for the gradient")

    def _needs_own_input(self, node: Node) -> bool:
        """Return whether, in training, the node would overwrite other readers' gradients.

        A copy of its input adds the gradient to theirs instead.
        """
        is_pointwise = node.kind == "convolutional" and node.options["size"] == 1
        return self.keeps_gradients and is_pointwise and self.readers[node.inputs[0]] > 1

    def _add(self, kind: str, options: Mapping[str, object], origin: Op, title: str = "") -> int:
        """Append a layer, and return its number."""
        number = len(self.sections)
        numbered_title = f"{number}: {title}" if title else str(number)
        self.sections.append(_section(kind, options, numbered_title))
        self.origins.append(origin)
        return number


def _section(kind: str, options: Mapping[str, object], title: str) -> cfg.Section:
    return cfg.Section(
        kind, {key: cfg.format_value(value) for key, value in options.items()}, title
    )


def _net_section(image: Node, title: str) -> cfg.Section:
    channels, height, width = image.shape
    size = {"width": width, "height": height, "channels": channels}
    return _section("net", {"batch": 1, "subdivisions": 1} | size, title)


def _title(node: Node) -> str:
    """Return the comment above the layer, which says where in the model it comes from."""
    if node.params:
        weights_module, _, _ = node.params.key.rpartition(".")
        if weights_module:
            return weights_module
    module = node.origin.module
    if module and node.kind in ("maxpool", "avgpool", "upsample"):
        return module
    return f"{node.origin.name} in {module or 'forward'}"


def _layer_options(node: Node) -> Options:
    """Return the section's options, apart from those that name its inputs."""
    known_keys = KINDS[node.kind].keys
    options: Options = {}
    if node.params:
        if node.params.normalised:
            options["batch_normalize"] = 1
        width_key = "filters" if node.kind == "convolutional" else "output"
        options[width_key] = node.shape[0]
    if "size" in node.options:
        options |= _window_options(node)
    if node.kind == "upsample":
        options["stride"] = node.options["stride"]
    for key in _KEYS_WITH_DEFAULTS:
        if key in node.options and node.options[key] != known_keys[key].default:
            options[key] = node.options[key]
    if "activation" in known_keys:
        options["activation"] = node.activation
    return options


def _window_options(node: Node) -> Options:
    """Return the size, stride and padding, in the short forms that people write if those do."""
    window = node.options
    options: Options = {"size": window["size"]}
    if window["stride_x"] == window["stride_y"]:
        options["stride"] = window["stride_x"]
    else:
        options["stride_x"] = window["stride_x"]
        options["stride_y"] = window["stride_y"]
    is_centred_kernel = node.params and window["padding"] == window["size"] // 2
    if is_centred_kernel:
        options["pad"] = 1
    else:
        options["padding"] = window["padding"]
    return options


def _yolo_options(node: Node, heads: Heads, position: int) -> Options:
    """Return the keys of the [yolo] section for the head at `position` among the heads."""
    mask = heads.masks[position]
    decoding = section_decoding(heads.decodings[position])
    classes = PLAIN_LAYOUT.class_count(node.shape[0], len(mask))
    if node.shape[0] % len(mask) or classes < 1:
        raise BadInput(
            f"{node.origin.place()}: expected {len(mask)} × (5 + classes) channels for "
            f"{len(mask)} anchors, found {node.shape[0]}. Check --anchors and --masks."
        )
    options: Options = {
        "mask": mask,
        "anchors": heads.table.round(_ANCHOR_DECIMALS).ravel().tolist(),
        "classes": classes,
        "num": len(heads.table),
    }
    if decoding.scale != 1:
        options["scale_x_y"] = decoding.scale
    if decoding.v5:
        options["new_coords"] = 1
    return options
