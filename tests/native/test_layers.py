"""Our reference against real darknet, layer by layer."""

import contextlib
import tempfile
from pathlib import Path

import pytest
from hypothesis import given

import harness
from harness.formats.network import read_network
from harness.formats.weights import HEADER, WeightsFile
from tests.support.common import ASTRONAUT, cfg_file, passed
from tests.support.networks import fixed, random_network
from tests.support.planted import IN_A_LAYER
from tests.support.seeded import resized, seeded_checkpoint


def agrees(cfg, **options):
    result = passed(
        harness.check(seeded_checkpoint(cfg, Path()), cfg=cfg, images=ASTRONAUT, **options)
    )
    assert all(layer.error is not None for layer in result.layers if layer.kind != "cost")
    return result


@pytest.mark.parametrize("stock", [False, True])
@pytest.mark.parametrize("body", fixed("pjreddie").values(), ids=fixed("pjreddie"))
@pytest.mark.slow
def test_every_kind(here, body, stock):
    agrees(cfg_file(body, 64, 32), stock=stock)


@given(random_network())
def test_random_networks(network):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        agrees(cfg_file(*network))


@pytest.mark.parametrize(
    "name", ["yolov3-tiny", "yolov2", "resnet18", "cifar", "densenet201", "tiny"]
)
@pytest.mark.slow
def test_darknets_own_cfgs(here, source, name):
    agrees(resized(source / f"cfg/{name}.cfg", here, 160, 128))


def test_all_of_its_cfgs_parse_or_name_a_layer(source):
    refused = {}
    for path in (paths := list((source / "cfg").glob("*.cfg"))):
        try:
            read_network(path)
        except harness.BadInput as error:
            refused[path.stem] = ", layer " in str(error)
    assert len(paths) == 45
    assert refused == dict.fromkeys(["gru", "rnn", "rnn.train", "yolo9000"], True)


@pytest.mark.parametrize("name", ["yolo-lite/tiny-yolov2-trial3", "yolo-fastest-1.0/yolo-fastest"])
def test_a_weights_file_on_its_own(shared, name):
    stem = shared / "models" / name
    result = passed(harness.check(f"{stem}.weights", cfg=f"{stem}.cfg"))
    assert result.audit == "confirmed"
    assert "read the same file" in result.notes[0]


def test_stock_and_fast_builds_agree(golden):
    fast, stock = (
        passed(harness.check(golden.checkpoint, cfg=golden.cfg, stock=s)) for s in (False, True)
    )
    assert fast.versions["engine"] != stock.versions["engine"]
    for a, b in zip(fast.images, stock.images, strict=True):
        assert [box.score for box in a.darknet] == pytest.approx(
            [box.score for box in b.darknet], 1e-4
        )


def test_a_key_that_this_darknet_ignores_is_refused(shared):
    stem = shared / "models/mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc"
    with pytest.raises(harness.BadInput, match=r'layer \d+ .* ignores scale_x_y.* darknet="PATH"'):
        harness.check(f"{stem}.weights", cfg=f"{stem}.cfg")


@pytest.mark.parametrize("name", ["HWIO", "beta and gamma swapped"])
def test_a_scrambled_file_on_its_own(here, golden, name):
    cause, _, change = IN_A_LAYER[name]
    net, file = read_network(golden.cfg), WeightsFile(golden.weights)
    layers = (change(a) if "gamma" in a else a for a in map(file.arrays, net.weighted))
    Path("bad.weights").write_bytes(
        HEADER + b"".join(a.tobytes() for x in layers for a in x.values())
    )
    assert harness.check("bad.weights", cfg=golden.cfg, images=ASTRONAUT).cause == cause
