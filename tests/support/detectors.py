"""YOLOv3, YOLOv5n and YOLOv7-tiny, written by hand with the key names of their code bases."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F

from tests.support.classifiers import conv

ANCHORS = [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326]


def _named(inputs, outputs, size, stride=1, names=("conv", "bn", "relu")):
    steps = conv(inputs, outputs, size, stride), nn.BatchNorm2d(outputs), nn.LeakyReLU(0.1)
    return OrderedDict(zip(names, steps, strict=True))


class _Residual(nn.Sequential):
    def __init__(self, width):
        first = _named(width, width // 2, 1, names=("conv1", "bn1", "relu1"))
        super().__init__(first | _named(width // 2, width, 3, names=("conv2", "bn2", "relu2")))

    def forward(self, x):
        return x + super().forward(x)


class YoloV3(nn.Module):
    """Returns three raw heads, coarsest first."""

    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(_named(3, 32, 3, names=("conv1", "bn1", "relu1")))
        for stage, count in enumerate((1, 2, 8, 8, 4), 1):
            width = 32 << stage
            steps = _named(width // 2, width, 3, 2, ("ds_conv", "ds_bn", "ds_relu"))
            steps |= {f"residual_{i}": _Residual(width) for i in range(count)}
            self.backbone.add_module(f"layer{stage}", nn.Sequential(steps))
        for i, (inputs, width) in enumerate(((1024, 512), (768, 256), (384, 128))):
            if i:
                self.add_module(f"embedding{i}_cbl", nn.Sequential(_named(2 * width, width, 1)))
            shapes = [(inputs, width, 1), *[(width, 2 * width, 3), (2 * width, width, 1)] * 3][:6]
            branch = nn.Sequential(*(nn.Sequential(_named(*shape)) for shape in shapes))
            branch.add_module("conv_out", nn.Conv2d(2 * width, 255, 1))
            self.add_module(f"embedding{i}", branch)

    def forward(self, x):
        stages, heads = [], []
        for step in self.backbone:
            stages = [*stages[-2:], x := step(x)]
        for i in range(3):
            if i:
                x = F.interpolate(getattr(self, f"embedding{i}_cbl")(x), scale_factor=2)
                x = torch.cat([x, stages[-1 - i]], 1)
            branch = getattr(self, f"embedding{i}")
            x = branch[:5](x)
            heads.append(branch[5:](x))
        return heads


class Conv(nn.Sequential):
    def __init__(self, inputs, outputs, size=1, stride=1, act=nn.SiLU):
        kernel = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
        super().__init__(OrderedDict(conv=kernel, bn=nn.BatchNorm2d(outputs, 1e-3), act=act()))


class Bottleneck(nn.Module):
    def __init__(self, width, adds):
        super().__init__()
        self.cv1, self.cv2, self.adds = Conv(width, width), Conv(width, width, 3), adds

    def forward(self, x):
        y = self.cv2(self.cv1(x))
        return x + y if self.adds else y


class C3(nn.Module):
    def __init__(self, inputs, outputs, count=1, adds=False):
        super().__init__()
        half = outputs // 2
        self.cv1, self.cv2, self.cv3 = (
            Conv(inputs, half),
            Conv(inputs, half),
            Conv(outputs, outputs),
        )
        self.m = nn.Sequential(*(Bottleneck(half, adds) for _ in range(count)))

    def forward(self, x):
        return self.cv3(torch.cat([self.m(self.cv1(x)), self.cv2(x)], 1))


class SPPF(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cv1, self.cv2 = Conv(width, width // 2), Conv(2 * width, width)

    def forward(self, x):
        pyramid = [self.cv1(x)]
        for _ in range(3):
            pyramid.append(F.max_pool2d(pyramid[-1], 5, 1, 2))
        return self.cv2(torch.cat(pyramid, 1))


class Implicit(nn.Module):
    def __init__(self, width, centre):
        super().__init__()
        self.implicit = nn.Parameter(centre + 0.1 * torch.randn(1, width, 1, 1))


class Detect(nn.Module):
    """Finest first. Keeps its anchors in cells, and decodes in place as YOLOv5 does."""

    def __init__(self, widths, implicit=False, classes=80, strides=(8, 16, 32), anchors=ANCHORS):
        super().__init__()
        self.no, self.stride = 5 + classes, torch.tensor(strides).float()
        table = torch.tensor(anchors).view(len(widths), -1, 2) / self.stride.view(-1, 1, 1)
        self.register_buffer("anchors", table)
        filters = table.shape[1] * self.no
        self.m = nn.ModuleList(nn.Conv2d(width, filters, 1) for width in widths)
        self.ia = nn.ModuleList(Implicit(width, 0) for width in widths if implicit)
        self.im = nn.ModuleList(Implicit(filters, 1) for _ in widths if implicit)

    def forward(self, features):
        raws, rows = [], []
        for i, x in enumerate(features):
            x = (
                self.m[i](self.ia[i].implicit + x) * self.im[i].implicit
                if self.ia
                else self.m[i](x)
            )
            n, _, h, w = x.shape
            raws.append(x.view(n, -1, self.no, h, w).permute(0, 1, 3, 4, 2).contiguous())
            y = raws[-1].sigmoid()
            cells = torch.stack(torch.meshgrid(torch.arange(w), torch.arange(h), indexing="xy"), -1)
            y[..., :2] = (2 * y[..., :2] - 0.5 + cells) * self.stride[i]
            y[..., 2:4] = (
                (2 * y[..., 2:4]) ** 2 * self.anchors[i].view(-1, 1, 1, 2) * self.stride[i]
            )
            rows.append(y.view(n, -1, self.no))
        return torch.cat(rows, 1), raws


class Join(nn.Module):
    def forward(self, parts):
        return torch.cat(parts, 1)


class Wired(nn.Module):
    """A list of modules, each with the indices that it reads."""

    def __init__(self, steps):
        super().__init__()
        self.reads = [step[0] if isinstance(step, tuple) else -1 for step in steps]
        self.model = nn.ModuleList(step[1] if isinstance(step, tuple) else step for step in steps)

    def forward(self, x):
        ys = []
        for reads, module in zip(self.reads, self.model, strict=True):
            x = [ys[i] for i in reads] if isinstance(reads, list) else ys[reads] if ys else x
            ys.append(module(x))
        return ys[-1]


def yolov5n():
    up = nn.Upsample(scale_factor=2)
    steps = [Conv(3, 16, 6, 2)]
    for width, count in ((32, 1), (64, 2), (128, 3), (256, 1)):
        steps += [Conv(width // 2, width, 3, 2), C3(width, width, count, adds=True)]
    steps += [SPPF(256), Conv(256, 128), up, ([-1, 6], Join()), C3(256, 128)]
    steps += [Conv(128, 64), up, ([-1, 4], Join()), C3(128, 64)]
    steps += [Conv(64, 64, 3, 2), ([-1, 14], Join()), C3(128, 128)]
    steps += [Conv(128, 128, 3, 2), ([-1, 10], Join()), C3(256, 256)]
    return Wired([*steps, ([17, 20, 23], Detect((64, 128, 256)))])


def yolov7_tiny():
    """Its four-way concatenations list the newest layer first, and darknet's cfg the oldest."""

    def leaky(*shape):
        return Conv(*shape, act=lambda: nn.LeakyReLU(0.1))

    def elan(inputs, width):
        branches = [leaky(inputs, width), (-2, leaky(inputs, width))]
        branches += [leaky(width, width, 3), leaky(width, width, 3)]
        return [*branches, ([-1, -2, -3, -4], Join()), leaky(4 * width, 2 * width)]

    steps = [leaky(3, 32, 3, 2), leaky(32, 64, 3, 2), *elan(64, 32)]
    for width in (64, 128, 256):
        steps += [nn.MaxPool2d(2), *elan(width, width)]
    steps += [leaky(512, 256), (-2, leaky(512, 256))]
    steps += [(-1 - i, nn.MaxPool2d(size, 1, size // 2)) for i, size in enumerate((5, 9, 13))]
    steps += [([-1, -2, -3, -4], Join()), leaky(1024, 256), ([-1, -7], Join()), leaky(512, 256)]
    for width, lateral in ((128, 21), (64, 14)):
        steps += [leaky(2 * width, width), nn.Upsample(scale_factor=2)]
        steps += [
            (lateral, leaky(2 * width, width)),
            ([-1, -2], Join()),
            *elan(2 * width, width // 2),
        ]
    for width, lateral in ((128, 47), (256, 37)):
        steps += [
            leaky(width // 2, width, 3, 2),
            ([-1, lateral], Join()),
            *elan(2 * width, width // 2),
        ]
    steps += [(i, leaky(width, 2 * width, 3)) for i, width in ((57, 64), (65, 128), (73, 256))]
    return Wired([*steps, ([74, 75, 76], Detect((128, 256, 512), implicit=True))])
