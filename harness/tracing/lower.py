"""Traced operations as nodes. What darknet lacks is kept and marked, for the caller to report."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from harness.errors import BadInput
from harness.formats.layer import Shape
from harness.formats.params import Params
from harness.tracing import graph, idioms, movement
from harness.tracing.graph import Node
from harness.tracing.pools import pair, pool
from harness.tracing.record import Op, Trace, Value, ancestry


def lower(trace: Trace, ends: list[Value]) -> list[Node]:
    """The nodes for `ends`, from which all others can be reached."""
    read = functools.cache(idioms.simplified)
    # A write into a slice bears the number of the operation that made it, and comes after it.
    values = sorted(ancestry(ends, read), key=lambda v: (v.op.number, v.op.function is None))
    for op in trace.ops[: values[-1].op.number]:
        if op.name in ("_local_scalar_dense", "is_nonzero", "equal"):
            raise BadInput(
                f"{op.place()}: the model reads a value out of a tensor here, so its path may "
                "depend on the image. No darknet can do that. Remove the test from forward."
            )
    steps = [(read(v.op), v) for v in values if not movement.moves(v.op) and v is not trace.image]
    reads = [source for op, _ in steps for source in op.inputs] + ends
    readers, lowering = Counter(map(movement.root, reads)), _Lowering(trace)
    for op, value in steps:
        handler = _HANDLERS.get(op.name, _activation) if value.slot == 0 else None
        node = (handler and handler(lowering, op, value)) or _foreign(lowering, op, value)
        lowering.nodes[value] = node
        if readers[value] > 1:
            lowering.shared.add(node)
        node.tap = node.tap if node.kind == "image" else value
    return [lowering.node(end) for end in ends]


def as_shape(shape: tuple[int, ...]) -> Shape:
    """Channels, height and width, for a batch of one."""
    if len(shape) == 4 and shape[0] == 1:
        return shape[1], shape[2], shape[3]
    return math.prod(shape), 1, 1


class _Lowering:
    def __init__(self, trace: Trace) -> None:
        self.keys = trace.keys
        self.shared: set[Node] = set()  # those with several readers
        self.nodes = {trace.image: Node("image", [], as_shape(trace.image.shape), trace.image.op)}

    def node(self, value: Value) -> Node:
        if value not in self.nodes:
            self.nodes[value] = movement.moved(self.nodes[movement.root(value)], value)
        return self.nodes[value]

    def spatial(self, value: Any) -> Node | None:
        """The node, if the operation sees it with its own channels, height and width."""
        if not isinstance(value, Value) or value.shape[:1] != (1,):
            return None
        seen = (*value.shape[1:], 1, 1, 1)[:3] if len(value.shape) < 5 else None
        return self.node(value) if self.node(value).shape == seen else None

    def open(self, value: Value) -> Node | None:
        """The node, if nothing else reads it and it has no activation yet."""
        node, root = self.node(value), movement.root(value)
        alone = node is self.nodes[root] and node not in self.shared and node.moved is None
        return node if alone and node.activation == "linear" and node.kind != "foreign" else None

    def params(self, **tensors: Any) -> Params:
        given = {name: t for name, t in tensors.items() if t is not None}
        keys = {n: self.keys[t.data_ptr()] for n, t in given.items() if t.data_ptr() in self.keys}
        return Params(
            {n: t.detach().float().contiguous().numpy() for n, t in given.items()}, keys=keys
        )


def _foreign(low: _Lowering, op: Op, value: Value) -> Node:
    sources = [low.node(source) for source in op.inputs]
    elementwise = [source.shape for source in op.inputs] == [value.shape] and "pool" not in op.name
    if (
        elementwise
        and op.name != "convolution"
        and (node := low.open(op.inputs[0]))
        and node.params
    ):
        # In an activation's place, so that a cfg can be told at which layer it differs.
        node.options["activation"], node.activator = f"torch's {op.name}", op
        return node
    what = "transposed " * bool(op.args.get("transposed")) + op.name
    return Node("foreign", sources, as_shape(value.shape), op, {"what": what})


def _convolution(low: _Lowering, op: Op, value: Value) -> Node | None:
    a, source = op.args, low.spatial(op.args["input"])
    if not source or len(op.inputs) > 1 or a["transposed"] or a["weight"].ndim != 4:
        return None
    y, x = pair(a["padding"])
    pads = tuple(map(int, np.add(a.get("pads", 0), (x, x, y, y))))
    params = low.params(kernel=a["weight"], bias=a["bias"])
    node = graph.convolution(source, op, params, pair(a["stride"]), pads, pair(a["dilation"]))
    while graph.absorb(node):
        pass
    return node


def _pad(low: _Lowering, op: Op, value: Value) -> Node | None:
    source, pads = low.spatial(op.args["self"]), (*op.args["pad"], 0, 0, 0)
    if not source or op.args["value"] != 0 or any(pads[4:]):
        return None
    return graph.affine(source, op, pads=pads[:4])


def _linear(low: _Lowering, op: Op, value: Value) -> Node | None:
    a = op.args
    x, bias = (a["mat1"], a["self"]) if op.name == "addmm" else (a["self"], None)
    if op.inputs != [x] or x.shape[0] != 1 or a.get("alpha", 1) != 1 or a.get("beta", 1) != 1:
        return None
    params = low.params(kernel=a["mat2"].t(), bias=None if bias is None else bias.flatten())
    return Node("connected", [low.node(x)], as_shape(value.shape), op, params=params)


def _batch_norm(low: _Lowering, op: Op, value: Value) -> Node | None:
    a, source = op.args, low.spatial(op.args["input"])
    if not source or len(op.inputs) > 1 or a.get("training"):
        return None
    ones = torch.ones(source.shape[0])
    gamma = ones if a["weight"] is None else a["weight"]
    beta = ones * 0 if a["bias"] is None else a["bias"]
    norm = low.params(gamma=gamma, beta=beta, mean=a["running_mean"], variance=a["running_var"])
    norm.eps = a["eps"]
    node = low.open(a["input"])
    if not node or not node.params or node.params.normalised:
        return Node("batchnorm", [source], source.shape, op, params=norm)
    node.params = Params(node.params.arrays | norm.arrays, norm.eps, node.params.keys | norm.keys)
    return node


def _activation(low: _Lowering, op: Op, value: Value) -> Node | None:
    options = idioms.activation(op)
    if not options or len(op.inputs) > 1:
        return None
    if np.size(options.get("slope", 0)) > 1 and not low.spatial(op.inputs[0]):
        return None
    node = low.open(op.inputs[0])
    if not node or not (node.params or node.kind == "shortcut"):
        node = graph.affine(low.node(op.inputs[0]), op)
    node.options |= options
    node.activator = op
    return node


def _arithmetic(low: _Lowering, op: Op, value: Value) -> Node | None:
    if len(op.inputs) == 2:
        return _combine(low, op, value)
    x, a = op.inputs[0], op.args
    source, other = low.node(x), a.get("other", -1) if a["self"] is x else a["self"]
    if (
        x.shape != value.shape
        or a.get("rounding_mode")
        or (op.name == "div" and a["self"] is not x)
    ):
        return None
    table = torch.as_tensor(other).detach().double().expand(x.shape).reshape(source.shape[0], -1)
    if not (table == table[:, :1]).all():
        return None
    gain, offset = np.ones(len(table)), table[:, 0].numpy()
    if op.name in ("mul", "div", "neg"):
        gain, offset = 1 / offset if op.name == "div" else offset, 0 * gain
    else:  # self ± alpha · other, or other − alpha · self
        scaled_x = (a["self"] is x) == (op.name == "rsub")
        factor = a["alpha"] * (1 if op.name == "add" else -1)
        gain, offset = (gain * factor, offset) if scaled_x else (gain, offset * factor)
    if (node := low.open(x)) and node.params:
        graph.rescale(node, gain, offset)
        return node
    return graph.affine(source, op, gain, offset)


def _combine(low: _Lowering, op: Op, value: Value) -> Node | None:
    a, b = (low.spatial(x) for x in op.inputs)
    if not a or not b or len({len(x.shape) for x in op.inputs}) > 1:
        return None
    if op.name in ("add", "sub") and a.shape == b.shape:
        gain = op.args["alpha"] * (1 if op.name == "add" else -1)
        return Node("shortcut", [a, b if gain == 1 else graph.affine(b, op, gain)], a.shape, op)
    gate, x = sorted((a, b), key=lambda node: math.prod(node.shape))
    c, h, w = x.shape
    if op.name != "mul" or x.shape != as_shape(value.shape):
        return None
    if gate.shape == x.shape:
        return Node("sam", [gate, x], x.shape, op)
    options = {(c, 1, 1): {}, (1, h, w): {"scale_wh": 1}}.get(gate.shape)
    return None if options is None else Node("scale_channels", [gate, x], x.shape, op, options)


def _concatenate(low: _Lowering, op: Op, value: Value) -> Node | None:
    sources = [node for node in map(low.spatial, op.args["tensors"]) if node]
    if len(sources) < len(op.args["tensors"]) or op.args["dim"] % len(value.shape) != 1:
        return None
    return Node("route", sources, as_shape(value.shape), op) if sources[1:] else sources[0]


def _pool(low: _Lowering, op: Op, value: Value) -> Node | None:
    source = low.spatial(op.args["self"])
    return source and pool(source, op, as_shape(value.shape))


def _mean(low: _Lowering, op: Op, value: Value) -> Node | None:
    x, source = op.args["self"], low.node(op.args["self"])
    axes = sorted(axis % len(x.shape) for axis in op.args.get("dim") or ())
    if axes != list(range(2, len(x.shape))) or x.shape[:2] != (1, source.shape[0]):
        return None
    return Node("avgpool", [source], (source.shape[0], 1, 1), op)


def _upsample(low: _Lowering, op: Op, value: Value) -> Node | None:
    source, (c, h, w) = low.spatial(op.args["self"]), as_shape(value.shape)
    factor = h // source.shape[1] if source else 0
    if not source or (h, w) != (factor * source.shape[1], factor * source.shape[2]):
        return None
    if {op.args["scales_h"], op.args["scales_w"]} - {None, factor}:
        return None
    return Node("upsample", [source], (c, h, w), op, {"stride": factor})


def _softmax(low: _Lowering, op: Op, value: Value) -> Node | None:
    source = low.node(op.args["self"])
    whole = value.shape[op.args["dim"]] == math.prod(value.shape)
    return Node("softmax", [source], source.shape, op) if whole else None


_HANDLERS: dict[str, Callable[[_Lowering, Op, Value], Node | None]] = {
    "convolution": _convolution,
    "constant_pad_nd": _pad,
    **dict.fromkeys(("addmm", "mm"), _linear),
    **dict.fromkeys(("native_batch_norm", "_native_batch_norm_legit_no_training"), _batch_norm),
    **dict.fromkeys(("add", "sub", "rsub", "mul", "div", "neg"), _arithmetic),
    "cat": _concatenate,
    **dict.fromkeys(("max_pool2d_with_indices", "adaptive_max_pool2d"), _pool),
    **dict.fromkeys(("avg_pool2d", "_adaptive_avg_pool2d"), _pool),
    "mean": _mean,
    **dict.fromkeys(("upsample_nearest2d", "_upsample_nearest_exact2d"), _upsample),
    "_softmax": _softmax,
}
