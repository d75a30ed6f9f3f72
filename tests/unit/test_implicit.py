"""YOLOv7's implicit layers."""

import re

import numpy as np
import torch
from torch.nn import functional as F

from harness.formats import implicit

KERNEL_SHAPE = (6, 4, 1, 1)


def random_head():
    rng = np.random.default_rng(0)
    return {"kernel": rng.normal(size=KERNEL_SHAPE), "bias": rng.normal(size=KERNEL_SHAPE[0])}


def convolved(x, arrays):
    return F.conv2d(x, torch.from_numpy(arrays["kernel"]), torch.from_numpy(arrays["bias"]))


def test_a_folded_head_computes_what_the_three_layers_did():
    rng = np.random.default_rng(1)
    head = random_head()
    shapes = implicit.implicit_shapes(KERNEL_SHAPE)
    layers = {name: rng.normal(size=shape) for name, shape in shapes.items()}
    x = torch.from_numpy(rng.normal(size=(1, 4, 3, 3)))
    shifted = x + torch.from_numpy(layers[implicit.ADDEND])
    expected = convolved(shifted, head) * torch.from_numpy(layers[implicit.FACTOR])
    folded = implicit.with_implicit_folded(head, layers)
    torch.testing.assert_close(convolved(x, folded), expected)


def test_neutral_layers_leave_a_head_as_it_is():
    head = random_head()
    layers = {}
    for name, shape in implicit.implicit_shapes(KERNEL_SHAPE).items():
        key = implicit.implicit_key("model.105.", name, "0")
        assert implicit.is_implicit_key(key)
        assert re.fullmatch(rf"model\.105\.{implicit.FIRST_HEAD_KEYS}", key)
        layers[name] = np.full(shape, implicit.neutral_value(key))
    np.testing.assert_equal(implicit.with_implicit_folded(head, layers), head)
