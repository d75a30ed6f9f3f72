"""Bad input: exit 2, a message, no traceback, and nothing left behind."""

import resource
import shutil
import signal
import socket
import threading
from contextlib import suppress
from pathlib import Path

import pytest

import harness
from harness import BadInput
from harness.engines.settings import read_settings
from tests.support.common import CFG, CHECKPOINT, cfg_file, cli, converted
from tests.support.networks import conv
from tests.support.processes import finished, on_a_full_disk, started, until


@pytest.mark.parametrize(
    "arguments", [["--help"], ["inspect", CFG], ["inspect", "out.weights", "--cfg", CFG]]
)
def test_torch_is_not_imported(here, arguments):
    converted()
    done = cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert done.returncode == 0
    assert " click\n" in done.stderr
    assert " torch\n" not in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "missing.pt", "--cfg", CFG], "missing.pt: expected a checkpoint"),
        (["check", CHECKPOINT, "--cfg", "net.cfg"], "net.cfg, line 7, layer 0"),
        (["check", CHECKPOINT, "--cfg", CHECKPOINT], "expected a cfg"),
        (["demo", "--images", "net.cfg"], "net.cfg: "),
        (["demo", "--model", "nowhere:build"], "No module named 'nowhere'"),
        (["demo", "--names", "net.cfg"], "expected 3 class names"),
        (["demo", "--images", "net.cfg", "--json", "net.cfg"], "not a JSON report"),
        (["convert", CHECKPOINT, "--cfg", CFG, "-o", "no/out.weights"], "does not exist"),
        (["convert", CHECKPOINT, "--cfg", CFG, "-o", "x" * 300], "too long"),
        (["adapt", CHECKPOINT, "--cfg", CFG, "-o", "net"], "not a cfg as darknet-harness wrote"),
        (["export", "--model", "a:b", "--size", "wide", "-o", "a"], "such as 416x320"),
        (["inspect", "\x1b[2J.weights"], r"\x1b[2J.weights"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input(here, arguments, message):
    text = cfg_file(conv(2)).read_text()
    done = cli(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert [path.read_text() for path in here.iterdir()] == [text]


def test_an_output_that_links_to_an_input(here):
    shutil.copy(CHECKPOINT, "model.pt")
    (here / "out.weights").symlink_to("model.pt")
    with pytest.raises(BadInput, match="also an input"):
        converted("model.pt")


def limited(kind, amount):
    return {"preexec_fn": lambda: resource.setrlimit(kind, (amount, amount))}


@pytest.mark.parametrize("back", [False, True])
def test_a_full_disk_keeps_the_old_file(here, back):
    converted()
    source, output = ("out.weights", "old.pth") if back else (CHECKPOINT, "old.weights")
    old = harness.convert(source, cfg=CFG, output=output).output.read_bytes()
    before = {path.name for path in here.iterdir()}
    done = cli("convert", source, "--cfg", CFG, "-o", output, **on_a_full_disk())
    assert done.returncode == 2
    assert "cannot write" in done.stderr
    assert (here / output).read_bytes() == old
    assert {path.name for path in here.iterdir()} == before


def test_a_full_disk_leaves_no_new_file(here):
    done = cli("convert", CHECKPOINT, "--cfg", CFG, "-o", "new.weights", **on_a_full_disk())
    assert done.returncode == 2
    assert "cannot write" in done.stderr
    assert list(here.iterdir()) == []


def test_a_huge_cfg_is_refused_under_a_memory_cap(here):
    done = cli("inspect", cfg_file(conv(2_000_000_000)), **limited(resource.RLIMIT_AS, 1 << 30))
    assert done.returncode == 2
    assert "past the limit" in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_conversion_leaves_nothing(here, number):
    cfg = cfg_file(conv(1024) + conv(1024) * 12)
    (here / "in.weights").write_bytes(b"\0\0\0\0\2".ljust(20, b"\0"))
    with open("in.weights", "ab") as file:
        file.truncate(20 + 4 * 1024 * (4 * 13 + 27 + 12 * 9216))

    def writing():
        links = []
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):  # it was closed meanwhile
                links.append(str(link.readlink()))
        return any(link.startswith(str(here)) and link.endswith("(deleted)") for link in links)

    with started("convert", "in.weights", "--cfg", cfg, "-o", "out.pth") as process:
        until(writing)
        process.send_signal(number)
        assert finished(process)[0] in (130, -signal.SIGKILL)
    assert sorted(path.name for path in here.iterdir()) == ["in.weights", "net.cfg"]


def test_engine_options_come_from_the_environment(monkeypatch):
    for name, value in {
        "ENGINE": " Native ",
        "STOCK": "TRUE",
        "DARKNET": "/a",
        "TIMEOUT": "9",
    }.items():
        monkeypatch.setenv(f"DARKNET_HARNESS_{name}", value)
    assert (read_settings({}).engine, read_settings({}).stock, read_settings({}).timeout) == (
        "native",
        True,
        9,
    )
    assert read_settings({"engine": "docker"}).darknet == ""
    monkeypatch.setenv("DARKNET_HARNESS_CUDA", "maybe")
    with pytest.raises(BadInput, match="DARKNET_HARNESS_CUDA"):
        read_settings({})


def test_a_failed_ssh_login(here):
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=lambda: server.accept()[0].close(), daemon=True).start()
        env = {"DOCKER_HOST": f"ssh://me@127.0.0.1:{server.getsockname()[1]}", "HOME": str(here)}
        done = cli("build", "--engine", "docker", env=env)
    assert done.returncode == 3
    assert "No container engine answers" in done.stderr
    assert "SSH" in done.stderr
