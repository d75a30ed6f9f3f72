"""OpenCV reads an exported cfg as it is, though its defaults are not darknet's."""

import cv2
import numpy as np
import pytest

import harness
from harness.tracing.recording.model import Model
from tests.support import modules
from tests.support.decoders import Decoding
from tests.support.seeded import photos, seeded

NAMES = ["strided 1×1", "upsample", "ceiling pool", "zero-padded pool", "split", "wide clamp"]
FACTORIES = {name: modules.ORIGINAL[name] for name in NAMES} | modules.NEWER


def in_opencv(model, x):
    done = harness.export(model=model, size=x.shape[:1:-1], output="net", validate=False)
    assert "opencv" in done.runs_on
    net = cv2.dnn.readNetFromDarknet(str(done.cfg), str(done.weights))
    net.setInput(x.numpy())
    return net.forward(net.getUnconnectedOutLayersNames())


@pytest.mark.parametrize("factory", FACTORIES.values(), ids=FACTORIES)
def test_layers(here, factory):
    model = seeded(factory, (3, 24, 32))
    x = photos((3, 24, 32), 1)
    np.testing.assert_allclose(in_opencv(model, x)[0], Model(model)(x)[0], atol=1e-4)


def test_heads(here):
    x = photos((3, 192, 192), 1)
    found = np.vstack(in_opencv(Decoding(), x))
    wanted = Model(Decoding())(x)[0][0].numpy()
    np.testing.assert_allclose(
        np.sort(found[:, :4] * 192, 0), np.sort(wanted[:, :4], 0), 1e-4, 1e-3
    )
