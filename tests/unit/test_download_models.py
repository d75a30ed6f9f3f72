"""The manifest of real models, and its script. The server is always one of our own."""

import hashlib
import re
import shutil
import socket
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness.files import sha256
from scripts.download_models import main, read_manifest

COMMIT = "0" * 40
CONTENTS = {"models/a/one.weights": b"\0\1\2" * 100, "models/ab/two.cfg": b"[net]\r\n"}
FIRST, SECOND = CONTENTS
# These may lie beside the data, and no test reads them.
NOTES = {"README.md", "LICENSE"}


@pytest.fixture
def server(here, monkeypatch):
    """Serves the folder `served`, and lists the paths that it was asked for."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=here / "served")

        def log_request(self, *_):
            requests.append(self.path)

        def log_error(self, *_):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", requests=requests)
        http.shutdown()


@pytest.fixture
def served(here):
    """Writes a manifest of CONTENTS, and returns where the server keeps each of those files."""
    folder = here / "served/someone/models" / COMMIT / "model zoo"
    folder.mkdir(parents=True)
    lines = ["[[source]]", 'repository = "someone/models"', f'commit = "{COMMIT}"']
    places = {}
    for path, data in CONTENTS.items():
        places[path] = folder / Path(path).name
        places[path].write_bytes(data)
        lines += [
            "[[source.files]]",
            f'path = "{path}"',
            f'origin = "model zoo/{Path(path).name}"',
            f"size = {len(data)}",
            f'sha256 = "{hashlib.sha256(data).hexdigest()}"',
        ]
    Path("manifest.toml").write_text("\n".join(lines))
    return places


def download(url, *parts):
    return main(["out", *parts, "--manifest", "manifest.toml", "--server", url])


def downloaded():
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    return {path.relative_to("out").as_posix(): path.read_bytes() for path in files}


def test_files_are_downloaded_once(server, served):
    assert download(server.url) == 0
    assert downloaded() == CONTENTS
    assert download(server.url) == 0
    assert len(server.requests) == len(CONTENTS)


def test_a_part_is_a_whole_folder_and_not_the_start_of_a_name(server, served, capsys):
    assert download(server.url, "model") == 2
    assert "Choose among models/a, models/ab." in capsys.readouterr().err
    assert download(server.url, "models/a/") == 0
    assert list(downloaded()) == [FIRST]


@pytest.mark.parametrize(
    "damaged",
    [CONTENTS[FIRST][:-1], CONTENTS[FIRST] + b"\0", CONTENTS[FIRST][::-1]],
    ids=["shorter", "longer", "other bytes"],
)
def test_a_damaged_download_is_not_kept_and_the_rest_go_on(server, served, capsys, damaged):
    served[FIRST].write_bytes(damaged)
    assert download(server.url) == 1
    assert "expected SHA-256" in capsys.readouterr().err
    assert list(downloaded()) == [SECOND]

    served[FIRST].write_bytes(CONTENTS[FIRST])
    assert download(server.url) == 0
    assert downloaded() == CONTENTS


def test_a_copy_stands_in_for_a_file_that_the_server_has_lost(server, served, capsys):
    served[FIRST].unlink()
    assert download(server.url) == 1
    assert f"HTTP status 404. Try again later, or put a copy at {FIRST}" in capsys.readouterr().err

    Path("out", FIRST).parent.mkdir()
    Path("out", FIRST).write_bytes(CONTENTS[FIRST])
    assert download(server.url) == 0


def test_a_changed_file_is_not_replaced(server, served, capsys):
    download(server.url)
    Path("out", FIRST).write_bytes(b"mine")
    assert download(server.url) == 1
    assert "Remove the file" in capsys.readouterr().err
    assert downloaded()[FIRST] == b"mine"

    Path("out", FIRST).unlink()
    assert download(server.url) == 0
    assert downloaded() == CONTENTS


def test_a_server_that_does_not_answer_stops_the_run_at_once(server, served, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert download(f"http://127.0.0.1:{closed.getsockname()[1]}") == 2
    assert capsys.readouterr().err.count("Check the connection and --server") == 1
    assert download(server.url) == 0


def test_the_manifest_pins_each_file_once_to_a_whole_commit():
    files = read_manifest()
    assert len({file.path for file in files}) == len(files)
    for file in files:
        assert re.fullmatch("[0-9a-f]{40}", file.commit)
        assert re.fullmatch("[0-9a-f]{64}", file.sha256)


def test_the_manifest_lists_exactly_the_files_that_the_tests_are_given(shared):
    present = {}
    for folder in ("models", "cfg", "coco64"):
        for path in (shared / folder).rglob("*"):
            if path.is_file() and path.name not in NOTES:
                present[path.relative_to(shared).as_posix()] = (path.stat().st_size, sha256(path))
    assert {file.path: (file.size, file.sha256) for file in read_manifest()} == present


def test_the_whole_manifest_is_downloaded_from_a_mirror(server, shared):
    files = read_manifest()
    for file in files:
        place = Path("served", file.repository, file.commit, file.origin)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(shared / file.path, place)
    assert main(["out", "--server", server.url]) == 0
    assert downloaded() == {file.path: (shared / file.path).read_bytes() for file in files}
