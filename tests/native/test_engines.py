"""Native builds, the user's own binary, and what happens when they go wrong."""

import os
import shutil
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import harness
from harness.engines import opencv_copy, recipe
from harness.engines.job import Job
from harness.engines.opencv import OpenCV
from harness.engines.settings import read_settings
from harness.engines.tarball import source_tarball
from harness.formats.network import read_network
from tests.conftest import need
from tests.support.common import CFG, CHECKPOINT, SCENE, SCENES, cli, converted, passed
from tests.support.every_engine import golden_passes_and_a_fault_fails
from tests.support.processes import finished, on_a_full_disk, started, until, working_in

MANY = ["--images", SCENES] * 150


@pytest.fixture
def private(here):
    """Its own temporary folder and cache, holding only the source."""
    (here / "tmp").mkdir(), (here / "cache").mkdir()
    shutil.copy(source_tarball(read_settings({})), here / "cache")
    return {"TMPDIR": str(here / "tmp"), "DARKNET_HARNESS_CACHE": str(here / "cache")}


def test_auto_builds_natively_and_says_so(here):
    done = cli("demo", "--engine", "auto", env={"DOCKER_HOST": f"unix://{here}/none.sock"})
    assert done.returncode == 0
    assert "No container engine answered" in done.stdout
    assert done.stderr == "" or "Building" in done.stderr  # no progress in a log


def test_without_openblas_it_does_not_claim_to_use_it(monkeypatch):
    monkeypatch.setattr("harness.engines.choice.wheel_blas", str)
    result = passed(harness.demo(images=SCENE))
    assert "its own arithmetic" in result.versions["engine"]
    assert any("scipy-openblas32" in note for note in result.notes)


def test_with_neither_it_says_what_to_install(here, private):
    env = private | {"DOCKER_HOST": f"unix://{here}/none.sock", "PATH": str(here)}
    for engine, advice in (("auto", "apt install gcc"), ("docker", "Start Docker")):
        done = cli("build", "--engine", engine, env=env)
        assert done.returncode == 3
        assert advice in done.stderr


def test_another_source_is_refused(here, private):
    done = cli("build", "--source", CFG, env=private)
    assert done.returncode == 3
    assert "with SHA-256" in done.stderr


@pytest.mark.slow
def test_interrupted_builds_and_then_four_cold_checks_at_once(here, private):
    for number in (signal.SIGINT, signal.SIGKILL):
        with started("build", env=private) as process:
            until(lambda: working_in(here / "tmp", "cc1"))
            process.send_signal(number)
            assert finished(process)[0] in (130, -signal.SIGKILL)
        until(lambda: not working_in(here / "tmp"), 10)
    with (
        started("demo", env=private) as a,
        started("demo", env=private) as b,
        started("demo", env=private) as c,
        started("demo", env=private) as d,
    ):
        codes, logs = zip(*map(finished, (a, b, c, d)), strict=True)
    assert codes == (0, 0, 0, 0)
    assert sum("Building" in log for log in logs) == 1
    assert not list((here / "tmp").glob("darknet-harness-*"))


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (signal.SIGSEGV, "stopped before"),
        (signal.SIGKILL, "lack of memory"),
        (signal.SIGSTOP, "no output for 3"),
    ],
)
@pytest.mark.slow
def test_darknet_crashes_or_hangs(here, private, number, message):
    harness.build()
    timeout = 3 if number == signal.SIGSTOP else 600
    with started("demo", *MANY, "--timeout", timeout, env={"TMPDIR": private["TMPDIR"]}) as process:
        os.kill(until(lambda: working_in(here / "tmp", "darknet"))[0], number)
        code, errors = finished(process)
    assert code == 3
    assert message in errors
    assert not working_in(here / "tmp")
    assert not list((here / "tmp").glob("darknet-harness-*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_process(here, private, number):
    harness.build()
    with started("demo", *MANY, env={"TMPDIR": private["TMPDIR"]}) as process:
        until(lambda: working_in(here / "tmp", "darknet"))
        process.send_signal(number)
        assert finished(process)[0] in (130, -signal.SIGKILL)
    until(lambda: not working_in(here / "tmp"), 10)


def test_a_full_temporary_folder(here, private):
    done = cli("demo", **on_a_full_disk(private))
    assert done.returncode == 2
    assert "free space" in done.stderr
    assert not list((here / "tmp").glob("darknet-harness-*"))


def test_awkward_paths(here):
    folder = here / "a b 'c\" $(d) 猫" / ("x" * 150) / ("y" * 150)
    folder.mkdir(parents=True)
    (folder / "w;.weights").write_bytes(converted())
    files = [shutil.copy(path, folder / f"-é {path.name}") for path in (CHECKPOINT, CFG, SCENE)]
    arguments = [
        "--images",
        files[2],
        "--weights",
        folder / "w;.weights",
        "--html",
        folder / "r.html",
    ]
    done = cli("check", files[0], "--cfg", files[1], *arguments, env={"TMPDIR": str(folder)})
    assert done.returncode == 0, done.stderr


@pytest.fixture
def debians():
    path = Path("/usr/bin/darknet")
    need("debian", path.exists(), "Debian's darknet package is not installed")
    return path


@pytest.mark.slow
def test_debians_binary(here, golden, debians):
    result = golden_passes_and_a_fault_fails(golden, darknet=debians)
    assert result.fork == "pjreddie"
    assert all(layer.error is not None for layer in result.layers)


def test_the_native_build(here, golden):
    assert golden_passes_and_a_fault_fails(golden).engine == "native"


def test_a_binary_without_its_library(here):
    binary = shutil.copy(recipe.build_native(read_settings({})), here)
    result = passed(harness.demo(darknet=binary))
    assert result.evidence.startswith("0 of 22 layers")
    assert "Only classes and whole-percent scores" in result.notes[-1]


@pytest.mark.parametrize("script", ["exit 0", "echo Not an option"])
def test_exit_code_0_is_not_trusted(here, script):
    (here / "darknet").write_text(f"#!/bin/sh\n{script}\n")
    (here / "darknet").chmod(0o755)
    with pytest.raises(harness.EngineError):
        harness.demo(darknet="darknet")


def test_our_opencvs_own_error_is_passed_on(here):
    job = Job(here, read_network(CFG), timeout=60)
    job.add_image(np.zeros((192, 192, 3), np.uint8))
    with OpenCV().run(job, threads=1) as records:
        with pytest.raises(harness.EngineError, match=r"OpenCV cannot run .*net\.weights"):
            list(records)


def test_opencv_5_is_left_alone_and_our_own_copy_runs():
    result = passed(harness.demo(engine="opencv", images=SCENE))
    is_our_copy = opencv_copy.VERSION in result.versions["engine"]
    assert is_our_copy == (not cv2.__version__.startswith("4."))
    assert sys.modules["cv2"] is cv2
