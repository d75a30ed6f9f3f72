"""A layer that was added for --mean and --std, in real darknet."""

import harness
from harness.sample.model import ShapesYolo
from tests.support.classifiers import IMAGENET
from tests.support.common import CFG, SCENE, passed, sample, saved
from tests.support.retrained import trained_for


def test_files_written_without_the_model_agree_with_the_model(here):
    options = IMAGENET | {"bgr": True}
    file = saved(trained_for(sample(), **options).state_dict())
    done = harness.convert(file, cfg=CFG, output="net.weights", **options)
    files = {"cfg": done.cfg, "weights": done.output, "images": SCENE}
    assert passed(harness.check(file, **files, **options)).boxes_matched
    assert passed(harness.check(file, model=ShapesYolo, **files, **options)).boxes_matched
