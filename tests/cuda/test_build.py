"""The CUDA build compiles and links with no GPU and no driver."""

import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

import harness
from harness.engines import cuda, recipe
from harness.engines.container import Container
from harness.engines.settings import read_settings
from harness.engines.tarball import source_tarball
from harness.files import shipped
from tests.conftest import need
from tests.support.common import cli


@pytest.fixture(scope="module")
def toolkit():
    need("cuda", cuda.nvcc(), "there is no nvcc")
    return Path(cuda.nvcc()).resolve().parents[1]


def test_the_cuda_build_needs_no_driver(toolkit):
    binary = recipe.build_native(read_settings({"cuda": True, "cuda_arch": "8.6"}))
    libraries = subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
    assert "libcublas" in libraries
    assert "libcuda.so" not in libraries
    assert "not found" not in libraries


def test_an_architecture_that_the_toolkit_lacks_is_refused(toolkit):
    with pytest.raises(harness.EngineError, match=r"cannot build for 30\. Choose .* 86"):
        harness.build(engine="native", cuda=True, cuda_arch="30")


def link_command(here):
    """What make would run last."""
    with tarfile.open(source_tarball(read_settings({}))) as tar:
        tar.extractall(here, filter="data")
        (here / tar.getnames()[0].split("/")[0]).rename(here / "source")
    shutil.copytree(shipped("darknet"), here, dirs_exist_ok=True)
    variables = recipe.make_variables(read_settings({"cuda": True, "cuda_arch": "86"}))
    command = ["env", *variables, "make", "--dry-run"]
    return subprocess.check_output(command, cwd=here, text=True).partition("echo link")[2]


@pytest.mark.parametrize("release", ["12.9", "13.0"])
def test_a_complete_toolkit_supplies_every_library(toolkit, here, monkeypatch, release):
    """Beside the wheels of CUDA 13, which torch brings."""
    home = here / "cuda"
    for folder in ("bin", "lib64"):
        (home / folder).mkdir(parents=True)
    (home / "bin/nvcc").write_text(f"#!/bin/sh\necho release {release} sm_86\n")
    (home / "bin/nvcc").chmod(0o755)
    libraries = [home / f"lib64/lib{name}.so" for name in ("cudart", "cublas", "curand")]
    for library in libraries:
        library.touch()
    monkeypatch.setenv("CUDA_HOME", str(home))
    assert re.findall(r"\S+\.so\S*", link_command(here)) == list(map(str, libraries))


def test_wheels_of_another_major_version_are_never_used(toolkit, here):
    (here / "nvcc").write_text("#!/bin/sh\necho release 12.9\n")
    (here / "nvcc").chmod(0o755)
    assert cuda.matching_wheels(cuda.nvcc())
    assert not cuda.matching_wheels(str(here / "nvcc"))


@pytest.mark.parametrize("engine", ["auto", "native", "opencv"])
def test_no_gpu_is_never_a_cpu_run(here, engine):
    done = cli("demo", "--cuda", "--engine", engine, env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.returncode, done.stdout) == (3, "")
    assert "--cuda" in done.stderr


def stand_in(client, toolkit):
    """Debian with NVIDIA's own packages where NVIDIA's image has them.

    Like that image, it cannot fetch darknet's source.
    """
    base = os.environ.get("DARKNET_HARNESS_BASE_IMAGE", "debian:bookworm-slim")
    lines = f"FROM {base}\nCOPY cuda /usr/local/cuda\nENV PATH=/usr/local/cuda/bin:$PATH\n".encode()
    lines += b"RUN rm /usr/bin/sha256sum\n"
    with tempfile.TemporaryFile() as context:
        with tarfile.open(fileobj=context, mode="w") as tar:
            entry = tarfile.TarInfo("Dockerfile")
            entry.size = len(lines)
            tar.addfile(entry, io.BytesIO(lines))
            tar.add(toolkit, "cuda", filter=lambda e: None if e.name.endswith("_static.a") else e)
        context.seek(0)
        tag = "darknet-harness-cuda-stand-in"
        client.images.build(fileobj=context, custom_context=True, tag=tag, rm=True)
    return tag


def test_the_dockerfile_builds(client, toolkit):
    options = {"cuda": True, "cuda_arch": "86", "base_image": stand_in(client, toolkit)}
    image = recipe.build_image(read_settings(options), client)
    with Container(client, image, cuda=False).start("ldd /usr/local/bin/darknet") as process:
        libraries = process.stdout.read().decode()
    assert "libcublas" in libraries
    assert "not found" not in libraries
