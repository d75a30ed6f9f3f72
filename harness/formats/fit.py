"""Whether a .weights file fits a network and, if not, why. The size is the only clue it gives."""

import math

import numpy as np

from harness.causes import Cause, Difference
from harness.console import listed
from harness.errors import BadInput
from harness.formats.network import Network
from harness.formats.params import Params, flaw
from harness.formats.weights import WeightsFile

_MOST_CHANNELS = 16  # beyond this, a size that fits is more likely chance than an image
_IMPOSTORS = {
    b"<": "an HTML page",
    b"version https:": "a Git LFS pointer",
    b"PK": "a zip archive or a PyTorch checkpoint",
    b"\x80\x02": "a pickle",
}


def impostor(file: WeightsFile) -> Difference | None:
    if file.size >= file.header.size and file.header.plausible:
        return None
    start = file.bytes[:64].tobytes().lstrip(b"\xef\xbb\xbf \r\n")
    found = next((name for mark, name in _IMPOSTORS.items() if start.startswith(mark)), None)
    found = found or (f"only {file.size} bytes" if file.size < 20 else "no darknet header")
    message = f"{file.path}: expected darknet weights, found {found}."
    return Difference(
        Cause.NOT_WEIGHTS, None, message, "Check the path, or download the file again."
    )


def misfit(file: WeightsFile, net: Network) -> Difference | None:
    wanted, header = 4 * net.floats, file.header
    first = net.weighted[0].index if net.weighted else None
    real = file.size - wanted  # the header's true size, if the payload is whole
    if real in (0, 12, 16, 20, 24) and (real != header.size or not header.plausible):
        says = f"says version {header.version}" if header.plausible else "has no valid version"
        return Difference(
            Cause.HEADER,
            first,
            f"{file.path}: the header is {real} bytes long but {says}, so darknet reads "
            f"{header.size} bytes and shifts every weight.",
            "Write the header as three int32 (0, 2, 0) and one int64 (0): 20 bytes.",
        )
    if not_weights := impostor(file):
        return not_weights
    payload = file.size - header.size
    if payload == wanted:
        return None
    sizes = f"{file.path}: expected {wanted + header.size:,} bytes for {net.file}, found "
    sizes += f"{file.size:,}"
    cause = Cause.LONG_FILE if payload > wanted else Cause.SHORT_FILE
    classes = _fitting_classes(net, payload)
    channels = _fitting_channels(net, payload)
    if channels and not classes:
        message = f"{sizes}. It would fit channels={channels}, not {net.shape[0]}."
        return Difference(cause, first, message, f"Set channels={channels} in [net].")
    if classes:
        message = f"{sizes}. It would fit classes={classes}, not {net.classes}."
        fix = f"Set classes={classes} in each head, and the filters before it to match."
        if channels:
            fix += f" Or set channels={channels} in [net], which fits too."
        return Difference(cause, net.heads[0].sources[0], message, fix)
    if 2 * payload == wanted:
        message = f"{sizes}: two bytes a value, so it holds half-precision numbers."
        return Difference(Cause.HALF_PRECISION, first, message, "Cast to float32 before writing.")
    if payload > wanted:
        message = f"{sizes}. Darknet would ignore the last {payload - wanted:,} bytes."
        return Difference(cause, None, message, "Check that the cfg is this model's own.")
    missing = [layer for layer in net.weighted if not file.holds(layer)]
    if 0 < payload == 4 * missing[0].start:
        message = (
            f"{sizes}. It is a partial file that ends before {missing[0]}, and leaves out layers "
            f"{listed([layer.index for layer in missing], 200)}."
        )
        fix = "It serves to start training. For inference, write every layer."
        return Difference(Cause.PARTIAL_FILE, missing[0].index, message, fix)
    message = f"{sizes}. It ends inside {missing[0]} (line {missing[0].line()})."
    fix = "If it was cut off, download or write it again. Otherwise it belongs to another cfg."
    return Difference(cause, missing[0].index, message, fix)


def _fitting_classes(net: Network, payload: int) -> int | None:
    per_class = 0
    for head in net.heads:
        feeder = net.layers[head.sources[0]]
        if feeder.kind != "convolutional" or "mask" not in head.options:
            return None
        per_class += 4 * len(head["mask"]) * feeder.floats // feeder["filters"]
    if not per_class:
        return None
    more, rest = divmod(payload - 4 * net.floats, per_class)
    return net.classes + more if not rest and net.classes + more > 0 else None


def _fitting_channels(net: Network, payload: int) -> int | None:
    """How many channels an image would need for the first kernel to make up the difference."""
    if not net.weighted:
        return None
    kernel = net.weighted[0].arrays.get("kernel", ())
    if len(kernel) != 4 or kernel[1] != net.shape[0]:
        return None
    per_channel = 4 * math.prod(kernel) // net.shape[0]
    more, rest = divmod(payload - 4 * net.floats, per_channel)
    channels = net.shape[0] + more
    return channels if not rest and 0 < channels <= _MOST_CHANNELS else None


def unusable(file: WeightsFile, net: Network | None) -> Difference | None:
    """The first value that no network can use."""
    fix = "Training diverged, or the file was written in another order."
    if not net:
        finite = np.isfinite(file.floats(file.header.size, file.size))
        message = (
            f"{file.path}, byte {file.header.size + 4 * int(finite.argmin()):,}: NaN or infinity."
            if finite.size
            else ""
        )
        return None if finite.all() else Difference(Cause.NOT_FINITE, None, message, fix)
    for layer in filter(file.holds, net.weighted):
        if problem := flaw(Params(file.arrays(layer))):
            message = f"{file.path}, byte {file.offset(layer):,}, {layer}: {problem}."
            return Difference(Cause.NOT_FINITE, layer.index, message, fix)
    return None


def read_params(file: WeightsFile, net: Network, partial: bool = False) -> dict[int, Params]:
    """Every layer's arrays, or with `partial` those of the layers before a clean cutoff."""
    problem = misfit(file, net)
    if not problem or (partial and problem.cause == Cause.PARTIAL_FILE):
        problem = unusable(file, net)
    if problem:
        raise BadInput(f"{problem.message} {problem.fix}")
    return {layer.index: Params(file.arrays(layer)) for layer in filter(file.holds, net.weighted)}
