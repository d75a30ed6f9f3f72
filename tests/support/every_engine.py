"""What every engine has to pass."""

from pathlib import Path

import harness
from harness.formats.network import read_network
from harness.formats.weights import WeightsFile
from tests.support.common import converted, finds_the_three, passed


def golden_passes_and_a_fault_fails(golden, **engine):
    result = passed(harness.check(golden.checkpoint, cfg=golden.cfg, **engine))
    assert finds_the_three(result)
    converted(golden.checkpoint, golden.cfg)
    file = WeightsFile("out.weights")
    file.arrays(read_network(golden.cfg).layers[62])["kernel"][3] *= -1
    Path("bad.weights").write_bytes(file.bytes.tobytes())
    bad = harness.check(golden.checkpoint, cfg=golden.cfg, weights="bad.weights", **engine)
    assert (bad.verdict, bad.cause, bad.first_bad_layer) == ("fail", "wrong-filter", 62)
    assert not all(image.agrees for image in bad.images)  # the engine itself showed it
    return result
