"""What a checkpoint's keys and attributes reveal about the code that trained it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from harness.causes import Cause, Difference
from harness.checkpoint.load import Checkpoint
from harness.checkpoint.units import HEAD
from harness.checkpoint.unpickle import attributes
from harness.formats.decoding import Decoding, decoding_differences
from harness.formats.network import Network
from harness.formats.params import Params
from harness.sources.source import Source

_ACTIVATIONS = {"SiLU": "swish", "Mish": "mish", "LeakyReLU": "leaky", "ReLU": "relu"}
_ACTIVATIONS |= {"ReLU6": "relu6", "Hardswish": "hard-swish"}


@dataclass(frozen=True)
class CodeBase:
    name: str
    eps: float = 1e-5
    other_eps: float | None = None  # which the same keys may also mean
    v5: bool = False  # always decodes boxes as YOLOv5 does
    ignores_scale: bool = False  # scale_x_y
    pads_pool_with_zeros: bool = False


def recognise(checkpoint: Checkpoint) -> CodeBase | None:
    def has(pattern: str) -> bool:
        return any(re.match(pattern, key) for key in checkpoint.tensors)

    top = checkpoint.top
    if has(r"module_list\.\d+\.Conv2d\."):
        if sum(str(key).startswith("best_fitness") for key in top) > 1:
            return CodeBase("WongKinYiu/PyTorch_YOLOv4", 1e-4, v5=True, pads_pool_with_zeros=True)
        if top.get("epoch") == -1 and top.get("best_fitness", 0) is None:
            name = "ultralytics/yolov3 (archive), in a file that it converted from darknet"
            return CodeBase(name, 1e-5, 1e-4)
        return CodeBase("ultralytics/yolov3 (archive)", 1e-4, 1e-5, False, True, True)
    if has(r"module_list\.\d+\.conv_\d+\."):
        return CodeBase("eriklindernoren/PyTorch-YOLOv3", 1e-5, None, False, True, True)
    if has(r"model\.\d+\.m\.0\.weight") and has(r"model\.\d+\.anchors"):
        return CodeBase("ultralytics/yolov5 and its relatives", 1e-3, v5=True)
    if has(r"yolo_head") and has(r"backbone\."):
        return CodeBase("bubbliiiing's YOLOv4", ignores_scale=True)
    return None


def possible_epsilons(source: Source) -> tuple[tuple[float, ...], str]:
    """What the code bases that fit the keys use, likeliest first, and their names. Or nothing."""
    base = recognise(source.checkpoint) if source.checkpoint else None
    if not base:
        return (), ""
    return (base.eps, *filter(None, [base.other_eps])), base.name


def differences(
    checkpoint: Checkpoint, base: CodeBase | None, net: Network, params: dict[int, Params]
) -> list[Difference]:
    """Where the cfg says something other than the checkpoint does."""
    found = list(_module_differences(checkpoint, net, params))
    for head in (head for head in net.heads if head.kind == "yolo"):
        wanted = Decoding.of(net, head)
        feeder = params.get(head.sources[0], Params({}))
        stride = net.shape[2] / head.shape[2]
        if (anchors := _anchors(checkpoint, head.index, feeder.key, stride)) is not None:
            wanted.anchors = anchors
        if base and base.v5:
            wanted.v5, wanted.scale = True, 2.0
        elif base and base.ignores_scale and not wanted.v5:
            wanted.scale = 1.0
        found += decoding_differences(net, head, wanted, base.name if base else "the checkpoint")
    return found


def _anchors(checkpoint: Checkpoint, index: int, feeder: str, stride: float) -> np.ndarray | None:
    """In pixels. Only the tensor is current: training may have replaced the yaml's anchors."""
    head = HEAD.fullmatch(feeder)
    if head and (key := f"{head[1]}anchors") in checkpoint.tensors:
        table, number = checkpoint.tensors[key].float().numpy(), int(head[2])
        return table[number] * stride if table.ndim == 3 and number < len(table) else None
    for key, tensor in checkpoint.tensors.items():
        if re.fullmatch(rf"module_list\.{index}\.yolo_\d+\.anchors", key) and tensor.ndim == 2:
            return tensor.float().numpy()
    return None


def _module_differences(
    checkpoint: Checkpoint, net: Network, params: dict[int, Params]
) -> Iterator[Difference]:
    """A pickled model also records its strides, and the activation beside each convolution."""
    for layer in net.weighted if checkpoint.modules else ():
        path = params[layer.index].key.rpartition(".")[0]
        stride = attributes(checkpoint.modules.get(path)).get("stride")
        if layer.kind != "convolutional" or not isinstance(stride, tuple):
            continue
        if stride != (layer["stride_y"], layer["stride_x"]):
            message = (
                f"{layer.place('stride')}: the cfg has stride={layer['stride']}, {path} {stride}."
            )
            yield Difference(Cause.STRIDE, layer.index, message, "Give the cfg the model's stride.")
        parent = checkpoint.modules.get(path.rpartition(".")[0])
        siblings = list(attributes(attributes(parent).get("_modules")).values())
        name = _ACTIVATIONS.get(type(siblings[-1]).__name__) if 1 < len(siblings) < 4 else None
        if name == "leaky" and (slope := attributes(siblings[-1]).get("negative_slope")) != 0.1:
            name = "relie" if slope == 0.01 else f"leaky with slope {slope}"
        if name and layer["activation"] not in (name, "linear"):
            message = (
                f"{layer.place('activation')}: the cfg has activation={layer['activation']}, and "
                f"the pickled model {name}."
            )
            yield Difference(
                Cause.ACTIVATION, layer.index, message, "Give the cfg the model's activation."
            )
