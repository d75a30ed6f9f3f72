"""Ultralytics' YOLO stands for the network inside it."""

from ultralytics import YOLO

import harness


def test_the_wrapper_is_exported_as_its_network_is(here):
    wrapper = YOLO("yolov8n.yaml")
    options = {"size": (64, 64), "untrained": True, "validate": False}
    wanted = harness.export(model=wrapper.model, output="a", **options).weights.read_bytes()
    assert harness.export(wrapper, output="b", **options).weights.read_bytes() == wanted
    assert harness.export(model=wrapper, output="c", **options).weights.read_bytes() == wanted
    assert harness.inspect(wrapper).tensors == harness.inspect(wrapper.model).tensors
