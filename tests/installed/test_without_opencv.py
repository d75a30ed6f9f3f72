"""A default install, in which the OpenCV engine fetches its own copy."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import harness
from harness.engines import opencv_copy
from tests.support.common import CFG, CHECKPOINT, SCENE, converted, passed
from tests.support.seeded import seeded_checkpoint

PROGRAM = Path(sysconfig.get_path("scripts"), "darknet-harness")
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "", "PIP_CONFIG_FILE": os.devnull}


def run(*arguments, program=(PROGRAM,), **env):
    done = subprocess.run(
        [*program, *arguments], capture_output=True, text=True, env=os.environ | env
    )
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture(scope="module")
def first_use(tmp_path_factory):
    """A new cache, and what two processes said that both needed OpenCV in it at once."""
    cache = tmp_path_factory.mktemp("cache")

    def build(_):
        return run("build", "--engine", "opencv", DARKNET_HARNESS_CACHE=str(cache))

    with ThreadPoolExecutor(2) as pool:
        return cache, list(pool.map(build, range(2)))


@pytest.fixture(autouse=True)
def cache(first_use, here, monkeypatch):
    monkeypatch.setenv("DARKNET_HARNESS_CACHE", str(first_use[0]))
    monkeypatch.setenv("DOCKER_HOST", f"unix://{here}/none.sock")
    monkeypatch.delenv("DARKNET_HARNESS_ENGINE", raising=False)
    return first_use[0]


def test_it_is_fetched_once_and_not_into_the_environment(first_use):
    builds = first_use[1]
    assert [done.returncode for done in builds] == [0, 0]
    assert sum("Fetching OpenCV" in done.stderr for done in builds) == 1
    assert "No module" in run("-m", "cv2", program=[sys.executable]).stderr


def test_the_readmes_command_checks_yolov4_tiny(here, shared):
    shutil.copy(shared / "cfg/yolov4-tiny.cfg", "model.cfg")
    seeded_checkpoint(here / "model.cfg", here).rename("model.pth")
    command = ["check", "model.pth", "--cfg", "model.cfg", "-o", "model.weights"]
    done = run(*command, DARKNET_HARNESS_CACHE=str(here / "new cache"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Ran in OpenCV" in done.stdout
    assert Path("model.weights").stat().st_size == 24_251_276  # as the published file


def test_the_demo_passes_with_no_apt_compiler_or_container_engine(here):
    reports = ["--json", "r.json", "--html", "r.html", "--picture", "r.png"]
    done = run("demo", *reports, PATH=str(here), **OFFLINE)
    assert done.returncode == 0, done.stderr
    assert "darknet is not built" in done.stdout
    assert "Docker or Podman" in " ".join(done.stdout.split())
    assert json.loads(Path("r.json").read_text())["engine"] == "opencv"


def test_a_wrong_file_fails_in_our_copy():
    weights = bytearray(converted())
    weights[100_000:120_000] = bytes(20_000)
    Path("bad.weights").write_bytes(weights)
    options = {"cfg": CFG, "images": SCENE, "engine": "opencv"}
    passed(harness.check(CHECKPOINT, weights="out.weights", **options))
    assert not harness.check(CHECKPOINT, weights="bad.weights", **options).passed


def test_a_damaged_copy_heals_itself(capsys):
    library = max(opencv_copy.installed().glob("cv2/cv2*"), key=os.path.getsize)
    with library.open("r+b") as file:
        file.write(bytes(4096))
    passed(harness.demo(engine="opencv", images=SCENE))
    assert "Fetching OpenCV" in capsys.readouterr().err


def test_offline_it_says_how_to_prepare(here):
    done = run("build", "--engine", "opencv", DARKNET_HARNESS_CACHE=str(here), **OFFLINE)
    assert done.returncode == 3
    assert "`darknet-harness build --engine opencv` once with a network" in done.stderr
    assert run("build", "--engine", "opencv", **OFFLINE).returncode == 0  # with the prepared cache


def test_without_pip_it_says_how_to_get_it(here, monkeypatch):
    monkeypatch.setitem(sys.modules, "pip", None)
    monkeypatch.setenv("DARKNET_HARNESS_CACHE", str(here))
    with pytest.raises(harness.EngineError, match="python -m ensurepip"):
        harness.build(engine="opencv")


def test_a_project_with_its_own_harness_module():
    Path("harness.py").write_text("MINE = True\n")
    Path("test_mine.py").write_text(
        "import sys\n"
        "import harness\n"
        "def test_unused():\n"
        "    assert harness.MINE and 'numpy' not in sys.modules\n"
        "def test_used(darknet_check):\n"
        "    for _ in range(2):\n"
        f"        darknet_check({str(CHECKPOINT)!r}, cfg={str(CFG)!r}, images={str(SCENE)!r},\n"
        "                      engine='opencv')\n"
        "        assert sys.modules['harness'] is harness\n"
    )
    done = run("-p", "no:hypothesispytest", program=[sys.executable, "-m", "pytest"])
    assert "2 passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="the other tests are the real thing here")
def test_what_needs_no_build_runs_without_posix():
    script = Path(__file__).with_name("without_posix.py")
    done = run(CHECKPOINT, CFG, SCENE, program=[sys.executable, script])
    assert done.returncode == 0, done.stdout + done.stderr
    assert "needs Linux, since it links with GNU ld's --wrap" in done.stderr
