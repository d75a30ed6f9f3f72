"""Try the user's own darknet for a fault that their images may happen not to show."""

import numpy as np

from harness.engines.folders import scratch
from harness.engines.job import WEIGHTS, Engine, Job
from harness.forks.builds import EXP_SIGNS, LARGEST_EXPONENT
from harness.formats.network import parse_network
from harness.formats.params import Params
from harness.formats.weights import WeightsFile, write_weights
from harness.images import STRETCH, find_images
from harness.sources.source import Source
from harness.verify.compare import TOLERANCE
from harness.verify.staging import stage_images
from harness.verify.verdict import judge

_FILTERS = 16  # enough for the vectorised loop
_DETECTOR = (
    "[net] batch=1 subdivisions=1 width=32 height=32 channels=3 "
    "[convolutional] filters={filters} size=1 stride=1 activation={activation} "
    "[convolutional] filters=6 size=3 stride=32 pad=1 activation=linear "
    "[yolo] mask=0 num=1 classes=1 anchors=8,8"
)
_ONE_SURE_BOX = (0, 0, 0, 0, 2, 2)
_THRESHOLD = 0.5


def overflows(engine: Engine, activation: str, timeout: float) -> bool:
    """Runs a tiny detector, in which one filter takes the activation's exp beyond float32."""
    text = _DETECTOR.format(filters=_FILTERS, activation=activation).replace(" ", "\n")
    net = parse_network(f"{text}\n", "overflow.cfg")
    first_bias = np.ones(_FILTERS)
    first_bias[0] = 2 * LARGEST_EXPONENT * EXP_SIGNS[activation]
    params = {
        layer.index: Params(
            {"bias": np.array(bias, "f4"), "kernel": np.full(layer.arrays["kernel"], 1e-4, "f4")}
        )
        for layer, bias in zip(net.weighted, (first_bias, _ONE_SURE_BOX), strict=True)
    }
    with scratch() as folder:
        with (folder / WEIGHTS).open("wb") as out:
            write_weights(out, net.weighted, params)
        job = Job(folder, net, timeout, _THRESHOLD)
        staged = stage_images(job, find_images([])[:1], STRETCH, aligns_corners=True)
        file = WeightsFile(folder / WEIGHTS)
        found = judge(engine, job, staged, Source(net, params), [], TOLERANCE, file)
    return found.problem is not None
