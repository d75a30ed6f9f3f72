import os
import shutil
import subprocess
import tempfile

import docker

import harness
from harness.engines import recipe
from harness.engines.settings import read_settings
from tests.conftest import need
from tests.support.common import passed
from tests.support.processes import until


def test_a_check_through_podmans_socket(client, monkeypatch):
    need("podman", shutil.which("podman") and os.geteuid() == 0, "this needs Podman, and root")
    tag = recipe.build_image(read_settings({}), client)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # A private service, with settings that also work inside another container.
        with open(f"{folder}/conf", "w") as file:
            file.write('[containers]\ndefault_ulimits = ["nofile=1024:1024", "nproc=4096:4096"]\n')
        command = ["podman", "--root", f"{folder}/root", "--runroot", f"{folder}/run"]
        command += ["--cgroup-manager=cgroupfs", "--events-backend=file", "--runtime=runc"]
        command += ["system", "service", "--time=120", address := f"unix://{folder}/socket"]
        with subprocess.Popen(command, env=os.environ | {"CONTAINERS_CONF": file.name}) as service:
            try:
                until(lambda: os.path.exists(f"{folder}/socket"), 30)
                podman = docker.DockerClient(address, version="auto")
                podman.images.load(client.images.get(tag).save(named=True))
                monkeypatch.setenv("DOCKER_HOST", address)
                assert passed(harness.demo(engine="docker")).engine == "docker"
                assert podman.containers.list(all=True) == []
            finally:
                service.terminate()
