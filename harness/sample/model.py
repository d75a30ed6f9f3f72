"""A two-headed YOLO for circles, squares and triangles, written as a user would write it."""

import torch
from torch import Tensor, nn


def block(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    """Return darknet's usual layer: a convolution, a batch norm and its `leaky` activation."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False),
        nn.BatchNorm2d(outputs),
        nn.LeakyReLU(0.1),
    )


class ShapesYolo(nn.Module):
    """The detector. It returns the raw heads, coarsest first."""

    def __init__(self) -> None:
        super().__init__()
        self.anchors = [[(52, 52), (72, 72)], [(24, 24), (36, 36)]]
        self.stem = nn.Sequential(block(3, 12, 3, 2), block(12, 24, 3, 2), block(24, 32, 3))
        self.pool = nn.MaxPool2d(2, 2)
        self.residual = nn.Sequential(block(32, 32, 3), block(32, 32, 3))
        self.deep = nn.Sequential(
            block(32, 64, 3, 2),
            block(64, 64, 3, groups=4),
            nn.MaxPool2d(3, 1, 1),
            block(64, 48, 3),
            nn.Dropout(0.05),
        )
        self.coarse = nn.Sequential(block(48, 64, 3), nn.Conv2d(64, 16, 1))
        self.lateral = nn.Sequential(block(48, 32, 1), nn.Upsample(scale_factor=2))
        self.fine = nn.Sequential(block(64, 48, 3), nn.Conv2d(48, 16, 1))

    def forward(self, x: Tensor) -> list[Tensor]:
        x = self.pool(self.stem(x))
        x = x + self.residual(x)
        deep = self.deep(x)
        return [self.coarse(deep), self.fine(torch.cat([self.lateral(deep), x], 1))]
