"""Write a traced model as a cfg, for the fork that is asked for or else for as many as possible."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.errors import BadInput
from harness.forks.known import FORKS, ORIGINAL
from harness.forks.support import able_forks, misreadings
from harness.formats import cfg
from harness.formats.cfg import spell
from harness.formats.decoding import Decoding
from harness.formats.kinds import DARKNETS, KINDS
from harness.formats.layer import IMAGE
from harness.formats.network import Network, parse_network
from harness.tracing.graph import Node, in_order
from harness.tracing.lower import lower
from harness.tracing.obstacles import require_known
from harness.tracing.record import Op, Trace, Value
from harness.tracing.rewrite import rewrite


@dataclass
class Heads:
    """What the [yolo] sections say. A mask picks rows of the table."""

    table: np.ndarray
    masks: list[list[int]]
    decodings: list[Decoding]


def write_cfg(
    trace: Trace, ends: list[Value], heads: Heads | None, target: str | None, file: str
) -> Network:
    drafts = {}
    for fork in DARKNETS:
        # The cheap shuffles need grouped routes, which the original lacks.
        nodes = lower(trace, ends, literal=fork == ORIGINAL.name)
        writer = _Writer(rewrite(nodes, fork), heads)
        drafts[fork] = parse_network(cfg.dump(writer.sections), file), writer.origins
    able = [fork for fork, (net, _) in drafts.items() if not misreadings(net, FORKS[fork])]
    if target is None and able:
        nets = [drafts[fork][0] for fork in able]
        return max(
            nets,
            key=lambda net: (ORIGINAL in able_forks(net), len(able_forks(net)), -len(net.layers)),
        )
    net, origins = drafts[target or DARKNETS[1]]
    if target in able:
        return net
    problem = misreadings(net, FORKS[target or DARKNETS[1]])[0]
    advice = f"Use --target {' or '.join(able)}." if able else "No target can take this model."
    place = origins[problem.layer or 0].place()
    raise BadInput(f"{place}: this cannot be written. In a draft of {problem.message} {advice}")


class _Writer:
    def __init__(self, ends: list[Node], heads: Heads | None) -> None:
        image, *nodes = in_order(ends)
        c, h, w = image.shape
        size = {"batch": 1, "subdivisions": 1, "width": w, "height": h, "channels": c}
        self.sections = [cfg.Section("net", {key: str(value) for key, value in size.items()})]
        self.origins: list[Op] = []
        self.index = {image: IMAGE}
        # No layer can name the image, so give it a layer of its own if it is needed twice.
        if sum(node.sources.count(image) for node in nodes) != 1 or nodes[0].kind == "route":
            self.add("maxpool", {"size": 1, "stride": 1}, image.origin, "a copy of the image")
            self.index[image] = 0
        for node in nodes:
            require_known(node)
            decoding = heads.decodings[ends.index(node)] if heads and node in ends else None
            if decoding and decoding.v5:
                node.options["activation"] = "logistic"
            self.write(node)
            if heads and decoding:
                self.add("yolo", dict(_yolo(node, heads, ends.index(node))), node.origin, "")

    def add(self, kind: str, values: dict[str, object], origin: Op, title: str) -> None:
        title = f"{len(self.origins)}: {title}" if title else str(len(self.origins))
        self.sections.append(cfg.Section(kind, {k: spell(v) for k, v in values.items()}, title))
        self.origins.append(origin)

    def write(self, node: Node) -> None:
        sources = [self.index[source] for source in node.sources]
        if node.kind in ("shortcut", "sam"):
            sources.sort(reverse=True)
        if node.kind != "route" and sources[0] != len(self.origins) - 1:
            self.add("route", {"layers": sources[0]}, node.origin, "")
        values = dict(_values(node))
        if node.kind == "route":
            values = {"layers": sources} | values
        elif sources[1:]:
            values = {"from": sources[1]} | values
        self.index[node] = len(self.origins)
        own = node.params.key.rpartition(".")[0] if node.params else ""
        is_module = node.origin.module and node.kind in ("maxpool", "avgpool", "upsample")
        plain = (
            node.origin.module
            if is_module
            else f"{node.origin.name} in {node.origin.module or 'forward'}"
        )
        self.add(node.kind, values, node.activator or node.origin, own or plain)


def _values(node: Node) -> Iterator[tuple[str, object]]:
    options, keys = node.options, KINDS[node.kind].keys
    if node.params and node.params.normalised:
        yield "batch_normalize", 1
    if node.params:
        yield "filters" if node.kind == "convolutional" else "output", node.shape[0]
    if "size" in options:
        yield "size", options["size"]
        if options["stride_x"] == options["stride_y"]:
            yield "stride", options["stride_x"]
        else:
            yield from ((key, options[key]) for key in ("stride_x", "stride_y"))
        centred = node.params and options["padding"] == options["size"] // 2
        yield ("pad", 1) if centred else ("padding", options["padding"])
    if node.kind == "upsample":
        yield "stride", options["stride"]
    for key in ("groups", "group_id", "dilation", "scale_wh"):
        if key in options and options[key] != keys[key].default:
            yield key, options[key]
    if "activation" in keys:
        yield "activation", node.activation


def _yolo(node: Node, heads: Heads, position: int) -> Iterator[tuple[str, object]]:
    mask, decoding = heads.masks[position], heads.decodings[position]
    entries, rest = divmod(node.shape[0], len(mask))
    if rest or entries < 6:
        raise BadInput(
            f"{node.origin.place()}: expected {len(mask)} × (5 + classes) channels for "
            f"{len(mask)} anchors, found {node.shape[0]}. Check --anchors and --masks."
        )
    yield from {"mask": mask, "anchors": heads.table.round(5).ravel().tolist()}.items()
    yield from {"classes": entries - 5, "num": len(heads.table)}.items()
    if decoding.scale != 1:
        yield "scale_x_y", decoding.scale
    if decoding.v5:
        yield "new_coords", 1
