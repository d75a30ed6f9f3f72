"""The commands in docs/walkthroughs run as they are written, and print what the pages show."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.download_models import parse_arguments, read_manifest, select
from tests.support.common import ROOT

PAGES = sorted((ROOT / "docs/walkthroughs").glob("*.md"))
# Such a number is a rounding error, which depends on the processor.
ROUNDING_ERROR = r"\b\d\.\de-\d\d\b"


def transcript(page):
    """Return each command in the page's console blocks, with the lines that are shown under it."""
    steps = []
    for block in re.findall(r"```console\n(.*?)```", page, re.DOTALL):
        for step in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command, *shown = step.splitlines()
            steps.append((command, shown))
    return steps


def pattern(line):
    """Return a regular expression for one shown line, in which `...` stands for any text."""
    pieces = []
    for piece in line.split("..."):
        stable = re.split(ROUNDING_ERROR, piece)
        pieces.append(r"\d(\.\d)?e-\d\d".join(map(re.escape, stable)))
    return ".*".join(pieces)


def first_missing(shown, output):
    """Return the first shown line that the output does not have after the lines before it."""
    remaining = iter(output.splitlines())
    for line in shown:
        if line != "..." and not any(re.fullmatch(pattern(line), each) for each in remaining):
            return line
    return None


def copy_downloads(page, folder, shared):
    """Stand in for the page's download: copy the files that its arguments select, and no others."""
    for arguments in re.findall(r"^python \.\./scripts/download_models\.py (.*)", page, re.M):
        options = parse_arguments(arguments.split())
        for file in select(read_manifest(), options.parts):
            target = folder / options.folder / file.path
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(shared / file.path, target)


def readers_environment(folder):
    """No engine is chosen and no container engine answers, so darknet is built natively."""
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "DOCKER_HOST": f"unix://{folder}/none.sock",
    }
    for name in ("DARKNET_HARNESS_ENGINE", "DARKNET_HARNESS_DARKNET", "DOCKER_CONTEXT"):
        environment.pop(name, None)
    return environment


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.stem)
def test_a_walkthrough_prints_what_it_shows(tmp_path, shared, request, path):
    page = path.read_text()
    # The reader works in a new folder inside a clone.
    (tmp_path / "images").symlink_to(ROOT / "images")
    folder = tmp_path / "try"
    folder.mkdir()
    copy_downloads(page, folder, shared)
    if "pip download" in page:
        shutil.copyfile(request.getfixturevalue("yolov8s"), folder / "best.pt")

    steps = transcript(page)
    assert any(line.startswith("PASS") for _, shown in steps for line in shown)
    for command, shown in steps:
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=readers_environment(tmp_path),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        report = f"$ {command}\n{done.stdout}"
        shows_a_failure = any(line.startswith("FAIL") for line in shown)
        assert done.returncode == (1 if shows_a_failure else 0), report
        assert first_missing(shown, done.stdout) is None, report


def test_only_rounding_errors_and_left_out_text_may_differ():
    shown = ["layers 4.3e-06  cat 0.84", "...", "PASS: ... agrees"]
    output = "layers 7e-06  cat 0.84\nPASS: darknet agrees\n"
    assert first_missing(shown, output) is None
    assert first_missing(shown, output.replace("0.84", "0.48")) == shown[0]
    assert first_missing(shown, output.replace("agrees", "agrees not")) == shown[2]
    assert first_missing(shown[::-1], output) == shown[0]
