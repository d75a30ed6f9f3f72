"""`adapt --rest` writes names and channels that describe the layers which it took."""

import pytest
import torch

import harness
from harness import BadInput
from tests.support.common import CFG, CHECKPOINT, saved, state
from tests.support.seeded import photos


def test_the_names_come_with_the_heads(here):
    other = saved({"model": state(), "names": ["x", "y", "z"]})
    done = harness.adapt(CHECKPOINT, cfg=CFG, cutoff=3, rest=other, output="mixed")
    assert harness.load(done.cfg).names == ["x", "y", "z"]


@pytest.mark.parametrize("change", [{"keep_classes": [2, 1, 0]}, {"channel_order": [2, 1, 0]}])
def test_a_change_to_layers_that_come_from_the_rest_is_refused(here, change):
    options = {"cfg": CFG, "layers": [2], "rest": CHECKPOINT}
    with pytest.raises(BadInput, match="Join the two models first"):
        harness.adapt(CHECKPOINT, output="mixed", **options, **change)
    joined = harness.adapt(CHECKPOINT, output="joined", **options)
    found = harness.adapt(joined.weights, cfg=joined.cfg, output="mixed", **change)
    wanted = harness.adapt(CHECKPOINT, cfg=CFG, output="whole", **change)
    x = photos((3, 96, 96), 1)
    outputs = [harness.load(each.cfg, each.weights)(x) for each in (found, wanted)]
    torch.testing.assert_close(*outputs, rtol=0, atol=2e-3)
