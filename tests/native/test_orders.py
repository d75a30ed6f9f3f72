"""These need darknet's own yolov3.cfg, from its source package."""

import re

import pytest
from safetensors.torch import save_file

from tests.support import detectors
from tests.support.common import converted, saved
from tests.support.seeded import seeded


@pytest.mark.slow
def test_yolov3_in_other_orders(here, source):
    tensors, cfg = seeded(detectors.YoloV3, entries=85).state_dict(), source / "cfg/yolov3.cfg"
    right = converted(saved(tensors), cfg)
    save_file(tensors, "a.safetensors")
    assert converted("a.safetensors", cfg) == right

    def as_mmdetection(item):
        return 2 if "conv_out" in item[0] else int(bool(re.match(r"embedding.\.5", item[0])))

    assert converted(saved(dict(sorted(tensors.items(), key=as_mmdetection))), cfg) == right
