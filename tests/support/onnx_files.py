"""Seeded .weights files, and ways to run the ONNX files that are made of them."""

from pathlib import Path

import numpy as np

import harness
from harness.engines.onnx_runtime import OnnxModel
from harness.formats.network import read_network
from harness.formats.params import Params
from harness.formats.weights import write_weights
from harness.reference.module import KEYS
from tests.support.common import ASTRONAUT
from tests.support.seeded import photos, seeded_darknet


def seeded_weights(cfg, folder=Path(), seed=0):
    net = read_network(cfg)
    blocks = seeded_darknet(net, seed).blocks
    params = {layer.index: _params_of(blocks[layer.index]) for layer in net.weighted}
    path = folder / "seeded.weights"
    with path.open("wb") as file:
        write_weights(file, net.weighted, params, verbatim=True)
    return path


def _params_of(block):
    state = block.state_dict()
    return Params({name: state[key].numpy() for name, key in KEYS.items() if key in state})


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
