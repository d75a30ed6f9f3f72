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
    layer: Layer
    decoding: Decoding
    feeder: str  # the path of the module that makes the head's input


def _loaded_parts(module: nn.Module) -> dict[str, Darknet]:
    """By the path of their lists of layers."""
    return {
        f"{name}.layers".lstrip("."): part
        for name, part in module.named_modules()
        if isinstance(part, Darknet)
    }


def _ran_in(op: Op, path: str) -> bool:
    return f"{op.module}.".startswith(f"{path}.")


def cfg_heads(module: nn.Module, heads: list[Value]) -> list[CfgHead]:
    """The section that reads each of these raw heads. Empty unless every one has such a section."""
    stated = [
        CfgHead(layer, Decoding.of(part.net, layer), f"{path}.{layer.sources[0]}")
        for path, part in _loaded_parts(module).items()
        for layer in part.net.heads
        if layer.kind in ("yolo", "region")
    ]
    found = [own for head in heads for own in stated if _ran_in(head.op, own.feeder)]
    return found if len(found) == len(heads) else []


def loaded_cfgs(module: nn.Module) -> dict[str, Network]:
    """By the path of their lists of layers."""
    return {path: part.net for path, part in _loaded_parts(module).items()}


def cfg_scales(module: nn.Module) -> list[float]:
    heads = [head for part in _loaded_parts(module).values() for head in part.net.heads]
    return [head["scale_x_y"] for head in heads if "scale_x_y" in head.options]


def require_yolo_heads(module: nn.Module, trace: Trace, heads: list[Value]) -> None:
    """Refuse the export of a loaded detector if that would lose or change one of its heads."""
    for path, part in _loaded_parts(module).items():
        own = [head for head in heads if _ran_in(head.op, path)]
        if not own or not part.net.heads:
            continue
        for layer in part.net.heads:
            layer.require(layer.kind == "yolo", "", f"`export` writes only [yolo]. {_KEEP_THE_CFG}")
        for layer in part.net.outputs:
            layer.require(layer.is_head, "", f"`export` would lose this output. {_KEEP_THE_CFG}")
        first = next(op for op in trace.ops if _ran_in(op, path))
        if first.inputs[0].shape[2:] != trace.image.shape[2:]:
            raise BadInput(
                f"{first.place()}: the model resizes the image before the layers of "
                f"{part.net.file}, so that cfg's anchors no longer fit. Export those layers alone."
            )
        stated = cfg_heads(module, own)
        if not stated or (part is module and len(stated) < len(part.net.heads)):
            raise BadInput(
                f"{part.net.file}: `export` needs a convolution right before each [yolo], which no "
                f"later convolution reads. {_KEEP_THE_CFG}"
            )
        for head, section in zip(own, stated, strict=True):
            _require_plain_feeder(trace, head, section)


def _require_plain_feeder(trace: Trace, head: Value, section: CfgHead) -> None:
    """An export ends at the convolution, and adds a sigmoid only for new_coords."""
    found = [op.name for op in trace.ops if head in op.inputs and _ran_in(op, section.feeder)]
    wanted = ["sigmoid"] if section.layer["new_coords"] else []
    section.layer.require(
        found == wanted,
        "",
        f"`export` needs {wanted[0] if wanted else 'no activation'} between the convolution and "
        f"this head, found {', '.join(found) or 'none'}. {_KEEP_THE_CFG}",
    )


def with_cfg_settings(net: Network, module: nn.Module) -> Network:
    """An export's cfg, which fits images and suppresses boxes as the loaded one did."""
    parts = list(_loaded_parts(module).values())
    if len(parts) != 1:
        return net
    old = parts[0].net
    changes = [(net.section, _stated(old.section, ("letter_box",)))]
    if old.heads:
        suppression = _stated(old.heads[-1].section, _SUPPRESSION_KEYS)  # darknet asks the last
        changes += [(head.section, suppression) for head in net.heads]
    return parse_network(cfg.edit(net.text, changes), net.file)


def _stated(section: cfg.Section, keys: tuple[str, ...]) -> dict[str, str]:
    return {key: section.values[key] for key in keys if key in section.values}
