"""A model whose cfg in tests/fixtures/format-1.cfg was exported by the first release."""

import torch
from torch import nn

from tests.support.seeded import seeded

SHAPE = (3, 32, 32)


class EveryRewrite(nn.Module):
    """Has the operations that today's export writes in another way."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(12, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU6())
        self.pool = nn.MaxPool2d(3, 1, 1)
        self.last = nn.Conv2d(8, 4, 1)

    def forward(self, x):
        x = self.pool(self.stem(torch.pixel_unshuffle(x, 2)))
        x = torch.channel_shuffle(x, 2).clamp(-500, 300)
        return self.last(x).mean((2, 3))


def every_rewrite():
    return seeded(EveryRewrite, SHAPE)
