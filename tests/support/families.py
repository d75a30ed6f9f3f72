"""One small member of each well-known convolutional family, built by torchvision or timm."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import cv2
import numpy as np
import timm
import torch
import torchvision
from torch import nn

import harness
from harness.forks.known import FORKS
from tests.support.classifiers import IMAGENET
from tests.support.common import ASTRONAUT
from tests.support.seeded import photos, seeded

VALIDATED, UNVALIDATED, REFUSED, FAILED = "validated", "unvalidated", "refused", "failed"


@dataclass
class Attempt:
    result: str
    detail: str  # the forks that run it, or why nothing was written
    export: object = None
    model: object = None  # with its input scaling


@dataclass(frozen=True)
class Family:
    name: str
    library: str
    member: str
    side: int = 64
    options: dict = field(default_factory=dict)

    def build(self):
        if self.library == "timm":
            return timm.create_model(self.member, **self.options)
        return torchvision.models.get_model(self.member, **self.options)

    @property
    def shape(self):
        return 3, self.side, self.side

    @property
    def scaling(self):
        """What its training code does to an image."""
        record = vars(timm.get_pretrained_cfg(self.member)) if self.library == "timm" else IMAGENET
        return {"mean": record["mean"], "std": record["std"]}

    def with_scaling(self, model):
        return nn.Sequential(torchvision.transforms.Normalize(**self.scaling), model)

    def attempt(self, folder):
        whole = seeded(lambda: self.with_scaling(self.build()), self.shape)
        options = {"size": (self.side, self.side), "images": ASTRONAUT, "engine": "auto"}
        options |= self.scaling
        try:
            done = harness.export(model=whole[1], output=Path(folder, "net"), **options)
        except harness.BadInput as refusal:
            return Attempt(REFUSED, obstacle(refusal))
        if not done:
            return Attempt(FAILED, done.result.cause)
        forks = ", ".join(name for name in FORKS if name in done.runs_on)
        return Attempt(VALIDATED if done.result else UNVALIDATED, forks, done, whole)

    def row(self, attempt):
        member = f"{self.library} `{self.member}`"
        return f"| {self.name} | {member} | {self.side} | {attempt.result} | {attempt.detail} |"


def obstacle(refusal):
    named = re.search("no exact equivalent of (.*), so no target", str(refusal))
    return named[1] if named else str(refusal)


@torch.no_grad()
def both_outputs(model, export, shape):
    """The module's and the written files', on two photographs, without the harness's verdict."""
    images = photos(shape, 3)[1:]  # the first is the one that the export was validated on
    expected = model(images)
    if isinstance(expected, dict):  # torchvision's segmentation models
        expected = expected["out"]
    if "opencv" in export.runs_on:
        net = cv2.dnn.readNetFromDarknet(str(export.cfg), str(export.weights))
        found = []
        for image in images:
            net.setInput(image[None].numpy())
            found.append(net.forward().copy())
    else:
        found = harness.load(export.cfg, export.weights)(images).numpy()
    return expected.flatten(1).numpy(), np.reshape(found, (len(images), -1))


def assert_files_compute(model, export, shape):
    expected, found = both_outputs(model, export, shape)
    # Against what the image changes, so that a large constant output cannot hide an error.
    variation = np.abs(expected[0] - expected[1]).max()
    assert np.abs(found - expected).max() < 1e-3 * variation


def _torchvision(name, member, side=64, **options):
    return Family(name, "torchvision", member, side, options)


def _timm(name, member, side=64):
    return Family(name, "timm", member, side)


_INCEPTION = {"transform_input": True, "aux_logits": False, "init_weights": False}
CLASSIFIERS = [
    _torchvision("AlexNet", "alexnet"),
    _torchvision("ConvNeXt", "convnext_tiny"),
    _torchvision("DenseNet", "densenet121"),
    _torchvision("EfficientNet", "efficientnet_b0"),
    _torchvision("GoogLeNet", "googlenet", **_INCEPTION),
    _torchvision("Inception v3", "inception_v3", 96, **_INCEPTION),
    _torchvision("MNASNet", "mnasnet0_5"),
    _torchvision("MobileNetV2", "mobilenet_v2"),
    _torchvision("MobileNetV3", "mobilenet_v3_small"),
    _torchvision("RegNetX", "regnet_x_400mf"),
    _torchvision("RegNetY", "regnet_y_400mf"),
    _torchvision("ResNet", "resnet18"),
    _torchvision("ShuffleNetV2", "shufflenet_v2_x0_5"),
    _torchvision("SqueezeNet", "squeezenet1_1"),
    _torchvision("VGG", "vgg11_bn"),
    _timm("Blur-pooled ResNet", "resnetblur18"),
    _timm("CSPNet", "cs3darknet_focus_s"),
    _timm("Darknet", "darknet17"),
    _timm("DLA", "dla46_c"),
    _timm("DPN", "dpn48b"),
    _timm("ECA-ResNet", "ecaresnet26t"),
    _timm("EfficientNet-Lite", "tf_efficientnet_lite0"),
    _timm("EfficientNetV2", "tf_efficientnetv2_b0"),
    _timm("FBNet", "fbnetc_100"),
    _timm("GENet", "gernet_s"),
    _timm("GhostNet", "ghostnet_050"),
    _timm("HardCoRe-NAS", "hardcorenas_a"),
    _timm("HGNetV2", "hgnetv2_b0"),
    _timm("HRNet", "hrnet_w18_small"),
    _timm("LCNet", "lcnet_050"),
    _timm("MixNet", "mixnet_s"),
    _timm("MobileNetV1", "mobilenetv1_100"),
    _timm("MobileNetV4", "mobilenetv4_conv_small"),
    _timm("MobileOne", "mobileone_s1"),
    _timm("NFNet", "nf_regnet_b0"),
    _timm("RepGhost", "repghostnet_050"),
    _timm("RepVGG", "repvgg_a0"),
    _timm("Res2Net", "res2net50_48w_2s"),
    _timm("ResNeSt", "resnest14d"),
    _timm("ResNetV2", "resnetv2_18"),
    _timm("ResNeXt", "resnext26ts"),
    _timm("ReXNet", "rexnet_100"),
    _timm("SE-ResNet", "seresnet18"),
    _timm("SelecSLS", "selecsls42"),
    _timm("SK-ResNet", "skresnet18"),
    _timm("StarNet", "starnet_s050"),
    _timm("TResNet", "tresnet_m"),
    _timm("VoVNet", "ese_vovnet19b_slim_dw"),
    _timm("Xception", "legacy_xception"),
]
SEGMENTERS = [
    _torchvision("DeepLabV3", "deeplabv3_mobilenet_v3_large", weights_backbone=None),
    _torchvision("FCN", "fcn_resnet50", weights_backbone=None),
    _torchvision("LR-ASPP", "lraspp_mobilenet_v3_large", weights_backbone=None),
]
