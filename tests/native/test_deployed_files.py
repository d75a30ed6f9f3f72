"""What we say of the original darknet, against what it does with the same bytes."""

import pytest

import harness
from harness.engines.choice import build
from harness.engines.settings import read_settings
from harness.forks.known import ORIGINAL
from tests.support import real_forks
from tests.support.common import CFG, CHECKPOINT, SCENE, passed


@pytest.fixture(scope="module")
def engine():
    return build(read_settings({"engine": "native"}))


def disagreements(engine, nets):
    cases = real_forks.with_tidy_copies(nets, ORIGINAL)
    return real_forks.disagreements(cases, ORIGINAL, lambda net: real_forks.computes(engine, net))


@pytest.mark.slow
def test_untidy_cfgs(engine):
    assert disagreements(engine, real_forks.untidy()) == {}


@pytest.mark.slow
def test_published_cfgs(engine, shared):
    assert disagreements(engine, real_forks.published(shared)) == {}


def test_names_files(engine):
    def ran(data):
        return real_forks.labels_are_ours(engine.binary, ORIGINAL, data)

    assert real_forks.names_disagreements(ORIGINAL, ran) == {}


@pytest.mark.parametrize(
    ("old", "new"), [("num=4", "num=6"), ("batch=1", "batch=64"), ("num=4", "num=4\nmap=a.map")]
)
def test_the_check_passes_on_the_cfg_as_it_is(here, old, new):
    (here / "a.map").write_text("0\n1\n2\n")
    (here / "a.cfg").write_text(CFG.read_text().replace(old, new))
    assert passed(harness.check(CHECKPOINT, cfg="a.cfg", images=SCENE)).boxes_matched
