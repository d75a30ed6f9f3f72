"""A .weights file by way of ONNX, which is the quickest on a CPU once it is converted."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec

import numpy as np

from harness.detection.detections import Candidates
from harness.engines.folders import scratch
from harness.engines.onnx_runtime import OnnxModel
from harness.formats.network import Network
from harness.formats.params import Params
from harness.images import STRETCH


def available() -> bool:
    """Whether the packages of the `onnx` extra are installed."""
    return all(map(find_spec, ("onnx", "onnxruntime")))


def converted_predictor(
    net: Network, params: Mapping[int, Params]
) -> Callable[[np.ndarray], Candidates]:
    """Convert the network to ONNX, and return a function that runs it on one image."""
    from harness.onnx_writer import require_writable, to_onnx

    require_writable(net, raw_heads=False)
    with scratch() as folder:
        path = folder / "model.onnx"
        path.write_bytes(to_onnx(net, params, names=[], fit=STRETCH))  # neither is read back
        return OnnxModel(path).candidates
