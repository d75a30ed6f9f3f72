"""Download the real models, cfgs and labelled images that some tests and the walk-throughs read.

    python -m scripts.download_models FOLDER [PART ...]

real_models.toml lists the files. They are data: nothing is unpacked, built or run.
"""

import argparse
import hashlib
import sys
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.error import HTTPError
from urllib.parse import quote
from urllib.request import urlopen

from harness.errors import BadInput
from harness.files import sha256, write_bytes

MANIFEST = Path(__file__).with_name("real_models.toml")
# GitHub serves a file as SERVER/OWNER/REPOSITORY/COMMIT/PATH.
GITHUB = "https://raw.githubusercontent.com"
# How long a server may stay silent. It only has to tell a slow connection from a dead one.
TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class File:
    """One file of the manifest, whose comments explain the fields."""

    repository: str
    commit: str
    path: str
    origin: str
    size: int
    sha256: str

    def url(self, server: str) -> str:
        return f"{server.rstrip('/')}/{self.repository}/{self.commit}/{quote(self.origin)}"


class BadFile(Exception):
    """One file could not be had, which says nothing about the others."""


def read_manifest(manifest: Path = MANIFEST) -> list[File]:
    sources = tomllib.loads(manifest.read_text(encoding="utf-8"))["source"]
    return [
        File(repository=source["repository"], commit=source["commit"], **entry)
        for source in sources
        for entry in source["files"]
    ]


def select(files: list[File], parts: Sequence[str]) -> list[File]:
    """Return the files under the given paths, or all files if none is given."""
    if not parts:
        return files
    selected = []
    for part in parts:
        matches = [file for file in files if PurePosixPath(file.path).is_relative_to(part)]
        if not matches:
            folders = sorted({str(PurePosixPath(file.path).parent) for file in files})
            raise BadInput(
                f"Expected a path that the manifest lists, found {part}. "
                f"Choose among {', '.join(folders)}."
            )
        selected += matches
    return list(dict.fromkeys(selected))


def fetch(file: File, server: str) -> bytes:
    """Return the file's bytes from the server, once their hash has been checked."""
    url = file.url(server)
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            # One more byte exposes a longer file, without reading all of it.
            data = response.read(file.size + 1)
    except HTTPError as error:
        error.close()
        raise BadFile(
            f"{url}: expected the file, found HTTP status {error.code}. "
            f"Try again later, or put a copy at {file.path}."
        ) from error
    except (OSError, HTTPException, ValueError) as error:
        raise BadInput(
            f"{url}: cannot download it: {error}. Check the connection and --server."
        ) from error
    found = hashlib.sha256(data).hexdigest()
    if found != file.sha256:
        raise BadFile(
            f"{url}: expected SHA-256 {file.sha256}, found {found}. "
            f"Try again, or put a right copy at {file.path}."
        )
    return data


def download(file: File, folder: Path, server: str) -> None:
    """Put the file into the folder, unless it is there. A different file is never replaced."""
    target = folder / file.path
    if target.exists():
        found = sha256(target)
        if found != file.sha256:
            raise BadFile(
                f"{target}: expected SHA-256 {file.sha256}, found {found}. "
                "Remove the file, and run this again."
            )
        return
    data = fetch(file, server)
    target.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(target, data)
    print(f"Downloaded {file.path}", file=sys.stderr)


def download_all(files: list[File], folder: Path, server: str) -> int:
    """Download each file that can be had, and return how many could not."""
    failures = 0
    for file in files:
        try:
            download(file, folder, server)
        except BadFile as error:
            print(f"Error: {error}", file=sys.stderr)
            failures += 1
    return failures


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Download the real models that tests read.")
    parser.add_argument("folder", type=Path, help="where the files go")
    parser.add_argument("parts", nargs="*", help="only these paths, such as models/yolov5n or cfg")
    parser.add_argument("--server", default=GITHUB, help="a mirror with GitHub's layout")
    parser.add_argument("--manifest", type=Path, default=MANIFEST, help="another list of files")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> int:
    options = parse_arguments(arguments)
    try:
        files = select(read_manifest(options.manifest), options.parts)
        failures = download_all(files, options.folder, options.server)
    except (BadInput, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(f"{len(files) - failures} of {len(files)} files are in {options.folder.resolve()}.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
