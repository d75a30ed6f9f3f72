"""Whether a .weights file belongs to a network and, if not, why. Its size is the only clue."""

import math

import numpy as np

from harness.causes import Cause, Difference
from harness.console import listed
from harness.errors import BadInput
from harness.formats.layer import KERNEL_AXES
from harness.formats.network import Network
from harness.formats.params import Params, flaw
from harness.formats.weights import FLOAT_BYTES, LONG_HEADER_BYTES, WeightsFile

_MOST_CHANNELS = 16  # beyond this, a size that fits is more likely chance than an image
# The lengths that a faulty writer gives the header: none, the version only, darknet's own two,
# and one int32 too many.
_HEADER_SIZES = (0, 12, 16, 20, 24)
_MOST_LAYERS_LISTED = 200
_START_BYTES = 64  # enough for a signature after a byte order mark and blank lines
# How the files start that people mistake for weights, or get from a failed download.
_SIGNATURES = {
    b"<": "an HTML page",
    b"version https:": "a Git LFS pointer",
    b"PK": "a zip archive or a PyTorch checkpoint",
    b"\x80\x02": "a pickle",
}


def not_weights_file(file: WeightsFile) -> Difference | None:
    """Say what the file is, if it is not darknet's weights at all."""
    if file.size >= file.header.size and file.header.plausible:
        return None
    message = f"{file.path}: expected darknet weights, found {_kind_of_file(file)}."
    fix = "Check the path, or download the file again."
    return Difference(Cause.NOT_WEIGHTS, None, message, fix)


def _kind_of_file(file: WeightsFile) -> str:
    start = file.bytes[:_START_BYTES].tobytes().lstrip(b"\xef\xbb\xbf \r\n")
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            return kind
    return f"only {file.size} bytes" if file.size < LONG_HEADER_BYTES else "no darknet header"


def weights_mismatch(file: WeightsFile, net: Network) -> Difference | None:
    """Return the likeliest reason why the file does not hold exactly the network's arrays."""
    if problem := _wrong_header(file, net) or not_weights_file(file):
        return problem
    if _surplus_bytes(file, net) == 0:
        return None
    return _other_classes_or_channels(file, net) or _wrong_length(file, net)


def _surplus_bytes(file: WeightsFile, net: Network) -> int:
    """Return how much longer the file is than the network needs. It is negative if shorter."""
    return file.payload_size - FLOAT_BYTES * net.floats


def _first_weighted(net: Network) -> int | None:
    return net.weighted[0].index if net.weighted else None


def _sizes_sentence(file: WeightsFile, net: Network) -> str:
    expected = file.header.size + FLOAT_BYTES * net.floats
    return f"{file.path}: expected {expected:,} bytes for {net.file}, found {file.size:,}"


def _wrong_header(file: WeightsFile, net: Network) -> Difference | None:
    """Recognise whole arrays behind a header whose version implies another length."""
    header = file.header
    true_size = file.size - FLOAT_BYTES * net.floats
    if true_size not in _HEADER_SIZES or (true_size == header.size and header.plausible):
        return None
    says = f"says version {header.version}" if header.plausible else "has no valid version"
    return Difference(
        Cause.HEADER,
        _first_weighted(net),
        f"{file.path}: the header is {true_size} bytes long but {says}, so darknet reads "
        f"{header.size} bytes and shifts every weight.",
        "Write the header as three int32 (0, 2, 0) and one int64 (0): 20 bytes.",
    )


def _other_classes_or_channels(file: WeightsFile, net: Network) -> Difference | None:
    """Recognise the weights of this network with another number of classes or input channels."""
    surplus = _surplus_bytes(file, net)
    sizes = _sizes_sentence(file, net)
    cause = Cause.LONG_FILE if surplus > 0 else Cause.SHORT_FILE
    classes = _classes_explaining(net, surplus)
    channels = _channels_explaining(net, surplus)
    if classes:
        message = f"{sizes}. It would fit classes={classes}, not {net.classes}."
        fix = f"Set classes={classes} in each head, and the filters before it to match."
        if channels:
            fix += f" Or set channels={channels} in [net], which fits too."
        return Difference(cause, net.heads[0].input_indices[0], message, fix)
    if channels:
        message = f"{sizes}. It would fit channels={channels}, not {net.shape[0]}."
        fix = f"Set channels={channels} in [net]."
        return Difference(cause, _first_weighted(net), message, fix)
    return None


