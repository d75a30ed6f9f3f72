"""Small detectors whose heads have separate branches, with the decodings that people give them."""

import cv2
import numpy as np
import torch
from torch import nn

from tests.support.seeded import photos, seeded

SIZE = (96, 64)
SHAPE = (3, 64, 96)
STRIDES = (8, 32)
ANCHORS = [[(10, 14), (23, 27)], [(37, 58), (81, 82)]]


def _block(inputs, outputs, stride):
    convolution = nn.Conv2d(inputs, outputs, stride + 1, stride, stride // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1))


class Branched(nn.Module):
    """`decode` takes each grid's branches and stride. `output` takes the boxes and the scores."""

    def __init__(self, channels, decode=None, output=lambda boxes, scores: (boxes, scores)):
        super().__init__()
        self.stages = nn.ModuleList([_block(3, 16, 8), _block(16, 16, 4)])
        self.heads = nn.ModuleList(
            nn.ModuleList(nn.Conv2d(16, count, 1) for count in channels) for _ in STRIDES
        )
        self.decode = decode
        self.output = output

    def branches(self, x):
        found = []
        for stage, head in zip(self.stages, self.heads, strict=True):
            x = stage(x)
            found.append([branch(x) for branch in head])
        return found

    def decoded(self, x, decode):
        parts = [decode(*own, level) for level, own in enumerate(self.branches(x))]
        return [
            torch.cat([part.flatten(1, 3) for part in own], 1) for own in zip(*parts, strict=True)
        ]

    def forward(self, x):
        return self.output(*self.decoded(x, self.decode)) if self.decode else self.branches(x)


def branched(*arguments, **options):
    return seeded(lambda: Branched(*arguments, **options), SHAPE)


def by_anchor(branch, anchors=1):
    """[batch, anchor, row, column, numbers]"""
    return branch.unflatten(1, (anchors, -1)).permute(0, 1, 3, 4, 2)


def cells(branch):
    rows, columns = branch.shape[2:]
    return torch.stack(torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy"), -1)


def distances(box, classes, level, middle=0.5, first_bin=0, scores=torch.sigmoid):
    chances = by_anchor(box).unflatten(-1, (4, -1)).softmax(-1)
    sides = (chances * (first_bin + torch.arange(chances.shape[-1]))).sum(-1)
    low = cells(box) + middle - sides[..., :2]
    high = cells(box) + middle + sides[..., 2:]
    boxes = torch.cat([(low + high) / 2, high - low], -1) * STRIDES[level]
    return boxes, scores(by_anchor(classes))


def offsets(box, objectness, classes, level):
    box_logits = by_anchor(box)
    boxes = torch.cat([box_logits[..., :2] + cells(box), (box_logits[..., 2:]).exp()], -1)
    return boxes * STRIDES[level], by_anchor(objectness).sigmoid() * by_anchor(classes).sigmoid()


def anchored(box, objectness, classes, level, v5=True, shared=False, softmax=False):
    logits = by_anchor(box, 2)
    scale = 2 if v5 else 1
    centres = ((logits[..., :2].sigmoid() - 0.5) * scale + 0.5 + cells(box)) * STRIDES[level]
    growth = (2 * logits[..., 2:].sigmoid()) ** 2 if v5 else logits[..., 2:].exp()
    sizes = growth * torch.tensor(ANCHORS[level]).view(2, 1, 1, 2)
    class_logits = by_anchor(classes, 1 if shared else 2)
    chances = class_logits.softmax(-1) if softmax else class_logits.sigmoid()
    return torch.cat([centres, sizes], -1), by_anchor(objectness, 2).sigmoid() * chances


def corners(boxes):
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


@torch.no_grad()
def gaps_in_opencv(model, export, decode):
    """The largest gaps in pixels and in score, over every cell, between cv2.dnn and `decode`."""
    image = photos(SHAPE, 2)[1:]
    boxes, scores = (part[0].numpy() for part in model.decoded(image, decode))
    text = export.cfg.read_text().replace("[yolo]", "[yolo]\nthresh=0")
    net = cv2.dnn.readNetFromDarknet(
        np.frombuffer(text.encode(), np.uint8), np.fromfile(export.weights, np.uint8)
    )
    net.setInput(image.numpy())
    heads = net.forward(net.getUnconnectedOutLayersNames())
    anchors = len(boxes) // sum(SIZE[0] * SIZE[1] // stride**2 for stride in STRIDES)
    # OpenCV lists each cell's anchors in turn.
    rows = np.vstack([np.vstack([head[n::anchors] for n in range(anchors)]) for head in heads])
    return np.abs(rows[:, :4] * (SIZE * 2) - boxes).max(), np.abs(rows[:, 5:] - scores).max()
