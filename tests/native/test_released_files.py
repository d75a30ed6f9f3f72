"""What users stored with the first release still opens."""

import harness
from tests.support.common import ASTRONAUT, ROOT, passed
from tests.support.released import every_rewrite


def test_an_exported_cfg_still_matches_its_model():
    cfg = ROOT / "tests/fixtures/format-1.cfg"
    assert passed(harness.check(model=every_rewrite(), cfg=cfg, images=ASTRONAUT))
