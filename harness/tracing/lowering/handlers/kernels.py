"""Operations with weights: convolutions, linear layers and batch norms."""

import math

import numpy as np
import torch
from torch.nn import functional as F

from harness.formats.params import Params
from harness.tracing.lowering import folding, graph, upsampling
from harness.tracing.lowering.borders import convolution_with_border
from harness.tracing.lowering.graph import NO_PADS, Node
from harness.tracing.lowering.handlers.context import Context, as_shape
from harness.tracing.lowering.idioms import both_axes
from harness.tracing.recording.record import Op, Value


def convolution(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a convolution, with any padding that `idioms.simplified` has merged into it."""
    args = op.args
    if op.inputs != [args["input"]]:  # its weights depend on the image
        return None
    if args["weight"].ndim == 3:
        return _across_channels(context, op, result)
    input_node = context.feature_map(args["input"])
    if not input_node or args["weight"].ndim != 4:
        return None
    params = context.params(kernel=args["weight"], bias=args["bias"])
    if args["transposed"]:
        return _transposed(input_node, op, params)
    stride = both_axes(args["stride"])
    if "reach" in args:
        return convolution_with_border(input_node, op, params, stride, args["pads"], args["reach"])
    pad_y, pad_x = both_axes(args["padding"])
    left, right, top, bottom = args.get("pads", NO_PADS)
    pads = (left + pad_x, right + pad_x, top + pad_y, bottom + pad_y)
    node = graph.convolution(input_node, op, params, stride, pads, both_axes(args["dilation"]))
    folding.fold_into_convolution(node)
    return node


def _across_channels(context: Context, op: Op, result: Value) -> Node | None:
    """Lower a 1-D convolution over a pooled map's channels, as in ECA, to a banded 1×1 kernel."""
    args = op.args
    input_node = context.node(args["input"])
    if input_node.shape[1:] != (1, 1) or result.shape[0] != 1 or args["transposed"]:
        return None
    inputs = input_node.shape[0]
    outputs = math.prod(result.shape)
    matrix_shape = (outputs, inputs)
    if not graph.is_affordable(matrix_shape):
        return graph.oversized(input_node, (outputs, 1, 1), op, "a 1-D convolution", matrix_shape)
    # The response to an input with a single 1 is that input's column of the matrix.
    impulses = torch.eye(inputs).view(inputs, *args["input"].shape[1:])
    window = {name: args[name] for name in ("stride", "padding", "dilation", "groups")}
    responses = F.conv1d(impulses, args["weight"].detach().float(), **window)
    params = context.params(kernel=args["weight"], bias=args["bias"])
    params.arrays["kernel"] = responses.reshape(inputs, outputs, 1, 1).transpose(0, 1).numpy()
    if "bias" in params.arrays:
        params.arrays["bias"] = params.arrays["bias"].repeat(result.shape[2])
    node = graph.convolution(input_node, op, params)
    node.altered = True
    return node


def _transposed(input_node: Node, op: Op, params: Params) -> Node | None:
    """Lower a transposed convolution to a plain one, of the input spaced out by zeros."""
    stride, stride_x = both_axes(op.args["stride"])
    if stride != stride_x or both_axes(op.args["dilation"]) != (1, 1):
        return None
    pads = (*_transposed_pads(op, stride, axis=1), *_transposed_pads(op, stride, axis=0))
    if min(pads) < 0:
        return None
    params.arrays["kernel"] = _transposed_kernel(params.arrays["kernel"], op.args["groups"])
    spaced = upsampling.spaced(input_node, op, stride) if stride > 1 else input_node
    node = graph.convolution(spaced, op, params, pads=pads)
    node.altered = True
    return node


def _transposed_pads(op: Op, stride: int, axis: int) -> tuple[int, int]:
    """Return the plain convolution's padding before and after the rows (0) or the columns (1)."""
    size = op.args["weight"].shape[2 + axis]
    before = size - 1 - both_axes(op.args["padding"])[axis]
    trailing_zeros = stride - 1  # which the spacing has already left after the last cell
    after = before + both_axes(op.args["output_padding"])[axis] - trailing_zeros
    return before, after


def _transposed_kernel(kernel: np.ndarray, groups: int) -> np.ndarray:
    """Swap each group's inputs with its filters, and turn each window by half a turn."""
    inputs, filters_per_group, rows, columns = kernel.shape
    by_group = kernel.reshape(groups, -1, filters_per_group, rows, columns)
    turned = by_group.swapaxes(1, 2)[..., ::-1, ::-1]
    return turned.reshape(-1, inputs // groups, rows, columns).copy()


def linear(context: Context, op: Op, result: Value) -> Node | None:
    """Lower `addmm(self, mat1, mat2)`, whose `self` is the bias, or `mm(self, mat2)`."""
    args = op.args
    has_bias = op.name == "addmm"
    operand = args["mat1"] if has_bias else args["self"]
    is_scaled = args.get("alpha", 1) != 1 or args.get("beta", 1) != 1
    if op.inputs != [operand] or operand.shape[0] != 1 or is_scaled:
        return None
    bias = args["self"].flatten() if has_bias else None
    params = context.params(kernel=args["mat2"].t(), bias=bias)
    input_node = context.node(operand)
    node = Node("connected", [input_node], as_shape(result.shape), op, params=params)
    if not context.literal or input_node.kind == "foreign":
        folding.fold_flattening(node, context.root_node(operand))
    folding.fold_adaptive_average(node)
    return node


def batch_norm(context: Context, op: Op, result: Value) -> Node | None:
    """Give the batch norm to the layer before it, or else make it a layer of its own."""
    args = op.args
    input_node = context.feature_map(args["input"])
    if not input_node or len(op.inputs) > 1 or args.get("training"):
        return None
    channels = input_node.shape[0]
    norm = context.params(
        gamma=torch.ones(channels) if args["weight"] is None else args["weight"],
        beta=torch.zeros(channels) if args["bias"] is None else args["bias"],
        mean=args["running_mean"],
        variance=args["running_var"],
    )
    norm.eps = args["eps"]
    weights = input_node.params
    if not context.extendable(args["input"]) or not weights or weights.normalised:
        return Node("batchnorm", [input_node], input_node.shape, op, params=norm)
    input_node.params = Params(weights.arrays | norm.arrays, norm.eps, weights.keys | norm.keys)
    return input_node
