import re

import pytest

from harness.cli.commands import cli
from scripts import support_table
from tests.support.common import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_support_table_is_current():
    assert support_table.PAGE.read_text() == support_table.page()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_options_exist(page):
    text = page.read_text().replace("\\\n", "")
    for target in re.findall(r"\]\(([^)#:]+)[)#]", text):
        assert (page.parent / target).exists()
    for name, rest in re.findall(r"^darknet-harness (\w+)(.*)", text, re.MULTILINE):
        known = {option for parameter in cli.commands[name].params for option in parameter.opts}
        assert set(re.findall(r" (--?[a-z][\w-]*)", rest)) <= known
