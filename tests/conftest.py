"""Fixtures for what tests need from outside. Each skips without it, unless skips are forbidden."""

import os
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, settings

import harness
from harness.engines import container
from harness.engines.job import cores
from harness.engines.settings import read_settings
from harness.engines.tarball import source_tarball

settings.register_profile(
    "seeded",
    derandomize=not os.environ.get("FUZZ_EXAMPLES"),
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 40)),
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("brief", settings.get_profile("seeded"), max_examples=10)
settings.load_profile("seeded")
os.environ.pop("GITHUB_STEP_SUMMARY", None)
if "PYTEST_XDIST_WORKER" in os.environ:  # threads that spin for a core make everything crawl
    os.environ["OMP_NUM_THREADS"] = str(cores())
    torch.set_num_threads(cores())


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Auditing real models takes a large share of the time, so those unit tests count as slow."""
    for item in items:
        if item.path.parent.name == "unit" and "shared" in item.fixturenames:
            item.add_marker("slow")


def need(what, present, reason):
    """DARKNET_HARNESS_REQUIRE lists what CI insists on."""
    if not present:
        required = what in os.environ.get("DARKNET_HARNESS_REQUIRE", "").split()
        (pytest.fail if required else pytest.skip)(reason)


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("DARKNET_HARNESS_SHARED", "")
    need("models", folder and Path(folder, "models").is_dir(), "set DARKNET_HARNESS_SHARED")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def golden(shared):
    folder = shared / "models/yolo-fastest-1.0"
    return SimpleNamespace(
        checkpoint=shared / "models/yolo-fastest-pt/yolo-fastest.pt",
        cfg=folder / "yolo-fastest.cfg",
        weights=folder / "yolo-fastest.weights",
    )


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """The cfg and data folders of darknet's own source."""
    folder = tmp_path_factory.mktemp("source")
    with tarfile.open(source_tarball(read_settings({}))) as tar:
        for member in tar:
            path = folder.joinpath(*Path(member.name).parts[1:])
            if member.isfile() and path.parent.name in ("cfg", "data"):
                path.parent.mkdir(exist_ok=True, parents=True)
                path.write_bytes(tar.extractfile(member).read())
    return folder


@pytest.fixture(scope="session")
def client():
    try:
        return container.connect()
    except harness.EngineError as error:
        need("container", False, str(error))


@pytest.fixture(scope="session")
def pretrained():
    from huggingface_hub import hf_hub_download

    def download(name, what="hub"):
        try:
            return hf_hub_download(name, "model.safetensors")
        except Exception as error:
            need(what, False, f"cannot download {name}: {error}")

    return download


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
