"""Detectors from the installed ultralytics, saved as its trainer saves them."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch

import harness
from tests.support.common import ASTRONAUT
from tests.support.families import FAILED, REFUSED, UNVALIDATED, VALIDATED, Attempt, obstacle
from tests.support.seeded import seeded

SIDE = 128
NAMES = {0: "cat", 1: "dog", 2: "fox"}


@dataclass(frozen=True)
class Yolo:
    name: str
    member: str

    def save(self, folder):
        from ultralytics.nn.tasks import DetectionModel

        def build():
            return DetectionModel(f"{self.member}.yaml", nc=len(NAMES), verbose=False)

        model = seeded(build, (3, SIDE, SIDE))
        model.names = NAMES
        for branch in model.model[-1].cv3:
            branch[-1].bias.data[:] = -2  # leaves some boxes above the threshold
        path = Path(folder, "best.pt")
        torch.save({"model": None, "ema": model.half(), "train_args": {"imgsz": SIDE}}, path)
        return path

    def attempt(self, folder):
        path = self.save(folder)
        try:
            done = harness.export(path, output=Path(folder, "net"), images=ASTRONAUT, engine="auto")
        except harness.BadInput as refusal:
            return Attempt(REFUSED, obstacle(refusal))
        if not done:
            return Attempt(FAILED, done.result.cause)
        return Attempt(
            VALIDATED if done.result else UNVALIDATED, ", ".join(done.runs_on), done, path
        )

    def row(self, attempt):
        member = f"ultralytics `{self.member}.yaml`"
        return f"| {self.name} | {member} | {SIDE} | {attempt.result} | {attempt.detail} |"


@torch.no_grad()
def gaps_to_ultralytics(checkpoint, stem, images):
    """The largest gaps in pixels and in score between cv2.dnn and its code, over every cell."""
    from ultralytics.nn.tasks import load_checkpoint

    model, _ = load_checkpoint(checkpoint)
    text = Path(f"{stem}.cfg").read_text().replace("[yolo]", "[yolo]\nthresh=0")
    net = cv2.dnn.readNetFromDarknet(
        np.frombuffer(text.encode(), np.uint8), np.fromfile(f"{stem}.weights", np.uint8)
    )
    pixels = scores = 0.0
    for image in images:
        own = model(image[None])[0][0].T.numpy()
        net.setInput(image[None].numpy())
        found = np.vstack(net.forward(net.getUnconnectedOutLayersNames()))
        pixels = max(pixels, np.abs(found[:, :4] * image.shape[-1] - own[:, :4]).max())
        scores = max(scores, np.abs(found[:, 5:] - own[:, 4:]).max())
    return pixels, scores


DETECTORS = [
    Yolo("YOLOv3u-tiny", "yolov3-tiny"),
    Yolo("YOLOv5nu", "yolov5n"),
    Yolo("YOLOv6n", "yolov6n"),
    Yolo("YOLOv8n", "yolov8n"),
    Yolo("YOLOv8n-P6", "yolov8n-p6"),
    Yolo("YOLOv9t", "yolov9t"),
    Yolo("YOLOv10n", "yolov10n"),
    Yolo("YOLO11n", "yolo11n"),
]
