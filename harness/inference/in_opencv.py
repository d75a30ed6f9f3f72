"""A .weights file in the user's OpenCV 4. Unlike a check, this asks only for the heads."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from harness.detection.detections import Candidates
from harness.engines.folders import scratch
from harness.engines.job import CFG, WEIGHTS, Job
from harness.engines.opencv import candidates_of, cannot_run, users_opencv
from harness.files import link_or_copy
from harness.forks.known import OPENCV
from harness.formats.network import Network

_HEAD = "Region"  # OpenCV's type for [yolo] too


def opencv_predictor(net: Network, weights: Path) -> Callable[[np.ndarray], Candidates]:
    """Return a function that runs the files on one image. The environment must have OpenCV 4."""
    cv2 = users_opencv()
    with scratch() as folder:
        link_or_copy(weights, folder / WEIGHTS)
        Job(folder, net, timeout=0, threshold=0).stage(OPENCV)
        try:
            model = cv2.dnn.readNet(str(folder / WEIGHTS), str(folder / CFG))
        except cv2.error as error:
            raise cannot_run(str(error)) from None
    heads = [name for name in model.getLayerNames() if model.getLayer(name).type == _HEAD]

    def predict(image: np.ndarray) -> Candidates:
        model.setInput(image)
        try:
            outputs = model.forward(heads)
        except cv2.error as error:
            raise cannot_run(str(error)) from None
        return candidates_of(outputs, net.classes)

    return predict
