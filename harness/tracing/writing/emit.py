"""Write a traced model as a cfg, for the fork that is asked for or else for as many as possible."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from harness.causes import Difference
from harness.errors import BadInput
from harness.forks.known import ALEXEYAB, FORKS, OPENCV, ORIGINAL
from harness.forks.support import able_forks, misreadings
from harness.formats import cfg
from harness.formats.cfg import spell
from harness.formats.kinds import KINDS
from harness.formats.layer import IMAGE
from harness.formats.network import Network, parse_network
from harness.tracing.ending.endings import Ending, Heads
from harness.tracing.ending.obstacles import require_known
from harness.tracing.heads.layers import section_decoding
from harness.tracing.lowering.graph import Node, in_order
from harness.tracing.recording.record import Op, Trace
from harness.tracing.writing.styles import Style, needs_workarounds
from harness.tracing.writing.workarounds import Workarounds


@dataclass
class Written:
    net: Network
    style: Style
    origins: list[Op]  # of each layer

    @property
    def problems(self) -> list[Difference]:
        """On the fork that it was written for."""
        assert self.style.fork
        return misreadings(self.net, FORKS[self.style.fork])


def write_cfg(trace: Trace, ending: Ending, style: Style, file: str) -> Written:
    writer = _Writer(style.nodes(trace, ending.ends, ending.decodings), ending, style)
    return Written(parse_network(cfg.dump(writer.sections), file), style, writer.origins)


def write_for(
    target: str | None, trace: Trace, ending: Ending, file: str, for_training: bool = False
) -> Written:
    written = _best_draft(target, trace, ending, file)
    forks = [FORKS[target]] if target else able_forks(written.net)
    if for_training and any(fork.pointwise_overwrites_gradient for fork in forks):
        return write_cfg(trace, ending, replace(written.style, keeps_gradients=True), file)
    return written


def _best_draft(target: str | None, trace: Trace, ending: Ending, file: str) -> Written:
    """Without a target, the draft that the original runs, or else the one that most forks do."""
    workarounds = Workarounds(pads_pools=needs_workarounds(target))

    @cache
    def draft(fork: str) -> Written:
        style = Style.for_fork(fork, workarounds)
        if any(op.name == "upsample_bilinear2d" for op in trace.ops):  # it has no literal form
            style = replace(style, literal=False)
        return write_cfg(trace, ending, style, file)

    if target and not draft(target).problems:
        return draft(target)
    able = [fork for fork in FORKS if not draft(fork).problems]
    if able and not target:
        # What OpenCV lacks costs layers, which are worth it only to have an engine that validates.
        forks = [fork for fork in able if fork != OPENCV.name or ORIGINAL.name not in able]
        return max(map(draft, forks), key=_merit)
    failed = draft(target or ALEXEYAB.name)
    problem = failed.problems[0]
    advice = f"Use --target {' or '.join(able)}." if able else "No target can take this model."
    place = failed.origins[problem.layer or 0].place()
    raise BadInput(f"{place}: this cannot be written. In a draft of {problem.message} {advice}")


def _merit(written: Written) -> tuple[int, ...]:
    net = written.net
    forks = able_forks(net)
    return ORIGINAL in forks, len(forks), -len(net.layers), -net.floats


class _Writer:
    def __init__(self, ends: list[Node], ending: Ending, style: Style) -> None:
        image, *nodes = in_order(ends)
        self.style = style
        self.readers = Counter(source for node in nodes for source in node.sources)
        c, h, w = image.shape
        size = {"batch": 1, "subdivisions": 1, "width": w, "height": h, "channels": c}
        self.sections = [
            cfg.Section("net", {key: str(value) for key, value in size.items()}, ending.title)
        ]
        self.origins: list[Op] = []
        self.index = {image: IMAGE}
        # No layer can name the image, so give it a layer of its own if it is needed twice.
        if self.readers[image] != 1 or nodes[0].kind == "route":
            self.add("maxpool", {"size": 1, "stride": 1}, image.origin, "a copy of the image")
            self.index[image] = 0
        for node in nodes:
            require_known(node)
            if ending.heads and node in ends:
                self.write_head(node, ending.heads, ends.index(node))
            else:
                self.write(node)
            if not ending.heads and node in ends and self.readers[node]:
                # OpenCV returns the layers that no other reads.
                self.add("route", {"layers": self.index[node]}, node.origin, _output_title(node))

    def write_head(self, node: Node, heads: Heads, position: int) -> None:
        # A route joins branches that have had their sigmoid.
        if heads.decodings[position].v5 and node.kind != "route":
            node.options["activation"] = "logistic"
        self.write(node)
        self.add("yolo", dict(_yolo(node, heads, position)), node.origin, "")

    def add(self, kind: str, values: dict[str, object], origin: Op, title: str) -> None:
        title = f"{len(self.origins)}: {title}" if title else str(len(self.origins))
        self.sections.append(cfg.Section(kind, {k: spell(v) for k, v in values.items()}, title))
        self.origins.append(origin)

    def needs_own_input(self, node: Node) -> bool:
        """A copy adds its gradient to those of the input's other readers."""
        is_pointwise = node.kind == "convolutional" and node.options["size"] == 1
        return self.style.keeps_gradients and is_pointwise and self.readers[node.sources[0]] > 1

    def write(self, node: Node) -> None:
        sources = [self.index[source] for source in node.sources]
        if node.kind in ("shortcut", "sam"):
            sources.sort(reverse=True)
        if node.kind != "route" and sources[0] != len(self.origins) - 1:
            self.add("route", {"layers": sources[0]}, node.origin, "")
        elif self.needs_own_input(node):  # not a route, whose gradient the newer forks pile up
            self.add("maxpool", {"size": 1, "stride": 1}, node.origin, "a copy, for the gradient")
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


def _output_title(node: Node) -> str:
    return f"an output in {node.origin.module or 'forward'}"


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
    mask = heads.masks[position]
    decoding = section_decoding(heads.decodings[position])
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
