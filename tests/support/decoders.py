"""The sample detector with the decodings and the attributes that users give theirs."""

import re

import torch
from torch import nn

from tests.support.common import sample

COARSE = [(52, 52), (72, 72)]
FINE = [(24, 24), (36, 36)]


def with_attributes(**attributes):
    """The trained sample, with these attributes instead of its `anchors`."""
    model = sample()
    del model.anchors
    for name, value in attributes.items():
        setattr(model, name, value)
    return model.eval()


class Parts:
    """One head, decoded. Each tensor is [batch, anchor, row, column, numbers]; boxes are pixels."""

    def __init__(self, raw, anchors, image, grow, scale, classes):
        self.raw = raw
        self.logits = raw.unflatten(1, (len(anchors), -1)).permute(0, 1, 3, 4, 2)
        rows, columns = raw.shape[2:]
        cells = torch.meshgrid(torch.arange(columns), torch.arange(rows), indexing="xy")
        self.image = torch.tensor([image.shape[3], image.shape[2]])
        self.stride = self.image / torch.tensor([columns, rows])
        offset = (self.logits[..., :2].sigmoid() - 0.5) * scale + 0.5
        self.centre = (offset + torch.stack(cells, -1)) * self.stride
        self.size = grow(self.logits[..., 2:4]) * torch.tensor(anchors).view(-1, 1, 1, 2)
        self.low = self.centre - self.size / 2
        self.high = self.centre + self.size / 2
        self.objectness = self.logits[..., 4:5].sigmoid()
        self.classes = classes(self.logits[..., 5:])
        self.scores = self.objectness * self.classes

    @property
    def usual(self):
        return [self.centre, self.size, self.objectness, self.classes]


def rows(heads, pick=lambda head: head.usual):
    """[batch, candidates, numbers]"""
    return torch.cat([torch.cat(pick(head), -1).flatten(1, 3) for head in heads], 1)


def _boxes_and_scores(heads):
    boxes = rows(heads, lambda h: [h.low / h.image, h.high / h.image])
    return boxes[:, :, None], rows(heads, lambda h: [h.scores])


def _best_class(heads):
    scores, labels = rows(heads, lambda h: [h.scores]).max(-1)
    return {"labels": labels, "scores": scores, "boxes": rows(heads, lambda h: [h.low, h.high])}


def _best_class_in_rows(heads):
    def pick(head):
        chance, label = head.classes.max(-1, keepdim=True)
        return [head.low, head.high, head.objectness, chance, label.float()]

    return rows(heads, pick)[0]


def _by_a_matrix(heads):
    to_corners = torch.tensor([[1, 0, 1, 0], [0, 1, 0, 1], [-0.5, 0, 0.5, 0], [0, -0.5, 0, 0.5]])
    boxes = rows(heads, lambda h: [h.centre, h.size])
    return boxes @ to_corners, rows(heads, lambda h: [h.scores])


def _in_numpy(heads):
    return torch.from_numpy(rows(heads).numpy() * 1)


LAYOUTS = {
    "rows": rows,
    "corners in shares, and scores": _boxes_and_scores,
    "a dict of three": lambda heads: {
        "classes": rows(heads, lambda h: [h.classes]),
        "boxes": rows(heads, lambda h: [h.centre, h.size]),
        "objectness": rows(heads, lambda h: [h.objectness])[..., 0],
    },
    "transposed": lambda heads: rows(heads).transpose(1, 2),
    "by head": lambda heads: [torch.cat(h.usual, -1) for h in heads],
    "by head, as maps": lambda heads: [
        torch.cat(h.usual, -1).permute(0, 1, 4, 2, 3).flatten(1, 2) for h in heads
    ],
    "cells": lambda heads: rows(
        heads, lambda h: [h.centre / h.stride, h.size / h.stride, h.objectness, h.classes]
    ),
    "top left": lambda heads: rows(heads, lambda h: [h.low, h.size, h.objectness, h.scores]),
    "y first": lambda heads: rows(heads, lambda h: [h.low.flip(-1), h.high.flip(-1), h.scores]),
    "logits for scores": lambda heads: rows(heads, lambda h: [h.low, h.high, h.logits[..., 4:]]),
    "best class": _best_class,
    "best class in rows": _best_class_in_rows,
    "beside raw heads": lambda heads: ([h.logits for h in heads], rows(heads), torch.ones(2)),
    "corners by a matrix": _by_a_matrix,
    "in NumPy": _in_numpy,
}


def _thresholded(heads):
    table = rows(heads)[0]
    return table[table[:, 4] > 0.5]


def _strongest(heads):
    table = rows(heads)[0]
    return table[table[:, 4].topk(20).indices]


def _thresholded_in_numpy(heads):
    table = rows(heads)[0].numpy()
    return torch.from_numpy(table[table[:, 4] > 0.5])


UNREADABLE = {
    "threshold": _thresholded,
    "threshold, beside raw heads": lambda heads: (_thresholded(heads), [h.raw for h in heads]),
    "threshold in NumPy": _thresholded_in_numpy,
    "lists": lambda heads: rows(heads).tolist(),
    "the strongest": _strongest,
    "clipped": lambda heads: rows(heads, lambda h: [h.low.clamp(min=0), h.high, h.scores]),
    "other scores": lambda heads: rows(heads, lambda h: [h.low, h.high, h.scores.sqrt()]),
    "two units": lambda heads: rows(heads, lambda h: [h.centre / h.image, h.size, h.scores]),
}


def grows_as_v5(logits):
    return (2 * logits.sigmoid()) ** 2


class Decoding(nn.Module):
    """Wraps a model that returns raw heads. `layout` makes the output from a list of Parts."""

    def __init__(
        self,
        layout=rows,
        body=None,
        sizes=(COARSE, FINE),
        grow=torch.exp,
        scale=1.0,
        classes=torch.sigmoid,
    ):
        super().__init__()
        self.body = body or with_attributes()
        self.layout = layout
        self.sizes = sizes
        self.formulas = grow, scale, classes

    def forward(self, x):
        pairs = zip(self.body(x), self.sizes, strict=True)
        return self.layout([Parts(raw, anchors, x, *self.formulas) for raw, anchors in pairs])


class Heads(nn.Module):
    """A tiny network with a raw head for each stride."""

    def __init__(self, strides=(32, 16), anchors=3, classes=2, activation=nn.ReLU, eps=1e-5):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.BatchNorm2d(4, eps), activation())
        self.heads = nn.ModuleList(
            nn.Sequential(nn.MaxPool2d(stride // 4), nn.Conv2d(4, anchors * (5 + classes), 1))
            for stride in strides
        )

    def forward(self, x):
        x = self.stem(x)
        return [head(x) for head in self.heads]


def offered(message):
    """Each set of --anchors and --masks in a refusal, as keywords."""
    choices = []
    for anchors, masks in re.findall(r"(?:--anchors (\S+) )?--masks ([\d,/]*\d)", message):
        choice = {"masks": tuple(tuple(map(int, mask.split(","))) for mask in masks.split("/"))}
        if anchors:
            choice["anchors"] = tuple(map(float, anchors.split(",")))
        choices.append(choice)
    return choices
