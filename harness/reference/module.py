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


class Local(nn.Module):
    """A convolution with its own kernel at every position."""

    weight: Tensor
    bias: Tensor

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.window = layer["size"], 1, layer["pad"], layer["stride"]

    def forward(self, x: Tensor) -> Tensor:
        y = torch.einsum("bkl,lnk->bnl", F.unfold(x, *self.window), self.weight.flatten(2))
        return y.reshape(-1, *self.bias.shape) + self.bias


def _kernel_module(layer: Layer, bias: bool) -> nn.Module:
    if layer.kind == "local":
        return Local(layer)
    if layer.kind == "connected":
        outputs, inputs = layer.arrays["kernel"]
        return nn.Linear(inputs, outputs, bias, "meta")
    return nn.Conv2d(
        layer.inputs[0][0],
        layer["filters"],
        layer["size"],
        (layer["stride_y"], layer["stride_x"]),
        layer["padding"] * layer["dilation"],
        layer["dilation"],
        layer["groups"],
        bias,
        device="meta",
    )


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
            owner, _, attribute = KEYS[name].rpartition(".")
            tensor = torch.from_numpy(array)
            value = tensor if name in ("mean", "variance") else nn.Parameter(tensor)
            setattr(self.get_submodule(owner), attribute, value)

    def linear(self, *xs: Tensor) -> Tensor:
        """The output before the batch norm and the activation."""
        if self.conv is None:
            extra = {"mix": self.mix} if "mix" in self.layer.arrays else {}
            return OPERATIONS[self.layer.kind](self.layer, *xs, **extra)
        connected = self.layer.kind == "connected"
        y: Tensor = self.conv(xs[0].flatten(1))[:, :, None, None] if connected else self.conv(xs[0])
        return y

    def activate(self, x: Tensor) -> Tensor:
        return ACTIVATE[self.layer.options.get("activation", "linear")](x)

    def forward(self, *xs: Tensor, observe: Observer | None = None) -> Tensor:
        x = self.linear(*xs)
        if self.layer.kind == "dropout" and self.training:
            x = F.dropout(x, float(self.layer.section.values.get("probability", 0.5)))
        x = self.bn(x) if self.bn else x
        if observe:
            observe(self.layer, x)
        return self.activate(x)


class Darknet(nn.Module):
    """Takes RGB in 0..1. A detector returns each head's raw input, any other its output or outputs.

    Attributes:
        layers: A module for each section after [net]. Any module may be put in the place of one.
        names: The classes' names. Empty if they are not known.
        files: Those that it was read from.
    """

    def __init__(self, net: Network, params: Mapping[int, Params]) -> None:
        super().__init__()
        self.net = net
        self.names: list[str] = []
        self.files: list[Path] = []
        self.layers = nn.ModuleList()
        for layer in net.layers:
            owner = layer.options.get("owner", layer.index)
            block = Block(layer, params.get(owner))
            if owner != layer.index:  # share_index: the same tensors, with its own stride
                for name, tensor in self.layers[owner].named_parameters():
                    module, _, attribute = name.rpartition(".")
                    setattr(block.get_submodule(module), attribute, tensor)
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
        """Each layer's output in turn, holding only those that are still needed."""
        if len(self.layers) != len(self.net.layers):
            raise BadInput(
                f"Expected a module for each of the {len(self.net.layers)} layers of "
                f"{self.net.file}, found {len(self.layers)}. Routes count layers, so remove one "
                "with nn.Identity, and add one with nn.Sequential."
            )
        held = {IMAGE: x}
        for layer, part in zip(self.net.layers, self.layers, strict=True):
            inputs = [held[i] for i in layer.sources]
            held[layer.index] = part(*inputs, observe=observe) if observe else part(*inputs)
            yield layer, held[layer.index]
            for i in self.net.spent(layer):
                del held[i]

    def forward(self, x: Tensor) -> list[Tensor] | Tensor:
        wanted = [head.sources[0] for head in self.net.heads] or [x.index for x in self.net.outputs]
        found = [y for layer, y in self.outputs(x) if layer.index in wanted]
        if self.net.heads or len(found) > 1:
            return found
        return found[0].flatten(1) if self.net.output.shape[1:] == (1, 1) else found[0]