def _wrong_length(file: WeightsFile, net: Network) -> Difference:
    """Describe a file that is in half precision, too long, partial or cut off."""
    surplus = _surplus_bytes(file, net)
    sizes = _sizes_sentence(file, net)
    if 2 * file.payload_size == FLOAT_BYTES * net.floats:
        message = f"{sizes}: two bytes a value, so it holds half-precision numbers."
        fix = "Cast to float32 before writing."
        return Difference(Cause.HALF_PRECISION, _first_weighted(net), message, fix)
    if surplus > 0:
        message = f"{sizes}. Darknet would ignore the last {surplus:,} bytes."
        return Difference(Cause.LONG_FILE, None, message, "Check that the cfg is this model's own.")
    missing = [layer for layer in net.weighted if not file.holds(layer)]
    first = missing[0]
    if file.payload_size > 0 and file.size == file.offset(first):
        indices = listed([layer.index for layer in missing], _MOST_LAYERS_LISTED)
        message = (
            f"{sizes}. It is a partial file that ends before {first}, and leaves out layers "
            f"{indices}."
        )
        fix = "It serves to start training. For inference, write every layer."
        return Difference(Cause.PARTIAL_FILE, first.index, message, fix)
    message = f"{sizes}. It ends inside {first} (line {first.line()})."
    fix = "If it was cut off, download or write it again. Otherwise it belongs to another cfg."
    return Difference(Cause.SHORT_FILE, first.index, message, fix)


def _classes_explaining(net: Network, surplus: int) -> int | None:
    """Return the number of classes at which the heads would take `surplus` more bytes."""
    bytes_per_class = 0
    for head in net.heads:
        feeder = net.layers[head.input_indices[0]]
        if feeder.kind != "convolutional" or "mask" not in head.options:
            return None
        bytes_per_filter = FLOAT_BYTES * feeder.floats // feeder["filters"]
        bytes_per_class += len(head["mask"]) * bytes_per_filter
    if not bytes_per_class:
        return None
    more, rest = divmod(surplus, bytes_per_class)
    classes = net.classes + more
    return classes if not rest and classes > 0 else None


def _channels_explaining(net: Network, surplus: int) -> int | None:
    """Return the input channels at which the first kernel would take `surplus` more bytes."""
    if not net.weighted:
        return None
    kernel = net.weighted[0].arrays.get("kernel", ())
    if len(kernel) != KERNEL_AXES or kernel[1] != net.shape[0]:
        return None
    bytes_per_channel = FLOAT_BYTES * math.prod(kernel) // net.shape[0]
    more, rest = divmod(surplus, bytes_per_channel)
    channels = net.shape[0] + more
    return channels if not rest and 0 < channels <= _MOST_CHANNELS else None


def unusable(file: WeightsFile, net: Network | None) -> Difference | None:
    """Report the first value that no network can use, such as NaN."""
    fix = "Training diverged, or the file was written in another order."
    if not net:
        finite = np.isfinite(file.floats(file.header.size, file.size))
        if finite.all():
            return None
        offset = file.header.size + FLOAT_BYTES * int(finite.argmin())
        message = f"{file.path}, byte {offset:,}: NaN or infinity."
        return Difference(Cause.NOT_FINITE, None, message, fix)
    for layer in filter(file.holds, net.weighted):
        if problem := flaw(Params(file.arrays(layer))):
            message = f"{file.path}, byte {file.offset(layer):,}, {layer}: {problem}."
            return Difference(Cause.NOT_FINITE, layer.index, message, fix)
    return None


def read_params(file: WeightsFile, net: Network, partial: bool = False) -> dict[int, Params]:
    """Return every layer's arrays, or with `partial` those of the layers before a clean cutoff."""
    problem = weights_mismatch(file, net)
    if not problem or (partial and problem.cause == Cause.PARTIAL_FILE):
        problem = unusable(file, net)
    if problem:
        raise BadInput(f"{problem.message} {problem.fix}")
    return {layer.index: Params(file.arrays(layer)) for layer in filter(file.holds, net.weighted)}
