"""What the cfg of a module from `load` says about its heads, which no forward pass shows."""

from dataclasses import dataclass

from torch import nn

from harness.errors import BadInput
from harness.formats import cfg
from harness.formats.decoding import Decoding
from harness.formats.layer import Layer
from harness.formats.network import Network, parse_network
from harness.reference.module import Darknet
from harness.tracing.recording.record import Op, Trace, Value

FROM_ITS_CFG = "from the cfg that the model was loaded with"
_SUPPRESSION_KEYS = ("nms_kind", "beta_nms")
_KEEP_THE_CFG = "To keep its own cfg, write the module with harness.save."


@dataclass
class CfgHead:
    """A [yolo] or [region] section of a loaded cfg."""

    layer: Layer
    decoding: Decoding
    feeder: str  # the path of the module that makes the head's input


def _loaded_modules(module: nn.Module) -> dict[str, Darknet]:
    """Return the parts of the model that came from `load`, by the path of their list of layers."""
    return {
        f"{name}.layers".lstrip("."): part
        for name, part in module.named_modules()
        if isinstance(part, Darknet)
    }


def _ran_in(op: Op, path: str) -> bool:
    """Whether the operation ran in the module at this path, or in one inside it."""
    return f"{op.module}.".startswith(f"{path}.")


def cfg_heads(module: nn.Module, heads: list[Value]) -> list[CfgHead]:
    """Return the section that reads each raw head, or an empty list unless every one has such."""
    sections = [
        CfgHead(layer, Decoding.of(part.net, layer), f"{path}.{layer.input_indices[0]}")
        for path, part in _loaded_modules(module).items()
        for layer in part.net.heads
        if layer.kind in ("yolo", "region")
    ]
    found = []
    for head in heads:
        found += [section for section in sections if _ran_in(head.op, section.feeder)]
    return found if len(found) == len(heads) else []


def loaded_cfgs(module: nn.Module) -> dict[str, Network]:
    """Return the cfg of each part that came from `load`, by the path of its list of layers."""
    return {path: part.net for path, part in _loaded_modules(module).items()}


def cfg_scales(module: nn.Module) -> list[float]:
    """Return the scale_x_y of each head in the cfgs that the model's parts were loaded with."""
    heads = [head for part in _loaded_modules(module).values() for head in part.net.heads]
    return [head["scale_x_y"] for head in heads if "scale_x_y" in head.options]


def require_yolo_heads(module: nn.Module, trace: Trace, heads: list[Value]) -> None:
    """Refuse the export of a loaded detector if that would lose or change one of its heads."""
    for path, part in _loaded_modules(module).items():
        own_heads = [head for head in heads if _ran_in(head.op, path)]
        if not own_heads or not part.net.heads:
            continue
        _require_only_yolo_outputs(part.net)
        _require_same_image_size(trace, path, part.net)
        sections = cfg_heads(module, own_heads)
        # A model around the loaded one may leave some of its heads out on purpose.
        loses_a_head = part is module and len(sections) < len(part.net.heads)
        if not sections or loses_a_head:
            raise BadInput(
                f"{part.net.file}: `export` needs a convolution right before each [yolo], which no "
                f"later convolution reads. {_KEEP_THE_CFG}"
            )
        for head, section in zip(own_heads, sections, strict=True):
            _require_plain_feeder(trace, head, section)


def _require_only_yolo_outputs(net: Network) -> None:
    for layer in net.heads:
        layer.require(layer.kind == "yolo", "", f"`export` writes only [yolo]. {_KEEP_THE_CFG}")
    for layer in net.outputs:
        layer.require(layer.is_head, "", f"`export` would lose this output. {_KEEP_THE_CFG}")


def _require_same_image_size(trace: Trace, path: str, net: Network) -> None:
    """Refuse a model that resizes the image before the loaded layers at `path`."""
    first = next(op for op in trace.ops if _ran_in(op, path))
    if first.inputs[0].shape[2:] != trace.image.shape[2:]:
        raise BadInput(
            f"{first.place()}: the model resizes the image before the layers of "
            f"{net.file}, so that cfg's anchors no longer fit. Export those layers alone."
        )


def _require_plain_feeder(trace: Trace, head: Value, section: CfgHead) -> None:
    """Refuse an activation before the section that an export would not write.

    An export ends at the convolution, and adds a sigmoid only for new_coords.
    """
    found = [op.name for op in trace.ops if head in op.inputs and _ran_in(op, section.feeder)]
    wanted = ["sigmoid"] if section.layer["new_coords"] else []
    section.layer.require(
        found == wanted,
        "",
        f"`export` needs {wanted[0] if wanted else 'no activation'} between the convolution and "
        f"this head, found {', '.join(found) or 'none'}. {_KEEP_THE_CFG}",
    )


def with_cfg_settings(net: Network, module: nn.Module) -> Network:
    """Return an export's cfg, changed to fit images and suppress boxes as the loaded one did."""
    parts = list(_loaded_modules(module).values())
    if len(parts) != 1:
        return net
    old = parts[0].net
    changes = [(net.section, _stated_values(old.section, ("letter_box",)))]
    if old.heads:
        suppression = _stated_values(
            old.heads[-1].section, _SUPPRESSION_KEYS
        )  # darknet asks the last
        changes += [(head.section, suppression) for head in net.heads]
    return parse_network(cfg.edit(net.text, changes), net.file)


def _stated_values(section: cfg.Section, keys: tuple[str, ...]) -> dict[str, str]:
    return {key: section.values[key] for key in keys if key in section.values}
