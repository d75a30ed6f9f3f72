"""A network as an ONNX file. Torch traces the reference module and our decoding of boxes."""

import hashlib
import io
import json
import warnings
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.detection.heads import decode_batch
from harness.errors import BadInput, inapplicable
from harness.formats import onnx_layout as layout
from harness.formats.layer import Layer
from harness.formats.network import Network
from harness.formats.outputs import Output
from harness.formats.params import Params
from harness.formats.weights import FLOAT_BYTES
from harness.reference.module import Darknet

OPSET = 13  # from 2020. The first whose Softmax works along one axis, as a [region] needs
_BATCH = "batch"
_PRODUCER = "darknet-harness"
_DIGEST = "graph_sha256"  # a key of the metadata, which shows that nobody has edited the graph
_GRAPH_BYTES = 16 << 20  # room for the operators and the heads' grids, beside the weights


def plain_outputs(net: Network) -> dict[str, Layer]:
    """Return the layers that a file without decoding returns, by their names in it."""
    if net.heads:
        return {f"head_{head.index}": net.layers[head.input_indices[0]] for head in net.heads}
    *others, last = net.outputs
    return {f"layer_{layer.index}": layer for layer in others} | {layout.OUTPUT: last}


class _Plain(nn.Module):
    """A classifier's scores, a detector's raw heads, or any other network's feature maps."""

    def __init__(self, darknet: Darknet) -> None:
        super().__init__()
        self.darknet = darknet
        self.names = list(plain_outputs(darknet.net))

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        net = self.darknet.net
        found = {layer.index: output for layer, output in self.darknet.outputs(x)}
        outputs = []
        for layer in plain_outputs(net).values():
            is_vector = layer.shape[1:] == (1, 1) and not net.heads
            output = found[layer.index]
            outputs.append(output.flatten(1) if is_vector else output)
        return tuple(outputs)


class _Decoded(nn.Module):
    """A detector that returns its boxes and scores, as `onnx_layout` describes them."""

    def __init__(self, darknet: Darknet) -> None:
        super().__init__()
        self.darknet = darknet
        self.names = [layout.BOXES, layout.CONFS]

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        shape = self.darknet.net.shape
        outputs = self.darknet.outputs(x)
        heads = [decode_batch(layer, y, shape, torch) for layer, y in outputs if layer.is_head]
        centres, sizes, scores = (torch.cat(parts, 1) for parts in zip(*heads, strict=True))
        half_sizes = sizes * 0.5
        corners = torch.cat([centres - half_sizes, centres + half_sizes], 2)
        # OpenCV 4 would put an Unsqueeze's new axis in another place.
        return corners.reshape(-1, int(corners.shape[1]), 1, 4), scores


def require_writable(net: Network, raw_heads: bool) -> None:
    """Refuse a network that no ONNX file can hold. This needs only the cfg, not the weights."""
    weight_bytes = FLOAT_BYTES * net.floats
    if weight_bytes + _GRAPH_BYTES > layout.MAX_BYTES:
        raise BadInput(
            f"{net.file}: its weights take {weight_bytes:,} bytes, and one ONNX file holds at "
            "most 2 GB. Convert it to a checkpoint instead, with -o model.safetensors."
        )
    if not net.heads:
        inapplicable("this network has no heads", raw_heads=raw_heads or None)
    if raw_heads:
        return
    for head in net.heads:
        head.require(
            head["classes"] == net.classes,
            "classes",
            f"expected {net.classes} classes, as in the last head, found {head['classes']}. "
            "Pass --raw-heads to get each head as an output of its own.",
        )


def to_onnx(
    net: Network,
    params: Mapping[int, Params],
    names: Sequence[str],
    fit: str,
    raw_heads: bool = False,
) -> bytes:
    """Return the bytes of an ONNX file, with the class names and the fit in its metadata.

    A detector's file decodes its boxes, unless `raw_heads` asks for the heads' inputs.
    """
    onnx = layout.from_extra("onnx")
    darknet = Darknet(net, {index: _folded(each) for index, each in params.items()})
    module = _Decoded(darknet) if net.heads and not raw_heads else _Plain(darknet)
    traced, output_shapes = _traced(module.eval(), net)
    model = onnx.load_model_from_string(traced)
    _state_sizes(model, output_shapes)
    model.producer_name = _PRODUCER
    model.producer_version = version("darknet-harness")
    metadata = {layout.FIT: fit, _DIGEST: _digest(model)}
    if names:
        metadata[layout.NAMES] = json.dumps(list(names))
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _folded(params: Params) -> Params:
    """Fold a batch norm into its kernel. A [batchnorm] layer has none, and stays as it is."""
    return params.fused() if params.normalised and "kernel" in params.arrays else params


def _traced(module: _Plain | _Decoded, net: Network) -> tuple[bytes, list[list[int]]]:
    """Export the module with torch's older, tracing exporter. Also return its outputs' shapes.

    The newer one needs two more packages, starts at opset 18, and is far slower.
    """
    file: Any = io.BytesIO()
    outputs: list[Tensor] = []
    module.register_forward_hook(lambda _module, _inputs, returned: outputs.extend(returned))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # that it is the older one, and that sizes become fixed
        torch.onnx.export(
            module,
            (torch.zeros(1, *net.shape),),
            file,
            dynamo=False,
            opset_version=OPSET,
            input_names=[layout.INPUT],
            output_names=module.names,
            dynamic_axes={name: {0: _BATCH} for name in (layout.INPUT, *module.names)},
        )
    return file.getvalue(), [list(output.shape) for output in outputs]


def _state_sizes(model: Any, output_shapes: list[list[int]]) -> None:
    """Write the outputs' sizes into the model.

    Torch leaves open every size that follows a reshape, though only the batch's can vary.
    """
    for output, shape in zip(model.graph.output, output_shapes, strict=True):
        axes = output.type.tensor_type.shape.dim
        del axes[:]
        axes.add(dim_param=_BATCH)
        for size in shape[1:]:
            axes.add(dim_value=size)


def _digest(model: Any) -> str:
    return hashlib.sha256(model.graph.SerializeToString()).hexdigest()


def onnx_output(path: Path) -> Output:
    """Return an output that may replace only an ONNX file of ours whose graph is unedited."""

    def may_replace(old: Path) -> bool:
        onnx = layout.from_extra("onnx")
        from google.protobuf.message import DecodeError

        if old.stat().st_size > layout.MAX_BYTES:
            return False
        try:
            model = onnx.load_model_from_string(old.read_bytes())
        except DecodeError:
            return False
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        return metadata.get(_DIGEST) == _digest(model)

    return Output(path, "an ONNX file as darknet-harness wrote it", may_replace)
