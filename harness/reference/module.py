"""A network as a trainable nn.Module."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.errors import BadInput
from harness.formats.decoding import Decoding
from harness.formats.layer import IMAGE, Layer
from harness.formats.network import Network
from harness.formats.params import KERNEL_TENSORS, NORM_TENSORS, Params
from harness.reference.activations import ACTIVATE
from harness.reference.operations import OPERATIONS

Observer = Callable[[Layer, Tensor], None]  # gets each activation's input
# Each array's name in a Block's state dict.
KEYS = {
    **{ours: f"conv.{theirs}" for theirs, ours in KERNEL_TENSORS.items()},
    **{ours: f"bn.{theirs}" for theirs, ours in NORM_TENSORS.items()},
    "mix": "mix",
}
_DEFAULT_DROPOUT = 0.5  # parser.c:parse_dropout


class Local(nn.Module):
    """A convolution with its own kernel at every position."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        dilation = 1
        self.window = (
            layer["size"],
            dilation,
            layer["pad"],
            layer["stride"],
        )  # as F.unfold takes it

    def forward(self, x: Tensor) -> Tensor:
        windows = F.unfold(x, *self.window)
        # The axes are b: batch, k: value in a window, l: position, and n: filter.
        y = torch.einsum("bkl,lnk->bnl", windows, self.weight.flatten(2))
        return y.reshape(-1, *self.bias.shape) + self.bias


def _kernel_module(layer: Layer, bias: bool) -> nn.Module:
    """Return the module that applies the layer's kernel. Its tensors are yet to be set."""
    if layer.kind == "local":
        return Local(layer)
    if layer.kind == "connected":
        outputs, inputs = layer.arrays["kernel"]
        return nn.Linear(inputs, outputs, bias, device="meta")
    return nn.Conv2d(
        in_channels=layer.inputs[0][0],
        out_channels=layer["filters"],
        kernel_size=layer["size"],
        stride=(layer["stride_y"], layer["stride_x"]),
        padding=layer["padding"] * layer["dilation"],
        dilation=layer["dilation"],
        groups=layer["groups"],
        bias=bias,
        device="meta",
    )


def _set_tensor(module: nn.Module, key: str, tensor: Tensor) -> None:
    """Make `tensor` itself, not a copy, the module's tensor under a key such as `bn.weight`."""
    owner, _, attribute = key.rpartition(".")
    setattr(module.get_submodule(owner), attribute, tensor)


class Block(nn.Module):
    """One layer. Its tensors share memory with the arrays that it is given."""

    def __init__(self, layer: Layer, params: Params | None = None) -> None:
        super().__init__()
        self.layer = layer
        params = params or Params({})
        self.conv: nn.Module | None = None
        self.bn: nn.BatchNorm2d | None = None
        if "kernel" in params.arrays:
            self.conv = _kernel_module(layer, "bias" in params.arrays)
        if params.normalised:
            self.bn = nn.BatchNorm2d(layer.shape[0], params.eps)
        for name, array in params.arrays.items():
            tensor = torch.from_numpy(array)
            is_buffer = name in ("mean", "variance")
            _set_tensor(self, KEYS[name], tensor if is_buffer else nn.Parameter(tensor))

    def linear(self, *inputs: Tensor) -> Tensor:
        """Return the output before the batch norm and the activation."""
        if self.conv is None:
            extra = {"mix": self.mix} if "mix" in self.layer.arrays else {}
            return OPERATIONS[self.layer.kind](self.layer, *inputs, **extra)
        if self.layer.kind == "connected":
            return self.conv(inputs[0].flatten(1))[:, :, None, None]
        return self.conv(inputs[0])

    def activate(self, x: Tensor) -> Tensor:
        return ACTIVATE[self.layer.options.get("activation", "linear")](x)

    def forward(self, *inputs: Tensor, observe: Observer | None = None) -> Tensor:
        x = self.linear(*inputs)
        if self.layer.kind == "dropout" and self.training:
            probability = self.layer.section.values.get("probability", _DEFAULT_DROPOUT)
            x = F.dropout(x, float(probability))
        if self.bn:
            x = self.bn(x)
        if observe:
            observe(self.layer, x)
        return self.activate(x)


class Darknet(nn.Module):
    """A darknet network as a PyTorch module, which takes RGB in 0..1.

    A detector returns a list with each head's raw input. Any other network returns its output, or
    a list if it has several.

    Attributes:
        layers: A module for each section after [net]. Any module may be put in the place of one.
        names: The classes' names. Empty if they are not known.
        files: The files that it was read from.
    """

    def __init__(self, net: Network, params: Mapping[int, Params]) -> None:
        super().__init__()
        self.net = net
        self.names: list[str] = []
        self.files: list[Path] = []
        # Whether the files already suggested other input, which `save` then does not ask about.
        self.came_with_input_doubt = False
        self.layers = nn.ModuleList()
        for layer in net.layers:
            owner = layer.options.get("owner", layer.index)
            block = Block(layer, params.get(owner))
            if owner != layer.index:  # share_index: the same tensors, with its own stride
                for key, tensor in self.layers[owner].named_parameters():
                    _set_tensor(block, key, tensor)
            self.layers.append(block)
        self.eval()

    @property
    def blocks(self) -> list[Block]:
        """The layers that have not been replaced by other modules."""
        return [part for part in self.layers if isinstance(part, Block)]

    @property
    def anchors(self) -> list[np.ndarray]:
        """Each head's anchors, with one (width, height) in pixels a row."""
        anchored = [head for head in self.net.heads if "mask" in head.options]
        return [Decoding.of(self.net, head).anchors for head in anchored]

    def outputs(self, x: Tensor, observe: Observer | None = None) -> Iterator[tuple[Layer, Tensor]]:
        """Yield each layer with its output in turn, holding only those that are still needed."""
        if len(self.layers) != len(self.net.layers):
            raise BadInput(
                f"Expected a module for each of the {len(self.net.layers)} layers of "
                f"{self.net.file}, found {len(self.layers)}. Routes count layers, so remove one "
                "with nn.Identity, and add one with nn.Sequential."
            )
        held = {IMAGE: x}
        for layer, part in zip(self.net.layers, self.layers, strict=True):
            inputs = [held[index] for index in layer.input_indices]
            limit = self.net.size_limits.get(layer.index)
            if limit and isinstance(part, Block):
                limit.require_fit(layer, inputs[0].shape)
            held[layer.index] = part(*inputs, observe=observe) if observe else part(*inputs)
            yield layer, held[layer.index]
            for index in self.net.finished_outputs(layer):
                del held[index]

    def forward(self, x: Tensor) -> list[Tensor] | Tensor:
        if self.net.heads:
            wanted = [head.input_indices[0] for head in self.net.heads]
        else:
            wanted = [layer.index for layer in self.net.outputs]
        found = [output for layer, output in self.outputs(x) if layer.index in wanted]
        if self.net.heads or len(found) > 1:
            return found
        is_vector = self.net.output.shape[1:] == (1, 1)
        return found[0].flatten(1) if is_vector else found[0]
