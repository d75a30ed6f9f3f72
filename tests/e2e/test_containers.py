"""What is particular to containers: isolation, clean-up, and other engines."""

import json
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import uuid
from contextlib import contextmanager, suppress

import docker
import pytest

import harness
from harness.engines import recipe
from harness.engines.container import LABEL, Container, connect
from harness.engines.settings import read_settings
from tests.conftest import need
from tests.support.common import CFG, CHECKPOINT, SCENES, cli, passed
from tests.support.every_engine import golden_passes_and_a_fault_fails
from tests.support.processes import finished, started, until

MANY = ["--images", SCENES] * 150
pytestmark = pytest.mark.xdist_group("containers")


@pytest.fixture
def image(client):
    """A build of this file's own, so that other tests' containers do not count."""
    return recipe.build_image(read_settings({"stock": True}), client)


def containers(client, image, **filters):
    return client.api.containers(all=True, filters={"label": LABEL, "ancestor": image, **filters})


def detecting(client, image):
    """The container, once darknet runs in it."""
    (container,) = until(lambda: containers(client, image, status="running"))

    def commands():
        return [row[-1] for row in client.api.top(container)["Processes"]]

    until(lambda: any(command.startswith("darknet detect") for command in commands()))
    return container


def test_it_is_isolated(client, image):
    script = "id -u; ls /sys/class/net; grep CapEff /proc/self/status"
    with Container(client, image, False).start(f"{script}; sleep 60") as process:
        lines = [process.stdout.readline().split()[-1] for _ in range(3)]
        settings = client.api.inspect_container(containers(client, image)[0])["HostConfig"]
    assert lines == [b"65534", b"lo", b"0" * 16]
    assert settings["Memory"] > 0
    assert not settings["Binds"]
    assert containers(client, image) == []


@pytest.fixture
def mounts(monkeypatch):
    """Of each container, as it ends."""
    seen, remove = [], docker.models.containers.Container.remove

    def removing(container, **options):
        seen.append(container.attrs["Mounts"])
        remove(container, **options)

    monkeypatch.setattr(docker.models.containers.Container, "remove", removing)
    return seen


def test_a_local_engine_sees_only_a_copy_and_cannot_write(engine_socket, mounts, here):
    old = os.umask(0o077)
    try:
        weights = harness.convert(CHECKPOINT, cfg=CFG, output="private.weights").output
        passed(harness.demo(engine="docker", weights=weights))
    finally:
        os.umask(old)
    ((mount,),) = mounts
    assert not mount["RW"]
    assert "darknet-harness-scratch" in mount["Source"]
    assert weights.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("sees", ["nothing", "another folder", "a likeness"])
def test_a_local_engine_with_other_files(engine_socket, mounts, here, monkeypatch, sees):
    """As a socket that is passed into a container, or an engine in a virtual machine."""

    def elsewhere(target, source, *args, **options):
        if sees == "a likeness":
            subprocess.run(["cp", "-a", source, here / "job"], check=True)
        elif sees == "another folder":
            (here / "job").mkdir()
        return docker.types.Mount(target, str(here / "job"), *args, **options)

    monkeypatch.setattr("harness.engines.container.Mount", elsewhere)
    assert passed(harness.demo(engine="docker")).engine == "docker"
    assert mounts[-1] == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_no_container(client, image, here, number):
    with started("demo", "--engine", "docker", "--stock", *MANY) as process:
        until(lambda: containers(client, image, status="running"))
        process.send_signal(number)
        assert finished(process)[0] in (128 + number, -signal.SIGKILL)
    until(lambda: not containers(client, image), 10)
    assert list(here.iterdir()) == []


def test_a_container_that_was_never_started_goes_with_a_later_run(client, image, monkeypatch):
    own = f"test-{os.getpid()}"  # so that other tests' new containers are not taken for old ones
    monkeypatch.setattr("harness.engines.container.LABEL", own)
    left, other = (client.containers.create(image, "true", labels=[n]) for n in (own, "other"))

    def remaining():
        with Container(client, image, False).start("true"):
            return {row["Id"] for row in client.api.containers(all=True)} & {left.id, other.id}

    try:
        assert remaining() == {left.id, other.id}
        monkeypatch.setattr("harness.engines.container.ABANDONED", 0)
        assert remaining() == {other.id}
    finally:
        other.remove()


@pytest.mark.parametrize(("action", "message"), [("kill", "stopped"), ("pause", "no output")])
def test_a_container_that_dies_or_hangs(client, image, here, action, message):
    timeout = 8 if action == "pause" else 600
    with started("demo", "--engine", "docker", "--stock", "--timeout", timeout, *MANY) as process:
        getattr(client.api, action)(detecting(client, image))
        code, errors = finished(process)
    assert code == 3
    assert message in errors
    until(lambda: not containers(client, image), 10)


