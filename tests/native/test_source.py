"""Darknet's source on a machine without apt. The mirror is a server of our own."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

import harness
from harness.engines.settings import read_settings
from harness.engines.tarball import source_tarball
from tests.support.common import SCENE

POOL = "debian/pool/main/d/darknet"
NAME = "darknet_0.0.0+git20180914.61c9d02e.orig.tar.xz"


@pytest.fixture
def mirror(here, monkeypatch):
    """Its URL. The cache is empty, and the PATH has the compiler's commands but no apt."""
    (here / POOL).mkdir(parents=True)
    shutil.copy(source_tarball(read_settings({})), here / POOL / NAME)
    (here / "bin").mkdir()
    for tool in ("gcc", "make", "tar", "xz"):
        (here / "bin" / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(here / "bin"))
    monkeypatch.setenv("DARKNET_HARNESS_CACHE", str(here / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=here)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("place", ["debian", "debian/", f"{POOL}/", f"{POOL}/{NAME}"])
def test_a_mirror_stands_in_for_apt(here, mirror, place):
    with pytest.raises(harness.EngineError, match="Pass `source` with the URL of a Debian mirror"):
        harness.build()
    fetched = source_tarball(read_settings({"source": f"{mirror}/{place}"}))
    assert fetched.read_bytes() == (here / POOL / NAME).read_bytes()
    assert source_tarball(read_settings({})) == fetched


@pytest.mark.parametrize(("place", "said"), [("ubuntu", "404"), ("debian", "with SHA-256")])
def test_a_wrong_mirror_is_an_error_and_no_fallback(here, mirror, monkeypatch, place, said):
    (here / POOL / NAME).write_bytes(b"something else")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{here}/none.sock")
    with pytest.raises(harness.EngineError, match=said):
        harness.demo(engine="auto", source=f"{mirror}/{place}", images=SCENE)
    assert not (here / "cache/source.tar.xz").exists()
