import re

import pytest

from harness.cli.commands import cli
from scripts import support_table, verdict_tables
from tests.support.common import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("script", [support_table, verdict_tables])
def test_a_generated_page_is_current(script):
    assert script.PAGE.read_text() == script.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text = page.read_text().replace("\\\n", "")
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()
    for name, rest in re.findall(r"^darknet-harness (\w+)(.*)", text, re.MULTILINE):
        known = {option for parameter in cli.commands[name].params for option in parameter.opts}
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= known
