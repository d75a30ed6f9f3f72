"""Check that a checkpoint's units have the shapes of their layers, and explain it if not."""

from dataclasses import dataclass

from harness.checkpoint.load import Checkpoint
from harness.checkpoint.units import Signature, Unit, describe, main_shape, signature
from harness.console import listed
from harness.errors import BadInput
from harness.formats.editing import has_scaling_layer
from harness.formats.layer import KERNEL_AXES, Layer
from harness.formats.network import Network

SCALING_ADVICE = "Pass the --mean and --std that this cfg was written with, or --model."
MAX_LISTED_UNITS = 4  # in one message


@dataclass
class ShapeCheck:
    """Holds one checkpoint's units against one cfg's layers."""

    checkpoint: Checkpoint
    net: Network
    layers: list[Layer]  # those that the checkpoint has to fill
    fused: bool  # the checkpoint's batch norms are already folded into its kernels

    def wanted(self, layer: Layer) -> Signature:
        """Return the signature that this layer's unit must have."""
        return signature(main_shape(layer), "variance" in layer.arrays and not self.fused)

    def matches(self, layer: Layer, unit: Unit) -> bool:
        same_kind = ("kernel" in unit.keys) == ("kernel" in layer.arrays)
        return same_kind and unit.signature == self.wanted(layer)

    def require_match(self, layer: Layer, unit: Unit) -> None:
        """Raise BadInput unless the unit has every tensor of the layer, each in its shape."""
        if not self.matches(layer, unit):
            raise self.mismatch(layer, unit)
        if "kernel" in unit.keys and not unit.normalised and "bias" not in unit.keys:
            # Darknet always has a bias here, so a lost tensor is likelier than bias=False.
            raise BadInput(
                f"{layer.place()}: expected a bias or a batch norm for {unit}, found none in "
                f"{self.checkpoint.path}. If the model really has none, pass --model."
            )
        for name, key in unit.keys.items():
            if name in ("kernel", "mix"):  # the signature has covered these
                continue
            shape = tuple(self.checkpoint.tensors[key].shape)
            one_for_each_filter = layer.shape[:1]
            if shape != layer.arrays.get(name, one_for_each_filter):
                raise self.mismatch(layer, Unit(key, {}, shape))

    def no_place(self, spare: list[Unit], detail: str = "") -> BadInput:
        """Return the error for units that are left over."""
        return BadInput(
            f"{self.checkpoint.path}: {self.net.file} has no place for "
            f"{listed(spare, MAX_LISTED_UNITS)}.{detail} "
            "Use this model's own cfg, pick one model with --entry, or list unused tensors under "
            '"ignore" in a --mapping file.'
        )

    def mismatch(self, layer: Layer, unit: Unit | None, detail: str = "") -> BadInput:
        """Return the error for a layer that got a unit of another shape, or none."""
        wanted = describe(main_shape(layer), "variance" in layer.arrays)
        return BadInput(
            f"{layer.place()}: expected {wanted}, found {unit or 'nothing more'} in "
            f"{self.checkpoint.path}.{detail} {self._advice(layer, unit)}"
        )

    def _advice(self, layer: Layer, unit: Unit | None) -> str:
        if unit and (classes := self._matching_classes(layer, unit)):
            return f"It would fit classes={classes} and filters={unit.shape[0]}."
        if unit and (channels := _matching_channels(layer, unit)):
            return f"It would fit channels={channels} at line {self.net.section.lines['channels']}."
        if layer.index == 0 and has_scaling_layer(self.net):
            return SCALING_ADVICE
        return "Use this model's own cfg, pass --model, or write a cfg with `export`."

    def _matching_classes(self, layer: Layer, unit: Unit) -> int | None:
        """Return the unit's number of classes, if it feeds a head and differs only in that."""
        heads = [reader for reader in self.net.readers[layer.index] if "mask" in reader.options]
        if not heads or unit.shape[1:] != main_shape(layer)[1:]:
            return None
        more_classes, remainder = divmod(unit.shape[0] - layer.shape[0], len(heads[0]["mask"]))
        classes = heads[0]["classes"] + more_classes
        return classes if classes > 0 and not remainder else None


def _matching_channels(layer: Layer, unit: Unit) -> int | None:
    """Return the unit's number of image channels, if the first kernel differs only in that."""
    wanted = main_shape(layer)
    if layer.index != 0 or len(unit.shape) != KERNEL_AXES or len(wanted) != KERNEL_AXES:
        return None
    filters, channels, *window = unit.shape
    wanted_filters, wanted_channels, *wanted_window = wanted
    if filters == wanted_filters and window == wanted_window and channels != wanted_channels:
        return channels * layer["groups"]
    return None
