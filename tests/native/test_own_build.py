"""A build that gives no layers is tried for the maxpool fault by its boxes alone."""

import os
import shutil
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pytest

import harness
from harness.engines.choice import choose_engine
from harness.engines.job import Description, Engine
from harness.engines.settings import Settings
from harness.forks.builds import build_faults
from harness.forks.known import ALEXEYAB
from harness.formats import cfg
from harness.formats.network import parse_network, read_network
from harness.verify.own_build import OwnBuild
from tests.support.common import ASTRONAUT, cfg_file
from tests.support.seeded import seeded_checkpoint

POOLS = ["size=5 stride=1", "size=2 stride=2 padding=2"]
OWN = os.environ.get("DARKNET_HARNESS_DARKNET")


def pooling(pool):
    """Its head reads only the top left cell, which at stride 1 even a faulty build gets right."""
    body = f"[convolutional] filters=8 size=3 stride=1 pad=1 activation=leaky [maxpool] {pool} "
    body += "[convolutional] filters=6 size=1 stride=32 activation=linear "
    return cfg_file(body + "[yolo] mask=0 num=1 classes=1 anchors=8,8", 32, 32)


@dataclass
class BoxesOnly:
    """Real darknet without its layers. With `narrow`, its pools leave out their left column."""

    engine: Engine
    about: Description
    narrow: bool

    @contextmanager
    def run(self, job, threads):
        if self.narrow:
            edit = job.net.layers[1].section, {"size": 1, "padding": 0}
            job = replace(job, net=parse_network(cfg.edit(job.net.text, [edit]), job.net.file))
        with self.engine.run(job, threads) as records:
            yield ((tag, values) for tag, values in records if tag < 0)


@pytest.mark.parametrize("narrow", [False, True])
@pytest.mark.parametrize("pool", POOLS)
def test_the_trials_box_shows_a_column_that_a_pool_leaves_out(here, pool, narrow):
    net = read_network(pooling(pool))
    (fault,) = build_faults(net, ALEXEYAB, {})
    engine = choose_engine(Settings(engine="native"), read_network(cfg_file("[maxpool] size=2")))
    assert OwnBuild(BoxesOnly(engine, engine.about, narrow), net, 60).has_fault(fault) == narrow


@pytest.mark.skipif(not OWN, reason="set DARKNET_HARNESS_DARKNET")
def test_your_build_gets_the_same_verdict_without_its_library(here):
    file = pooling(POOLS[0])
    checkpoint = seeded_checkpoint(file, here)
    (here / "bin").mkdir()
    beside_library, alone = (
        harness.check(checkpoint, cfg=file, images=ASTRONAUT, darknet=binary)
        for binary in (OWN, shutil.copy(OWN, here / "bin"))
    )
    assert (alone.passed, alone.first_bad_layer) == (
        beside_library.passed,
        beside_library.first_bad_layer,
    )
    assert alone.passed or "left edge" in alone.message
