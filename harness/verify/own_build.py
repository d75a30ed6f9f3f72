"""Try the user's own darknet for a fault that their images may happen not to show.

Each trial is a tiny detector whose one box shows the fault, so a build needs no library for it.
"""

from dataclasses import dataclass, field

import numpy as np

from harness.causes import Difference
from harness.engines.folders import scratch
from harness.engines.job import WEIGHTS, Engine, Job
from harness.forks.builds import EXP_SIGNS, LARGEST_EXPONENT
from harness.formats.layer import Layer
from harness.formats.network import Network, parse_network
from harness.formats.params import Params
from harness.formats.weights import WeightsFile, write_weights
from harness.images import STRETCH
from harness.images.pictures import encode
from harness.sources.source import Source
from harness.verify.compare import TOLERANCE
from harness.verify.staging import stage_images
from harness.verify.verdict import judge

_FILTERS = 16  # enough for the vectorised loop
_SIDE = 32  # pixels
# The head's convolution has one position: the three rows and columns at the top left.
_DETECTOR = (
    f"[net] batch=1 subdivisions=1 width={_SIDE} height={_SIDE} channels=3 "
    f"[convolutional] filters={_FILTERS} size=1 stride=1 {{under_trial}} "
    f"[convolutional] filters=6 size=3 stride={_SIDE} pad=0 activation=linear "
    "[yolo] mask=0 num=1 classes=1 anchors=8,8"
)
_ONE_SURE_BOX = (0, 0, 0, 0, 2, 2)
_THRESHOLD = 0.5
_FAINT = 1e-4  # a weight
# By stride, since gemm.c:forward_maxpool_layer_avx has a loop for each.
_POOLS = {1: "size=3 stride=1 padding=2", 2: "size=2 stride=2 padding=2"}
# In both pools this column is the leftmost of some window, which a faulty build leaves out.
_WHITE_COLUMN = 1


@dataclass(frozen=True)
class Trial:
    """What a tiny detector holds in order to provoke one fault."""

    under_trial: str  # the first convolution's activation, and any layer after it
    first_bias: float = 0.0  # of one of its filters


def trial_for(layer: Layer) -> Trial:
    """Return the trial for a layer in which `build_faults` predicts a fault."""
    if layer.kind == "maxpool":
        return Trial(f"activation=linear [maxpool] {_POOLS[layer['stride_x']]}")
    activation = layer["activation"]
    return Trial(f"activation={activation}", 2 * LARGEST_EXPONENT * EXP_SIGNS[activation])


@dataclass
class OwnBuild:
    """The user's darknet, with the results of the trials that it has had so far."""

    engine: Engine
    net: Network
    timeout: float
    _failed: dict[Trial, bool] = field(default_factory=dict)

    def has_fault(self, fault: Difference) -> bool:
        """Whether this build shares a fault that is predicted for its fork's default build."""
        assert fault.layer is not None
        trial = trial_for(self.net.layers[fault.layer])
        if trial not in self._failed:
            self._failed[trial] = fails(self.engine, trial, self.timeout)
        return self._failed[trial]


def fails(engine: Engine, trial: Trial, timeout: float) -> bool:
    """Check the trial's detector in the engine, on a picture of one white stripe."""
    text = _DETECTOR.format(under_trial=trial.under_trial).replace(" ", "\n")
    net = parse_network(f"{text}\n", "trial.cfg")
    params = _params(net, trial)
    pixels = np.zeros((_SIDE, _SIDE, 3), np.uint8)
    pixels[:, _WHITE_COLUMN] = 255
    with scratch() as folder:
        with (folder / WEIGHTS).open("wb") as out:
            write_weights(out, net.weighted, params)
        picture = folder / "stripe.png"
        picture.write_bytes(encode(pixels))
        job = Job(folder, net, timeout, _THRESHOLD)
        staged = stage_images(job, [picture], STRETCH, aligns_corners=True)
        file = WeightsFile(folder / WEIGHTS)
        found = judge(engine, job, staged, Source(net, params), [], TOLERANCE, file)
    return found.problem is not None


def _params(net: Network, trial: Trial) -> dict[int, Params]:
    """Each kernel takes a mean, so a column that is left out moves every logit by a third."""
    first_bias = np.zeros(_FILTERS)
    first_bias[0] = trial.first_bias
    params = {}
    for layer, bias in zip(net.weighted, (first_bias, _ONE_SURE_BOX), strict=True):
        kernel = np.ones(layer.arrays["kernel"], "f4")
        kernel /= kernel[0].size
        if layer.index:  # the extreme filter must not drown the box, but its NaN must get there
            kernel[:, 0] = _FAINT
        params[layer.index] = Params({"bias": np.array(bias, "f4"), "kernel": kernel})
    return params
