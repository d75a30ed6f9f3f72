"""A darknet that computes a layer wrongly is blamed itself, and the files are not."""

import os
import subprocess
import tarfile

import pytest

import harness
from harness.engines.settings import read_settings
from harness.engines.tarball import source_tarball
from tests.support.common import SCENE, passed


def darknet_with_another_leak(folder):
    """The original from its own Makefile, with a leaky ReLU of slope 0.2 instead of 0.1."""
    with tarfile.open(source_tarball(read_settings({}))) as tar:
        tar.extractall(folder, filter="data")
    (source,) = folder.iterdir()
    header = source / "src/activations.h"
    assert header.read_text().count("x : .1*x") == 1
    header.write_text(header.read_text().replace("x : .1*x", "x : .2*x"))
    command = ["make", "-s", "-C", source, "OPTS=-O0 -w", "obj", "libdarknet.so", "darknet"]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"MAKEFLAGS": ""})
    return source / "darknet"


@pytest.mark.slow
def test_a_build_that_departs_from_darknets_definition_gets_the_cause_engine(here):
    result = harness.demo(images=SCENE, darknet=darknet_with_another_leak(here))
    assert (result.cause, result.first_bad_layer, result.engine) == ("engine", 0, "external")
    assert "the file is right" in result.message
    assert result.fix.startswith("Deploy on another engine")
    passed(harness.demo(images=SCENE))
