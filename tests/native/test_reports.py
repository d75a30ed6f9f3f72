"""Every report, the pytest plugin, and the page in a real browser."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import cv2
import pytest

import harness
from harness.report.text import text
from harness.sample.model import ShapesYolo
from tests.conftest import need
from tests.support.common import CFG, CHECKPOINT, SCENE, converted, passed, saved, state
from tests.support.seeded import seeded

NAME = '<b>&"猫'
FILES = {kind: f"report.{kind}" for kind in ("json", "junit", "html", "summary", "picture")}


@pytest.fixture(params=["pass", "fail"])
def result(request, here):
    Path("a.names").write_text(f"{NAME}\n</pre><script>alert(1)</script>\n\x1b[2J{'x' * 5000}\n")
    tensors = state()
    tensors["deep.3.0.weight"] *= 1 if request.param == "pass" else 0.9
    converted(saved(tensors))
    image = shutil.copy(SCENE, here / '<i>"&.png')
    result = harness.demo(names="a.names", weights="out.weights", images=image, **FILES)
    assert result.verdict == request.param
    return result


def test_class_names_stay_text_in_every_report(result):
    record = json.loads(Path(FILES["json"]).read_text())
    assert record["schema"] == 1
    assert NAME in {box["name"] for box in record["images"][0]["torch"]}
    assert record["files"].keys() == {"checkpoint", "cfg", "weights", "names"}
    suite = ElementTree.parse(FILES["junit"]).find("testsuite")
    assert suite.get("failures") == ("0" if result.passed else "2")
    assert NAME in suite.find("testcase/system-out").text
    assert Path(FILES["summary"]).read_text().count("<") == 2
    assert "\x1b" not in text(result)


@pytest.mark.parametrize("width", [1280, 360])
def test_the_page_in_a_browser(result, here, width):
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("google-chrome")
    need("browser", path, "Chromium is not installed")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=["--disable-quic"])
        page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((here / FILES["html"]).as_uri())
        assert page.inner_text("h1").startswith(result.verdict.upper())
        assert page.locator("h1").bounding_box()["y"] < 60
        assert NAME in page.text_content("figcaption")
        assert page.locator("script, i").count() == 0
        assert page.locator("#plot circle").count() == 22
        assert page.locator("rect.darknet").count() == len(result.images[0].darknet)
        assert bool(page.locator("rect.unmatched").count()) != result.passed
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert [url for url in requests if not url.startswith("data:")] == [page.url]


def test_a_file_that_gives_nan_is_still_reported(here):
    Path("bad.weights").write_bytes(bytes(20) + converted()[20:])
    assert harness.demo(weights="bad.weights", **FILES).cause == "header"
    assert json.loads(Path(FILES["json"]).read_text())["smallest_tolerance"] is None


def test_a_large_epsilon_passes_unless_the_tensors_are_copied_verbatim(here):
    def build():
        model = ShapesYolo()
        for part in model.modules():
            part.eps = 1e-3
        return model

    model = seeded(build, (3, 192, 192), entries=8)
    for part in (model.stem[1][0].weight.data, model.stem[1][1].running_mean):
        part *= 0.01
    model.stem[1][1].running_var.fill_(1e-4)
    passed(harness.check(model=model, cfg=CFG))
    assert harness.check(model=model, cfg=CFG, verbatim=True).cause == "bn-eps"


@pytest.mark.parametrize(
    ("fit", "how"), [("letterbox", "192×96 at (0, 48)"), ("stretch", "192×192")]
)
def test_a_wide_image_is_fitted_as_asked_and_boxes_are_in_its_own_pixels(here, fit, how):
    scene = cv2.imread(str(SCENE))
    cv2.imwrite("wide.png", cv2.resize(scene[: len(scene) // 2], (800, 400)))
    (image,) = passed(harness.demo(images="wide.png", fit=fit)).images
    assert image.fit.startswith(f"{fit} to {how}")
    square = pytest.approx((50, 20, 205, 205), abs=20)  # in the image's own pixels
    assert fit == "stretch" or any(box.box == square for box in image.darknet)


def test_the_pytest_plugin(here):
    Path("bad.weights").write_bytes(bytes(20) + converted()[20:])
    Path("test_mine.py").write_text(
        "import sys\n"
        "def test_unused(): assert not {'torch', 'numpy'} & set(sys.modules)\n"
        + "".join(
            f"def test_{name}(darknet_check):\n"
            f"    darknet_check({str(CHECKPOINT)!r}, cfg={str(CFG)!r}, weights='{name}.weights')\n"
            for name in ("out", "bad")
        )
    )
    command = [sys.executable, "-m", "pytest", "-n2", "-p", "no:hypothesispytest", "test_mine.py"]
    env = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST")}
    output = subprocess.run(command, capture_output=True, text=True, env=env).stdout
    assert "1 failed, 2 passed" in output
    assert "FAIL: header at layer 0" in output
