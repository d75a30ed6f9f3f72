"""Seeded .weights files, and ways to run the ONNX files that are made of them."""

from pathlib import Path

import numpy as np
import torch

import harness
from harness.engines.onnx_runtime import OnnxModel
from harness.formats.network import read_network
from tests.support.common import ASTRONAUT
from tests.support.seeded import photos, seeded_darknet


def seeded_weights(cfg, folder=Path(), seed=0):
    checkpoint = folder / "seeded.pt"
    torch.save(seeded_darknet(read_network(cfg), seed).state_dict(), checkpoint)
    output = folder / "seeded.weights"
    return harness.convert(checkpoint, cfg=cfg, output=output, trust_cfg=True).output


def to_onnx(weights, cfg, output="model.onnx", images=ASTRONAUT, **options):
    return harness.convert(weights, cfg=cfg, output=output, images=images, **options)


def assert_batch_is_dynamic(path):
    model = OnnxModel(path)
    batch = photos(model.shape, 3).numpy()
    together = model.run(batch)
    for position, image in enumerate(batch):
        for name, alone in model.run(image[None]).items():
            assert together[name].shape == (3, *alone.shape[1:])
            np.testing.assert_allclose(together[name][position], alone[0], rtol=1e-3, atol=1e-4)
