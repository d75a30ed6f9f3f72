"""The whole job through the command line, in a container if an engine answers."""

import json
import os

import pytest

import harness
from tests.support import detectors
from tests.support.common import CFG, CHECKPOINT, ROOT, cli, finds_the_three, passed, saved
from tests.support.planted import faults
from tests.support.seeded import seeded


def test_demo(here):
    done = cli("demo", "--json", "result.json")
    result = json.loads((here / "result.json").read_text())
    assert (done.returncode, result["verdict"], result["reference"]) == (0, "pass", "model")
    assert result["boxes_matched"] >= 10
    assert result["first_bad_layer"] is result["cause"] is None
    assert "triangle" in done.stdout
    assert (here / "demo.png").read_bytes().startswith(b"\x89PNG")
    if "container" in os.environ.get("DARKNET_HARNESS_REQUIRE", ""):
        assert result["engine"] == "docker"


def test_golden_pair(golden):
    result = passed(harness.check(golden.checkpoint, cfg=golden.cfg))
    assert finds_the_three(result)
    assert all(layer.error is not None for layer in result.layers)


@pytest.mark.parametrize("model", [[], ["--model", "tests.support.detectors:YoloV3"]])
def test_full_yolov3(source, tmp_path, model):
    module = seeded(detectors.YoloV3, entries=85)
    state = {f"module.{k}": v for k, v in module.state_dict().items() if "num_batches" not in k}
    assert len(state) == 366
    done = cli(
        *("check", saved(state, tmp_path / "v3.pth"), "--cfg", source / "cfg/yolov3.cfg", *model),
        *("--images", source / "data/dog.jpg", "-o", tmp_path / "v3.weights"),
        *("--json", tmp_path / "result.json"),
        cwd=ROOT,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "v3.weights").stat().st_size == 248_007_048
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["boxes_matched"] > 10
    assert result["audit"] == "confirmed"


@pytest.mark.parametrize("name", ["beta and gamma swapped", "HWIO", "20-byte header, version 0.0"])
def test_it_can_fail(here, name):
    from harness.formats.network import read_network
    from tests.support.common import params_of

    net = read_network(CFG)
    fault = next(f for f in faults(net, params_of(CHECKPOINT, net)) if f.name == name)
    (here / "bad.weights").write_bytes(fault.data)
    done = cli("demo", "--weights", "bad.weights")
    assert done.returncode == 1
    assert f"FAIL: {fault.cause} at layer 0" in done.stdout
    assert "unmatched" in done.stdout  # real darknet showed it too
