"""ONNX files of published networks, against whichever engine runs each."""

import pytest

from scripts.sweep_onnx import outcome
from tests.support.common import NEWER_ENGINE, cfg_file, finds_the_three, passed
from tests.support.networks import ANCHORS, START, head
from tests.support.onnx_files import seeded_weights, to_onnx

pytestmark = pytest.mark.usefixtures("here")
SAMPLE = ("yolov4-tiny", "yolov7-tiny", "yolov3-tiny-prn", "yolov2-voc", "darknet19", "enet-coco")
TRAINED = (
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc",
    "mobilenetv2-yolo-fastest/MobileNetV2-YOLO-Fastest-voc-v2",
    "yoloface/yoloface-50k",
    "yoloface/yoloface-500k-SE",
    "yolo-lite/tiny-yolov2-trial3",
)


@pytest.mark.parametrize(
    "ending",
    [
        f"{head(21)} [yolo] {ANCHORS} mask=0,1,2 scale_x_y=1.2",
        f"{head(21, 'logistic')} [yolo] {ANCHORS} mask=0,1,2 scale_x_y=2 new_coords=1",
    ],
)
def test_the_newer_ways_of_decoding(ending):
    cfg = cfg_file(START + ending, 32, 16)
    passed(to_onnx(seeded_weights(cfg), cfg, **NEWER_ENGINE))


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLE)
def test_a_sample_of_published_cfgs(shared, here, monkeypatch, name):
    monkeypatch.delenv("DARKNET_HARNESS_ENGINE", raising=False)
    verdict, details = outcome(shared / f"cfg/{name}.cfg", here)
    assert verdict == "pass", details


@pytest.mark.slow
@pytest.mark.parametrize("stem", TRAINED)
def test_trained_models(shared, monkeypatch, stem):
    monkeypatch.delenv("DARKNET_HARNESS_ENGINE", raising=False)
    passed(to_onnx(shared / f"models/{stem}.weights", shared / f"models/{stem}.cfg", images=()))


@pytest.mark.slow
def test_yolo_fastest_still_finds_things(golden):
    assert finds_the_three(passed(to_onnx(golden.weights, golden.cfg, images=())))
