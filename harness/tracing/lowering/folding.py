"""Fold a linear step into the weights of the node next to it, so that it needs no layer.

Each function changes the node that it is given, and only where the result is exact.
"""

import math

import numpy as np
import torch

from harness.formats.params import per_filter
from harness.tracing.lowering import graph
from harness.tracing.lowering.graph import Node


def rescale(node: Node, gain: np.ndarray, offset: np.ndarray) -> None:
    """Make a node with no activation give gain · y + offset, for each channel's y."""
    assert node.params
    arrays = node.params.arrays
    gain = gain.astype(np.float32)
    offset = offset.astype(np.float32)
    if node.params.normalised:
        arrays["gamma"] = arrays["gamma"] * gain
        arrays["beta"] = arrays["beta"] * gain + offset
    else:
        arrays["kernel"] = arrays["kernel"] * per_filter(gain, arrays["kernel"])
        arrays["bias"] = arrays.get("bias", 0) * gain + offset
    node.altered = True


def fold_into_convolution(node: Node) -> None:
    """Fold the shuffles and the synthetic 1×1 layers that a convolution reads into its kernel."""
    if node.kind != "convolutional" or node.options["groups"] > 1:
        return
    while True:
        previous = node.inputs[0]
        if previous.reordered:
            _fold_reordering(node, *previous.reordered)
        elif _can_fold_pointwise(node, previous):
            _fold_pointwise(node, previous)
        else:
            return


def _fold_reordering(node: Node, unordered: Node, positions: np.ndarray) -> None:
    assert node.params
    kernel = node.params.arrays["kernel"]
    _read_instead(node, unordered, kernel[:, np.argsort(positions)])


def _can_fold_pointwise(node: Node, previous: Node) -> bool:
    params = previous.params
    if previous.kind != "convolutional" or not params:
        return False
    is_synthetic = previous.altered and not params.keys
    is_pointwise = previous.options["size"] == 1 and previous.shape == previous.inputs[0].shape
    is_linear = previous.activation == "linear" and not params.normalised
    # After folding, the padding's zeros would be shifted along with the map.
    shifts_padding = node.options["padding"] and np.any(params.arrays.get("bias", 0))
    return is_synthetic and is_pointwise and is_linear and not shifts_padding


def _fold_pointwise(node: Node, previous: Node) -> None:
    assert node.params and previous.params
    arrays = node.params.arrays
    kernel = arrays["kernel"]
    offset = previous.params.arrays.get("bias")
    if offset is not None and offset.any():
        arrays["bias"] = arrays.get("bias", 0) + kernel.sum((2, 3)) @ offset

    groups = previous.options["groups"]
    matrix = previous.params.arrays["kernel"][:, :, 0, 0]
    matrix_by_group = matrix.reshape(groups, -1, matrix.shape[1])
    kernel_by_group = kernel.reshape(len(kernel), groups, -1, *kernel.shape[2:])
    folded = np.einsum("ngchw,gcd->ngdhw", kernel_by_group, matrix_by_group)
    _read_instead(node, previous.inputs[0], folded.reshape(kernel.shape))


def fold_flattening(node: Node, unflattened: Node) -> None:
    """Permute a connected node's weights, if it reads a map that was flattened in another order.

    Models from Keras flatten with the channels last.
    """
    assert node.params
    flat = node.inputs[0]
    if flat is unflattened or flat.moved is None:
        return
    indices = flat.moved.ravel()
    order = np.argsort(indices)
    is_permutation = np.array_equal(indices[order], np.arange(math.prod(unflattened.shape)))
    if is_permutation:
        _read_instead(node, unflattened, node.params.arrays["kernel"].take(order, axis=1))


def fold_adaptive_average(node: Node) -> None:
    """Fold an adaptive average pool that darknet lacks into the connected node that reads it.

    AlexNet and VGG have such a pool at any size but their own.
    """
    assert node.params
    pool = node.inputs[0]
    if not pool.shares:
        return
    unpooled = pool.inputs[0]
    kernel = node.params.arrays["kernel"]
    if not graph.is_affordable((len(kernel), *unpooled.shape), kernel.size):
        return
    row_shares, column_shares = (torch.from_numpy(shares).float() for shares in pool.shares)
    maps = torch.from_numpy(kernel).view(-1, *pool.shape[1:])
    widened = torch.einsum("nij,jx->nix", maps, column_shares)
    folded = (widened.transpose(1, 2) @ row_shares).transpose(1, 2)
    _read_instead(node, unpooled, folded.reshape(len(kernel), -1).numpy())


def _read_instead(node: Node, input_node: Node, kernel: np.ndarray) -> None:
    """Give the node an earlier input, and the kernel that makes up for what is skipped."""
    assert node.params
    node.params.arrays["kernel"] = kernel
    node.inputs = [input_node]
    node.altered = True
