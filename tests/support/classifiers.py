"""Well-known classifiers, written as users write them, with the usual key names."""

import torch
from torch import nn
from torch.nn import functional as F

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def conv(inputs, outputs, size, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Squeeze(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.pool = nn.AdaptiveAvgPool2d(1)
        self.fc1, self.fc2 = nn.Conv2d(width, width // 16, 1), nn.Conv2d(width // 16, width, 1)

    def forward(self, x):
        return x * self.fc2(self.fc1(self.pool(x)).relu()).sigmoid()


class Residual(nn.Module):
    def __init__(self, widths, sizes, stride, groups, squeeze):
        super().__init__()
        self.depth, middle = len(sizes), sizes.index(3)
        for i, size in enumerate(sizes):
            extra = (stride, groups) if i == middle else ()
            setattr(self, f"conv{i + 1}", conv(widths[i], widths[i + 1], size, *extra))
            setattr(self, f"bn{i + 1}", nn.BatchNorm2d(widths[i + 1]))
        self.se = Squeeze(widths[-1]) if squeeze else nn.Identity()
        self.downsample = nn.Identity()
        if stride > 1 or widths[0] != widths[-1]:
            projection = conv(widths[0], widths[-1], 1, stride)
            self.downsample = nn.Sequential(projection, nn.BatchNorm2d(widths[-1]))

    def forward(self, x):
        y = x
        for i in range(1, self.depth + 1):
            y = getattr(self, f"bn{i}")(getattr(self, f"conv{i}")(y))
            y = F.relu(y, inplace=True) if i < self.depth else self.se(y)
        y += self.downsample(x)
        return F.relu(y, inplace=True)


class ResNet(nn.Module):
    def __init__(self, counts, bottleneck=True, groups=1, squeeze=False, classes=1000):
        super().__init__()
        self.conv1, self.bn1 = conv(3, 64, 7, 2), nn.BatchNorm2d(64)
        self.maxpool = nn.MaxPool2d(3, 2, ceil_mode=True) if squeeze else nn.MaxPool2d(3, 2, 1)
        width = 64
        for stage, count in enumerate(counts):
            blocks, base = [], 64 << stage
            inner = base * (2 if groups > 1 else 1)
            for i in range(count):
                widths = (width, inner, inner, 4 * base) if bottleneck else (width, base, base)
                sizes, stride = (1, 3, 1) if bottleneck else (3, 3), 1 + (stage > 0 and i == 0)
                blocks.append(Residual(widths, sizes, stride, groups, squeeze))
                width = widths[-1]
            setattr(self, f"layer{stage + 1}", nn.Sequential(*blocks))
        self.avgpool = nn.AvgPool2d(7, 1) if squeeze else nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(width, classes)

    def forward(self, x):
        x = self.maxpool(self.bn1(self.conv1(x)).relu())
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(torch.flatten(self.avgpool(x), 1))


def resnet18():
    return ResNet((2, 2, 2, 2), bottleneck=False)


def resnet50():
    return ResNet((3, 4, 6, 3))


def resnext50():
    return ResNet((3, 4, 6, 3), groups=32)


def se_resnext101():
    return ResNet((3, 4, 23, 3), groups=32, squeeze=True)


class Plain(nn.Module):
    def __init__(self, features, side, width):
        super().__init__()
        self.features, self.avgpool = nn.Sequential(*features), nn.AdaptiveAvgPool2d(side)
        self.classifier = nn.Sequential(
            *(nn.Dropout(), nn.Linear(width * side * side, 4096), nn.ReLU(True)),
            *(nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU(True), nn.Linear(4096, 1000)),
        )

    def forward(self, x):
        x = self.avgpool(self.features(x))
        return self.classifier(x.view(x.size(0), -1))


def alexnet():
    steps = [(3, 64, 11, 4, 2), (64, 192, 5, 1, 2), (192, 384, 3, 1, 1), (384, 256, 3, 1, 1)]
    features = []
    for i, step in enumerate([*steps, (256, 256, 3, 1, 1)]):
        features += [nn.Conv2d(*step), nn.ReLU(True)] + [nn.MaxPool2d(3, 2)] * (i in (0, 1, 4))
    return Plain(features, 6, 256)


def vgg11():
    features, width = [], 3
    for stage in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
        for outputs in stage:
            features += [nn.Conv2d(width, outputs, 3, padding=1), nn.ReLU(True)]
            width = outputs
        features.append(nn.MaxPool2d(2))
    return Plain(features, 7, 512)


def _preactivated(inputs, outputs, size):
    return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(True), conv(inputs, outputs, size))


class Dense(nn.ModuleList):
    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def densenet121():
    layers, width = [conv(3, 64, 7, 2), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24, 16):
        widths = range(width, width + 32 * count, 32)
        layers.append(Dense(_preactivated(w, 128, 1) + _preactivated(128, 32, 3) for w in widths))
        width += 32 * count
        if count != 16:
            layers += [_preactivated(width, width // 2, 1), nn.AvgPool2d(2)]
            width //= 2
    end = [nn.BatchNorm2d(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *end, nn.Linear(width, 1000))


class Inverted(nn.Module):
    def __init__(self, inputs, outputs, stride, expansion):
        super().__init__()
        inner, self.adds = inputs * expansion, stride == 1 and inputs == outputs
        steps = {"conv_pw": conv(inputs, inner, 1)} if expansion > 1 else {}
        steps["conv_dw"] = conv(inner, inner, 3, stride, inner)
        steps["conv_pwl" if expansion > 1 else "conv_pw"] = conv(inner, outputs, 1)
        for i, (name, step) in enumerate(steps.items(), 1):
            self.add_module(name, step)
            self.add_module(f"bn{i}", nn.BatchNorm2d(step.out_channels))
            self.add_module(f"act{i}", nn.ReLU6(True) if i < len(steps) else nn.Identity())

    def forward(self, x):
        y = x
        for step in self.children():
            y = step(y)
        return x + y if self.adds else y


class MobileNetV2(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv_stem, self.bn1 = conv(3, 32, 3, 2), nn.BatchNorm2d(32)
        self.blocks, width = nn.Sequential(), 32
        stages = zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), strict=True)
        for outputs, count in stages:
            stride = 2 if outputs in (24, 32, 64, 160) else 1
            first = Inverted(width, outputs, stride, 1 if outputs == 16 else 6)
            rest = [Inverted(outputs, outputs, 1, 6) for _ in range(count - 1)]
            self.blocks.append(nn.Sequential(first, *rest))
            width = outputs
        self.conv_head, self.bn2 = conv(320, 1280, 1), nn.BatchNorm2d(1280)
        self.classifier = nn.Linear(1280, 1000)

    def forward(self, x):
        x = self.blocks(F.relu6(self.bn1(self.conv_stem(x))))
        return self.classifier(F.relu6(self.bn2(self.conv_head(x))).mean((2, 3)))
