"""No command destroys a file that it has no business with, or leaves a stale one behind."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest

import harness
from harness import BadInput, EngineError
from harness.engines import recipe
from harness.engines.settings import read_settings
from harness.engines.tarball import source_tarball
from tests.support.common import CFG, CHECKPOINT, COMMAND, NAMES, SCENE, cli, passed, sample

REPORTS = {"json": "r.json", "junit": "r.xml", "html": "r.html", "summary": "r.md"}


def exported(output="shapes", model=None, **options):
    return harness.export(
        model=model or sample(), size=(192, 192), output=output, images=SCENE, **options
    )


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def test_export_keeps_a_hand_written_cfg(here):
    shutil.copy(CFG, here)
    before = contents()
    with pytest.raises(BadInput, match=r"shapes\.cfg: .* not a cfg as darknet-harness wrote it"):
        exported()
    assert contents() == before
    passed(exported("other"))


def test_export_replaces_its_own_files_until_they_are_edited(here):
    passed(exported(names=NAMES))
    smaller = harness.set_classes(sample(), keep=[2])
    smaller.names = ["triangle"]
    cfg = exported(model=smaller).cfg
    assert Path("shapes.names").read_text() == "triangle\n"
    cfg.write_text(cfg.read_text().replace("batch=1\n", "batch=64\nmax_batches=900\n", 1))
    with pytest.raises(BadInput, match="remove that file"):
        exported(names=NAMES)
    assert "max_batches" in cfg.read_text()


def test_export_leaves_no_older_names_file_to_mislabel_its_boxes(here):
    Path("mine.names").write_text("cat\ndog\nbird\n")
    with pytest.raises(BadInput, match=r"would pass for this model's .* names=\"mine\.names\""):
        exported("mine")
    with pytest.raises(BadInput, match="not this model's class names"):
        exported("mine", names=NAMES)
    assert list(contents()) == ["mine.names"]
    result = passed(exported("mine", names="mine.names"))
    assert result.files["names"]["path"] == "mine.names"


@pytest.mark.parametrize(
    ("option", "name"),
    [
        ("output", "best.pth"),
        ("output", "models.py"),
        ("output", "notes"),
        ("output", "checkpoint.weights"),
        ("json", "shapes.names"),
        ("json", "labels.json"),
        ("junit", "notes"),
        ("html", "notes"),
        ("picture", "best.pth"),
        ("summary", "models.py"),
        ("summary", "shapes.names"),
    ],
)
def test_a_file_of_another_kind_is_not_replaced(here, option, name):
    for path in (CFG, NAMES):
        shutil.copy(path, here)
    for copy in ("best.pth", "checkpoint.weights"):
        shutil.copy(CHECKPOINT, copy)
    for other in ("models.py", "notes", "labels.json"):
        Path(other).write_text('{"annotations": "of a whole week"}\n')
    before = contents()
    with pytest.raises(BadInput, match=name):
        harness.check(CHECKPOINT, cfg="shapes.cfg", images=SCENE, **{option: name})
    assert contents() == before


def test_every_output_may_be_written_twice(here):
    for _ in range(2):
        passed(harness.demo(images=SCENE, output="net.backup", picture="r.png", **REPORTS))
    assert Path("r.md").read_text().count("### PASS") == 2


def test_an_image_from_a_list_is_an_input(here):
    shutil.copy(SCENE, "a.png")
    Path("train.txt").write_text("a.png\n")
    with pytest.raises(BadInput, match="also an input"):
        harness.demo(images="train.txt", picture="a.png")


def run_in_shell(redirection, *arguments):
    command = ["sh", "-c", f'"$@" {redirection}', "sh", *COMMAND, "demo", "--images", SCENE]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done


def test_a_report_does_not_replace_the_log_behind_standard_output(here):
    Path("build.log").write_text('earlier steps, and their "verdict"\n')
    done = run_in_shell(">> build.log", "--json", "/dev/stdout")
    assert done.returncode == 2
    assert Path("build.log").read_text() == 'earlier steps, and their "verdict"\n'


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full", ">&- 2>&- <&-"])
def test_a_pass_exits_0_whatever_becomes_of_its_text(here, redirection):
    assert run_in_shell(redirection, "-o", "net.weights").returncode == 0
    assert harness.inspect("net.weights", cfg=CFG).problem is None


def test_a_pass_exits_0_on_a_closed_pipe(here):
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*COMMAND, "demo"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, b"Error" in done.stderr) == (0, False)


def test_a_symlink_loop_as_the_output(here):
    Path("a.weights").symlink_to("a.weights")
    with pytest.raises(BadInput, match=r"a\.weights: Too many levels"):
        harness.demo(output="a.weights")


def verdicts():
    suite = ElementTree.parse("r.xml").find("testsuite")
    return {
        "json": json.loads(Path("r.json").read_text())["verdict"],
        "junit": (suite.get("failures"), suite.get("skipped")),
        "html": Path("r.html").read_text().split("<h1>")[1][:4],
        "summary": Path("r.md").read_text().split("### ")[-1][:4],
    }


def test_an_old_pass_does_not_survive_an_unvalidated_export(here):
    passed(exported(**REPORTS))
    done = exported(validate=False, **REPORTS)
    assert done and done.result is None
    assert verdicts() == {
        "json": "unvalidated",
        "junit": ("0", "1"),
        "html": "UNVA",
        "summary": "UNVA",
    }
    assert json.loads(Path("r.json").read_text())["facts"] == [vars(c) for c in done.assumed]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"cfg": "missing.cfg"}, BadInput, "bad-input"),
        ({"tolerance": 5}, BadInput, "bad-input"),
        ({"darknet": "/bin/true"}, EngineError, "engine-error"),
    ],
)
def test_an_old_pass_does_not_survive_an_error(here, options, error, cause):
    passed(harness.demo(images=SCENE, **REPORTS))
    with pytest.raises(error) as raised:
        harness.demo(images=SCENE, **REPORTS, **options)
    assert verdicts() == {"json": "fail", "junit": ("1", "0"), "html": "FAIL", "summary": "FAIL"}
    record = json.loads(Path("r.json").read_text())
    assert (record["cause"], record["message"]) == (cause, raised.value.with_flags)


@pytest.mark.slow
def test_a_damaged_cache_heals_itself(here, monkeypatch):
    tarball = source_tarball(read_settings({}))
    binary = recipe.build_native(read_settings({}))
    (here / "cache").mkdir()
    for path in (tarball, binary, binary.with_suffix(".sha256")):
        shutil.copy(path, here / "cache")
    for path in (tarball, binary):
        os.truncate(here / "cache" / path.name, 5000)
    monkeypatch.setenv("DARKNET_HARNESS_CACHE", str(here / "cache"))
    assert "Building" in cli("build").stderr
    assert (here / "cache" / tarball.name).read_bytes() == tarball.read_bytes()
    passed(harness.demo(images=SCENE))
