"""The CUDA build on a real GPU. Without one these fail, as --cuda does."""

from pathlib import Path

import pytest

import harness
from harness.formats.network import read_network
from tests.support import detectors
from tests.support.common import ASTRONAUT, CFG, CHECKPOINT, SCENE, cfg_file, params_of, passed
from tests.support.every_engine import golden_passes_and_a_fault_fails
from tests.support.networks import fixed
from tests.support.planted import faults
from tests.support.seeded import seeded, seeded_checkpoint


def test_demo():
    assert passed(harness.demo(cuda=True)).cuda


def test_the_golden_pair_and_a_fault(here, golden):
    assert golden_passes_and_a_fault_fails(golden, cuda=True).cuda


def test_full_yolov3(source):
    model = seeded(detectors.YoloV3, entries=85)
    assert passed(
        harness.check(model=model, cfg=source / "cfg/yolov3.cfg", cuda=True)
    ).boxes_matched


@pytest.mark.parametrize("body", fixed("pjreddie").values(), ids=fixed("pjreddie"))
def test_every_kind(here, body):
    cfg = cfg_file(body, 64, 32)
    passed(harness.check(seeded_checkpoint(cfg, here), cfg=cfg, images=ASTRONAUT, cuda=True))


def test_planted_faults(here):
    net = read_network(CFG)
    for fault in faults(net, params_of(CHECKPOINT, net)):
        Path("bad.weights").write_bytes(fault.data)
        result = harness.demo(weights="bad.weights", images=SCENE, cuda=True)
        assert (result.cause, result.first_bad_layer) == (fault.cause, fault.layer)
