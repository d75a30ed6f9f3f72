"""Small modules that between them use everything that `export` knows."""

import torch
from torch import nn
from torch.nn import functional as F


class Net(nn.Module):
    """`body(self, x)` between a first and a last convolution. x has 4 channels."""

    def __init__(self, body, width=4, **parts):
        super().__init__()
        self.last, self.body = nn.Conv2d(width, 3, 1), body
        self.first = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4))
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.last(self.body(self, self.first(x)))


def through(part, width=4):
    return lambda: Net(lambda self, x: self.part(x), width, part=part())


def doing(function, width=4):
    return lambda: Net(lambda self, x: function(x), width)


def _shuffle(x):
    n, c, h, w = x.shape
    return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)


def _excite(self, x):
    gate = self.up(F.silu(self.down(x.flatten(2).mean(-1)))).sigmoid()
    return x * gate[:, :, None, None].expand_as(x)


def _in_place(x):
    y = x.clone()
    y += x.relu()
    return y.mul_(2).relu_()


ORIGINAL = {
    "strided 1×1": through(lambda: nn.Conv2d(4, 4, 1, 2)),
    "padded 1×1": through(lambda: nn.Conv2d(4, 4, 1, padding=1)),
    "1×3": through(lambda: nn.Conv2d(4, 4, (1, 3), padding=(0, 1), bias=False)),
    "dilated": through(lambda: nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2)),
    "dilated, unpadded": through(lambda: nn.Conv2d(4, 8, 3, dilation=2, groups=4), 8),
    "same padding": through(
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(4, 4, 3, 2))
    ),
    "lone batch norm": through(lambda: nn.Sequential(nn.ReLU(), nn.BatchNorm2d(4, affine=False))),
    "prelu": through(lambda: nn.PReLU(4)),
    "relu6": doing(lambda x: F.relu6(9 * x)),
    "clamp": doing(lambda x: x.clamp(-0.5, 0.7)),
    "wide clamp": doing(lambda x: x.clamp(-65504, 65504)),
    "wide clamp that bites": doing(lambda x: (900 * x).clamp(-500, 300) / 900),
    "half-open clamps": doing(lambda x: x.clamp(min=-0.5) + x.clamp(max=0.2) + x.clamp(0, 1e4)),
    "hard sigmoid": doing(lambda x: F.hardsigmoid(5 * x)),
    "slope": doing(lambda x: F.leaky_relu(x, 0.2)),
    "elu and tanh": doing(lambda x: F.elu(x) - x.tanh()),
    "arithmetic": doing(lambda x: torch.add(1 - x.relu() / 3, -x, alpha=2)),
    "in place": doing(_in_place),
    "ceiling pool": doing(lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True)),
    "zero-padded pool": doing(lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 2, 1)),
    "average pool": doing(lambda x: F.avg_pool2d(x, 3, 2, 1)),
    "split": doing(lambda x: torch.cat([x.chunk(2, 1)[1].relu(), x[:, :1], x], 1), 7),
    "shuffle": doing(_shuffle),
    "focus": doing(lambda x: F.pixel_unshuffle(x[..., ::2, 1::2], 2), 16),
    "upsample": doing(
        lambda x: F.interpolate(F.max_pool2d(x, 2), x.shape[2:]) + F.dropout(x, training=False)
    ),
    "global pools": doing(lambda x: (x.mean(3).mean(2) + x.amax((2, 3)))[..., None, None]),
    "inference mode": doing(
        torch.inference_mode()(lambda x: F.interpolate(F.max_pool2d(x, 2), None, 2))
    ),
    "channels last": doing(
        lambda x: F.conv2d(
            x.contiguous(memory_format=torch.channels_last), torch.ones(4, 4, 1, 1)
        ).contiguous()
    ),
    "size test": doing(lambda x: x.relu() if x.shape[2] > 8 else x),
}
NEWER = {
    "swish": doing(lambda x: x * x.sigmoid()),
    "mish": doing(lambda x: x * F.softplus(x).tanh() + F.mish(x)),
    "hard swish": doing(lambda x: F.hardswish(4 * x)),
    "excitation": lambda: Net(_excite, down=nn.Linear(4, 2), up=nn.Linear(2, 4)),
    "attention": lambda: Net(
        lambda self, x: x * self.gate(x).sigmoid(), gate=nn.Conv2d(4, 1, 3, padding=1)
    ),
}
NOT_OPENCV = {
    "gelu": doing(lambda x: F.gelu(x, approximate="tanh")),
    "uneven stride": through(lambda: nn.Conv2d(4, 4, 3, (1, 2), 1)),
    "exclusive average": doing(lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
}
