"""Our reference and parsers against what AlexeyAB's and hank-ai's darknets really gave."""

from pathlib import Path

import numpy as np
import pytest
import torch

import harness
from harness.detection import suppression as nms
from harness.detection.detections import Detections
from harness.detection.heads import decode
from harness.detection.matching import pair
from harness.engines.external import parse_json, parse_labels, recognise
from harness.forks.known import FORKS
from harness.verify.compare import TOLERANCE, layer_error
from tests.support.common import ROOT

FIXTURES = ROOT / "tests/fixtures"


@pytest.mark.parametrize("fork", ["alexeyab", "hank"])
def test_the_fork_is_recognised(fork):
    assert recognise((FIXTURES / fork / "version.txt").read_text()) == (FORKS[fork], False)


@pytest.mark.parametrize(
    "path", sorted(FIXTURES.glob("*/*.npz")), ids=lambda p: f"{p.parent.name}-{p.stem}"
)
@torch.no_grad()
def test_layers_and_boxes(here, path):
    saved = np.load(path)
    for name in ("net.cfg", "net.weights"):
        Path(name).write_bytes(saved[name].tobytes())
    module = harness.load("net.cfg", "net.weights")
    for layer, y in module.outputs(torch.from_numpy(saved["input"])):
        if layer.kind not in ("cost", "region"):
            assert layer_error(y, saved[f"layer{layer.index}"]) < TOLERANCE, layer
        if layer.is_head:
            rows = decode(layer, y.numpy(), module.net.shape).above(0.1)
            fate = nms.suppress(
                rows, 0.1, 1e-4, nms.distance_power(module.net, FORKS[path.parent.name])
            )
            (found,) = parse_json(saved["out.json"].tobytes().decode())
            found[:, :4] /= (64, 32, 64, 32) if layer.kind == "detection" else 1
            pairing = pair(rows, fate, Detections.from_rows(found), 1e-3, 1 / 64)
            assert pairing.matched > pairing.unmatched == 0


def test_output_that_was_cut_off_counts_for_nothing():
    text = "Enter Image Path: 0.ppm: Predicted in 0.1 seconds.\nc2: 97%\n"
    assert parse_labels(text) == parse_json('[{"frame_id":1, "objects": [') == []
    assert parse_labels(text + "Enter Image Path: ")[0][0, 4:].tolist() == [2, 0.97]
