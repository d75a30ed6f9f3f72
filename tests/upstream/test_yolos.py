"""`export best.pt`, judged by ultralytics' own loader and decoding."""

import subprocess

import cv2
import numpy as np
import pytest
import torch

import harness
from harness.formats.network import read_network
from harness.images import LETTERBOX, fit, to_input
from scripts import model_table
from tests.support.common import ASTRONAUT, COMMAND, passed
from tests.support.families import FAILED
from tests.support.seeded import photos, seeded
from tests.support.yolos import DETECTORS, NAMES, SIDE, gaps_to_ultralytics

PIXELS = 0.05
SCORE = 1e-4


@pytest.mark.parametrize("yolo", DETECTORS, ids=lambda yolo: yolo.name)
def test_a_seeded_yolo_gives_its_own_boxes_or_is_refused(tmp_path, yolo):
    attempt = yolo.attempt(tmp_path)
    assert attempt.result != FAILED, attempt.detail
    assert yolo.row(attempt) == model_table.written_rows()[yolo.name]
    if attempt.export:
        assert read_network(attempt.export.cfg).letter_box
        assert (tmp_path / "net.names").read_text().split() == list(NAMES.values())
        pixels, score = gaps_to_ultralytics(
            attempt.model, tmp_path / "net", photos((3, SIDE, SIDE))
        )
        assert pixels < PIXELS
        assert score < SCORE


def test_the_trained_yolov8s_takes_one_command(here, yolov8s, shared):
    done = subprocess.run(
        [*COMMAND, "export", yolov8s, "-o", "net", "--size", "320x320"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "AlexeyAB's darknet, hank-ai's darknet, OpenCV 4" in done.stdout
    assert "Fall 0.64" in done.stdout

    paths = sorted(shared.glob("coco64/images/*.jpg"))[::8]
    images = [torch.from_numpy(to_input(fit(p, (3, 320, 320), LETTERBOX)[0])[0]) for p in paths]
    pixels, score = gaps_to_ultralytics(yolov8s, "net", images)
    assert pixels < PIXELS
    assert score < SCORE
    assert passed(harness.check(yolov8s, cfg="net.cfg", weights="net.weights", images=ASTRONAUT))


def test_a_segmentation_yolo_is_refused_and_its_raw_outputs_are_written(here):
    from ultralytics.nn.tasks import SegmentationModel

    shape = (3, SIDE, SIDE)
    model = seeded(lambda: SegmentationModel("yolov8n-seg.yaml", nc=2, verbose=False), shape)
    options = {"model": model, "size": (SIDE, SIDE), "output": "net", "images": ASTRONAUT}
    with pytest.raises(harness.BadInput, match=r"For masks.*export\(raw=True\)"):
        harness.export(**options)
    assert passed(harness.export(**options, raw=True).result)

    image = photos(shape, 2)[1:]
    net = cv2.dnn.readNetFromDarknet("net.cfg", "net.weights")
    net.setInput(image.numpy())
    *branches, prototypes = net.forward(net.getUnconnectedOutLayersNames())
    assert [branch.shape[1] for branch in branches] == [64] * 3 + [2] * 3 + [32] * 3
    with torch.no_grad():
        assert np.allclose(prototypes, model(image)[0][1], atol=1e-3)
