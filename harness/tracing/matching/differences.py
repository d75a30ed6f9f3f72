"""Where a model and a cfg of the same structure still compute different things."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from harness.causes import Cause, Difference
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.reference.operations import OPERATIONS
from harness.tracing.lowering.graph import Node, in_order
from harness.tracing.matching.match import REORG_KINDS
from harness.tracing.matching.structure import pool_size

# The options that are compared as they are, each with the value that stands for its absence.
_NEUTRAL_OPTIONS = {
    "stride_x": 1,
    "stride_y": 1,
    "dilation": 1,
    "groups": 1,
    "scale": 1,
    "alpha": 1,
    "beta": 1,
    "temperature": 1,
    "group_id": 0,
    "scale_wh": 0,
}
_NEUTRAL_OPTIONS_BY_KIND = {"upsample": {"stride": 1}, "convolutional": {"padding": 0}}
_CAUSES_BY_KEY = {"stride": Cause.STRIDE, "padding": Cause.PADDING}


@dataclass(frozen=True)
class _Contrast:
    """What each side has, in the words of the message."""

    cause: Cause
    key: str  # of the cfg, to point at its line
    in_cfg: str
    in_model: object


def strip_preprocessing(net: Network, ends: list[Node]) -> list[Difference]:
    """Take a normalisation of the image that the cfg lacks out of the graph, and report it."""
    image, *nodes = in_order(ends)
    readers = [node for node in nodes if node.inputs == [image]]
    if not readers or _starts_by_scaling(net):
        return []
    first = readers[0]
    if first in ends or not _only_scales_channels(first):
        return []
    for node in nodes:
        node.inputs = [image if input_node is first else input_node for input_node in node.inputs]
    message = (
        f"{net.layers[0].place()}: the model normalises the image first, and darknet feeds "
        "this layer plain RGB in 0..1."
    )
    return [Difference(Cause.NORMALISATION, 0, message, "Use `export`, which adds a layer for it.")]


def _starts_by_scaling(net: Network) -> bool:
    """Return whether the cfg's first weights are one number for each channel."""
    if not net.weighted:
        return False
    return net.weighted[0].arrays.get("kernel", ())[1:] == (1, 1, 1)


def _only_scales_channels(node: Node) -> bool:
    if not node.params or node.params.keys or not node.altered:  # its arrays are the model's own
        return False
    is_depthwise = node.options.get("groups") == node.shape[0]
    return is_depthwise and node.shape == node.inputs[0].shape and node.activation == "linear"


def layer_differences(net: Network, layer: Layer, cfg_node: Node, node: Node) -> list[Difference]:
    """Return how the layer, whose node is `cfg_node`, differs from the model's node."""
    if layer.kind in REORG_KINDS and node.moved is not None:
        contrasts = [_reorg_contrast(layer, node.moved)]
    elif layer.kind != node.kind and not node.params:
        what = node.options.get("what", f"[{node.kind}]")
        contrasts = [_Contrast(Cause.OPERATION, "", f"[{layer.kind}]", what)]
    else:
        contrasts = [
            _activation_contrast(net, layer, cfg_node, node),
            _pool_contrast(layer, cfg_node, node),
            _first_option_contrast(layer, node),
        ]
    return [_difference(layer, node, contrast) for contrast in contrasts if contrast]


def _difference(layer: Layer, node: Node, contrast: _Contrast) -> Difference:
    """Describe a contrast, with its place in the cfg and its place in the model."""
    op = node.origin
    if contrast.cause == Cause.ACTIVATION and node.activator:
        op = node.activator
    message = (
        f"{layer.place(contrast.key)}: the cfg has {contrast.in_cfg} and the model "
        f"{contrast.in_model}, at {op.place()}."
    )
    fix = "Make the cfg and the model agree, or use `export`."
    return Difference(contrast.cause, layer.index, message, fix)


def _reorg_contrast(layer: Layer, model_indices: np.ndarray) -> _Contrast | None:
    indices = torch.arange(math.prod(layer.inputs[0])).view(1, *layer.inputs[0])
    cfg_indices = OPERATIONS[layer.kind](layer, indices)[0]
    if np.array_equal(cfg_indices, model_indices):
        return None
    return _Contrast(Cause.OPERATION, "", f"[{layer.kind}]", "another order of the values")


def _activation_contrast(
    net: Network, layer: Layer, cfg_node: Node, node: Node
) -> _Contrast | None:
    if cfg_node.activation == node.activation or squashes(net, layer, node):
        return None
    in_cfg = f"activation={cfg_node.activation}"
    return _Contrast(Cause.ACTIVATION, "activation", in_cfg, node.activation)


def _pool_contrast(layer: Layer, cfg_node: Node, node: Node) -> _Contrast | None:
    """Return how a pool's size or padding differs from the model's, if either does."""
    if layer.kind not in ("maxpool", "local_avgpool"):
        return None
    if pool_size(cfg_node) != pool_size(node):
        return _Contrast(Cause.POOL_SIZE, "size", f"size={pool_size(cfg_node)}", pool_size(node))
    if "zeros" in node.options:
        in_cfg = "padding that is ignored"
        return _Contrast(Cause.POOL_PADDING, "padding", in_cfg, "padding with zeros")
    starts_elsewhere = _first_window_centre(cfg_node) != _first_window_centre(node)
    same_stride = all(layer[key] == node.options[key] for key in ("stride_x", "stride_y"))
    same_input = layer.inputs[0] == node.inputs[0].shape
    ends_elsewhere = same_stride and same_input and layer.shape != node.shape
    if starts_elsewhere or ends_elsewhere:
        in_cfg = f"padding={layer['padding']}"
        return _Contrast(Cause.POOL_PADDING, "padding", in_cfg, node.options["padding"])
    return None


def _first_window_centre(pool: Node) -> int:
    """Return twice the distance from the map's edge to the centre of the first window.

    Unlike the padding, it is the same for a chain of centred pools and for one large pool.
    """
    return pool.options["size"] - 2 * (pool.options["padding"] // 2)


def _first_option_contrast(layer: Layer, node: Node) -> _Contrast | None:
    """Return the first option that differs. One that is absent has its neutral value."""
    neutral_options = _NEUTRAL_OPTIONS | _NEUTRAL_OPTIONS_BY_KIND.get(layer.kind, {})
    for key, neutral in neutral_options.items():
        in_cfg = layer.options.get(key, neutral)
        in_model = node.options.get(key, neutral)
        if in_cfg != in_model:
            cfg_key = key.removesuffix("_x").removesuffix("_y")
            cause = _CAUSES_BY_KEY.get(cfg_key, Cause.OPERATION)
            return _Contrast(cause, cfg_key, f"{cfg_key}={in_cfg}", in_model)
    return None


def squashes(net: Network, layer: Layer, node: Node) -> bool:
    """Return whether the cfg takes a raw head's sigmoid, which the model leaves to its decoder."""
    feeds_new_coords = any(reader.options.get("new_coords") for reader in net.readers[layer.index])
    is_logistic = layer.options.get("activation") == "logistic"
    return feeds_new_coords and is_logistic and node.activation == "linear"
