"""An export's notes name the lines of the written cfg, which has more of them than its draft."""

import re

import torch
from torch import nn

import harness
from harness.formats.network import read_network
from tests.support.common import ASTRONAUT
from tests.support.seeded import seeded
from tests.unit.test_code_bases import Tiny

OPTIONS = {"size": (96, 96), "output": "net", "for_training": True}


def place_in_note(done, words):
    """The layer that the note with these words names, and the line that it gives."""
    note = next(note for note in done.notes if words in note)
    line, index = map(int, re.search(r"line (\d+), layer (\d+)", note).groups())
    return read_network(done.cfg).layers[index], line


class Detect(nn.Module):
    """It has the keys of YOLOv5's, so an export gets a line for letter_box."""

    def __init__(self):
        super().__init__()
        self.m = nn.ModuleList([nn.Conv2d(4, 14, 1)])
        self.register_buffer("anchors", torch.tensor([[[1.0, 2], [3, 4]]]))

    def forward(self, x):
        return [self.m[0](x)]


def test_the_note_on_why_opencv_ran(here):
    model = seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 8, 8), Detect()), (3, 96, 96), entries=7)
    heads = {"anchors": [8, 16, 24, 32], "decode": "v5"}
    done = harness.export(model=model, images=ASTRONAUT, **heads, **OPTIONS)
    layer, line = place_in_note(done, "Ran in OpenCV")
    assert line == layer.line("scale_x_y")


def test_the_note_on_what_was_overridden(here):
    anchors = [9, 9, 20, 20, 30, 30, 40, 40, 60, 60, 80, 80]
    heads = {"anchors": anchors, "masks": [[3, 4, 5], [1, 2, 3]], "decode": "v5"}
    done = harness.export(model=Tiny().eval(), trust_cfg=True, validate=False, **heads, **OPTIONS)
    layer, line = place_in_note(done, "overrode")
    assert line in (layer.line(), *layer.section.lines.values())