@contextmanager
def over_tcp(path):
    """A loopback port that forwards to the engine's socket. Yields its address and connections."""
    connections = []

    def pump(source, sink):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
        with suppress(OSError):  # also after a reset, or the engine waits for the rest of an upload
            sink.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.socket(socket.AF_UNIX) as engine:
                engine.connect(path)
                connections.append(self.request)
                threading.Thread(target=pump, args=(self.request, engine), daemon=True).start()
                pump(engine, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"tcp://127.0.0.1:{server.server_address[1]}", connections
        server.shutdown()


@pytest.fixture
def engine_socket(client):
    host = os.environ.get("DOCKER_HOST", "unix:///var/run/docker.sock")
    need("container", host.startswith("unix://"), "the engine is not on a local socket")
    return host.removeprefix("unix://")


def test_an_engine_over_tcp(engine_socket, mounts, monkeypatch):
    with over_tcp(engine_socket) as (address, connections):
        monkeypatch.setenv("DOCKER_HOST", address)
        assert passed(harness.demo(engine="docker")).engine == "docker"
    assert connections
    assert mounts == [[]]


def test_an_engine_that_goes_away(client, image, engine_socket, here):
    with over_tcp(engine_socket) as (address, connections):
        with started("demo", "--stock", *MANY, env={"DOCKER_HOST": address}) as process:
            detecting(client, image)  # a cut during the upload may take two minutes to show
            for connection in connections:
                with suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
            assert finished(process)[0] == 3
    until(lambda: not containers(client, image), 10)


def test_a_docker_context(engine_socket, here, monkeypatch):
    need("container", shutil.which("docker"), "the docker command is not installed")
    monkeypatch.setenv("DOCKER_CONFIG", str(here / "config"))
    monkeypatch.delenv("DOCKER_HOST", raising=False)
    host = f"host=unix://{engine_socket}"
    subprocess.run(["docker", "context", "create", "box", "--docker", host], check=True)
    subprocess.run(["docker", "context", "use", "box"], check=True)
    done = cli("demo", "--engine", "docker")
    assert done.returncode == 0, done.stderr


def test_the_users_own_image(image):
    result = passed(harness.demo(image=image))
    assert (result.engine, result.fork) == ("external", "pjreddie")
    assert any("Only classes" in note for note in result.notes)


def test_an_interrupted_build_leaves_nothing(client, here):
    base = os.environ.get("DARKNET_HARNESS_BASE_IMAGE", "debian:bookworm-slim")
    fresh = client.containers.create(base, "true")
    unique = fresh.commit().id  # so that no build step is cached
    fresh.remove()
    try:
        with started("build", "--engine", "docker", "--base-image", unique) as process:
            until(lambda: client.api.containers(filters={"ancestor": unique}))
            process.send_signal(signal.SIGINT)
            assert finished(process)[0] == 130
        until(lambda: not client.api.containers(all=True, filters={"ancestor": unique}), 30)
    finally:
        client.images.remove(unique, force=True)
    passed(harness.demo(engine="docker"))


def test_the_golden_pair_and_a_fault(client, here, golden):
    assert golden_passes_and_a_fault_fails(golden, engine="docker").engine == "docker"


@pytest.fixture
def new_base(client):
    """A name for the base that no build has used. Docker's own cache makes that build quick."""
    base = os.environ.get("DARKNET_HARNESS_BASE_IMAGE", "debian:bookworm-slim")
    recipe.build_image(read_settings({}), client)
    name = f"darknet-harness-test-base:{uuid.uuid4().hex}"
    client.images.get(base).tag(name)
    yield name
    client.images.remove(recipe.build_image(read_settings({"base_image": name}), client))
    client.images.remove(name)


def test_stale_credential_helpers_do_not_stop_a_build(new_base, here, monkeypatch):
    config = {"credsStore": "gone", "credHelpers": {"registry.invalid": "also-gone"}}
    (here / "config.json").write_text(json.dumps(config))
    monkeypatch.setenv("DOCKER_CONFIG", str(here))
    done = cli("build", "--engine", "docker", "--base-image", new_base)
    assert done.returncode == 0, done.stderr
    assert "Building darknet in the image" in done.stderr
    with pytest.raises(harness.EngineError, match="repair docker-credential-gone, docker-cred"):
        harness.build(engine="docker", base_image="Not A Name")


def test_auto_builds_natively_where_the_image_cannot_be_built(client):
    result = passed(harness.demo(engine="auto", base_image="Not A Name"))
    assert result.engine == "native"
    assert any("built natively. Building darknet's image failed" in note for note in result.notes)


def test_podmans_usual_socket_is_found(engine_socket, monkeypatch):
    with tempfile.TemporaryDirectory() as folder:  # a socket's path has to be short
        os.mkdir(f"{folder}/podman")
        os.symlink(engine_socket, f"{folder}/podman/podman.sock")
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/none.sock")
        with pytest.raises(harness.EngineError, match="No container engine answers"):
            connect()  # the user's choice of a host stands
        monkeypatch.delenv("DOCKER_HOST")
        monkeypatch.setattr(
            docker, "from_env", lambda **_: docker.DockerClient(f"unix://{folder}/none.sock")
        )
        assert passed(harness.demo(engine="docker")).engine == "docker"
