"""Operations with weights: convolutions, linear layers and batch norms."""

import math

import numpy as np
import torch
from torch.nn import functional as F

from harness.formats.params import Params
from harness.tracing.lowering import graph, movement, upsampling
from harness.tracing.lowering.borders import convolution_with_border
from harness.tracing.lowering.graph import Node
from harness.tracing.lowering.handlers.lowering import Lowering, as_shape
from harness.tracing.lowering.pools import pair
from harness.tracing.recording.record import Op, Value


def convolution(low: Lowering, op: Op, value: Value) -> Node | None:
    a = op.args
    if op.inputs != [a["input"]]:
        return None
    if a["weight"].ndim == 3:
        return _across_channels(low, op, value)
    source = low.spatial(a["input"])
    if not source or a["weight"].ndim != 4:
        return None
    params = low.params(kernel=a["weight"], bias=a["bias"])
    if a["transposed"]:
        return _transposed(source, op, params)
    stride = pair(a["stride"])
    if "reach" in a:
        return convolution_with_border(source, op, params, stride, a["pads"], a["reach"])
    y, x = pair(a["padding"])
    pads = tuple(map(int, np.add(a.get("pads", 0), (x, x, y, y))))
    node = graph.convolution(source, op, params, stride, pads, pair(a["dilation"]))
    while graph.absorb(node):
        pass
    return node


def _across_channels(low: Lowering, op: Op, value: Value) -> Node | None:
    """A 1-D convolution over a pooled map's channels, as in ECA, is a banded 1×1 kernel."""
    a = op.args
    source = low.node(a["input"])
    if source.shape[1:] != (1, 1) or value.shape[0] != 1 or a["transposed"]:
        return None
    inputs = source.shape[0]
    outputs = math.prod(value.shape)
    if not graph.fits((outputs, inputs)):
        return graph.oversized(source, (outputs, 1, 1), op, "a 1-D convolution", (outputs, inputs))
    impulses = torch.eye(inputs).view(inputs, *a["input"].shape[1:])
    window = a["stride"], a["padding"], a["dilation"], a["groups"]
    responses = F.conv1d(impulses, a["weight"].detach().float(), None, *window)
    params = low.params(kernel=a["weight"], bias=a["bias"])
    params.arrays["kernel"] = responses.reshape(inputs, outputs, 1, 1).transpose(0, 1).numpy()
    if "bias" in params.arrays:
        params.arrays["bias"] = params.arrays["bias"].repeat(value.shape[2])
    node = graph.convolution(source, op, params)
    node.altered = True
    return node


def _transposed(source: Node, op: Op, params: Params) -> Node | None:
    """It is a plain convolution, with the kernel turned round, of the input spaced out by zeros."""
    a = op.args
    factor, factor_x = pair(a["stride"])
    if factor != factor_x or pair(a["dilation"]) != (1, 1):
        return None
    inputs, per_group, rows, columns = a["weight"].shape
    groups = a["groups"]
    by_group = params.arrays["kernel"].reshape(groups, -1, per_group, rows, columns)
    turned = by_group.swapaxes(1, 2)[..., ::-1, ::-1]
    params.arrays["kernel"] = turned.reshape(-1, inputs // groups, rows, columns).copy()

    pads: list[int] = []
    for axis, size in ((1, columns), (0, rows)):
        before = size - 1 - pair(a["padding"])[axis]
        # The spacing has already left factor − 1 zeros after the last cell.
        pads += [before, before + pair(a["output_padding"])[axis] - (factor - 1)]
    if min(pads) < 0:
        return None
    spaced = upsampling.spaced(source, op, factor) if factor > 1 else source
    node = graph.convolution(spaced, op, params, pads=tuple(pads))
    node.altered = True
    return node


def linear(low: Lowering, op: Op, value: Value) -> Node | None:
    a = op.args
    x = a["mat1"] if op.name == "addmm" else a["self"]
    if op.inputs != [x] or x.shape[0] != 1 or a.get("alpha", 1) != 1 or a.get("beta", 1) != 1:
        return None
    bias = a["self"].flatten() if op.name == "addmm" else None
    params = low.params(kernel=a["mat2"].t(), bias=bias)
    node = Node("connected", [low.node(x)], as_shape(value.shape), op, params=params)
    _absorb_flattening(low, x, node, params)
    _absorb_average(node, params)
    return node


def _absorb_flattening(low: Lowering, x: Value, node: Node, params: Params) -> None:
    """A map that is flattened in another order, as in models from Keras, permutes the weights."""
    flat = node.sources[0]
    source = low.nodes[movement.root(x)]
    if flat is source or flat.moved is None or (low.literal and flat.kind != "foreign"):
        return
    order = np.argsort(flat.moved.ravel())
    if np.array_equal(flat.moved.ravel()[order], np.arange(math.prod(source.shape))):
        params.arrays["kernel"] = params.arrays["kernel"].take(order, axis=1)
        node.sources = [source]
        node.altered = True


def _absorb_average(node: Node, params: Params) -> None:
    """Fold in an adaptive pool that darknet lacks, as AlexNet and VGG have at other sizes."""
    pool = node.sources[0]
    if not pool.shares:
        return
    kernel = params.arrays["kernel"]
    if not graph.fits((len(kernel), *pool.sources[0].shape), kernel.size):
        return
    by_row, by_column = (torch.from_numpy(shares).float() for shares in pool.shares)
    cells = torch.from_numpy(kernel).view(-1, *pool.shape[1:])
    folded = torch.einsum("nij,jx->nix", cells, by_column).transpose(1, 2) @ by_row
    params.arrays["kernel"] = folded.transpose(1, 2).reshape(len(kernel), -1).numpy()
    node.sources = list(pool.sources)
    node.altered = True


def batch_norm(low: Lowering, op: Op, value: Value) -> Node | None:
    a = op.args
    source = low.spatial(a["input"])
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
