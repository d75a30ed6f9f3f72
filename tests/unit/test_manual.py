"""The API reference is current, and a reader can reach every page and heading."""

import re
from dataclasses import dataclass

import pytest

import harness
from harness.facts import Basis
from scripts import api_reference
from tests.support.common import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
MANUAL = [page for page in PAGES if page.parent != ROOT]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Return the file and the anchor of each link that stays in the repository."""
    found = []
    for link in re.findall(r"\]\(([^):]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        found.append(((page.parent / file).resolve() if file else page, anchor))
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in links(page):
        assert file.exists()
        assert not anchor or anchor in anchors(file), file


def test_the_readme_links_to_every_page():
    linked = {file for file, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in MANUAL} <= linked


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text(encoding="utf-8") == api_reference.page()


@dataclass
class Outcome:
    """What happened.

    Attributes:
        name: A text that goes on
            over two lines, and has a | in it.
    """

    name: str | None
    _private: int = 0

    @property
    def passed(self) -> bool:
        """Whether all went well."""


def test_the_api_reference_shows_the_fields_of_an_exported_class(monkeypatch):
    monkeypatch.setattr(api_reference, "own_classes", lambda kind: [kind])
    monkeypatch.setattr(harness, "Outcome", Outcome, raising=False)
    monkeypatch.setattr(harness, "__all__", ["Outcome"])
    page = api_reference.page()
    assert "class Outcome\n    name: str | None\n```" in page
    assert r"| `name` | A text that goes on over two lines, and has a \| in it. |" in page
    assert "- `passed`: Whether all went well." in page


def test_the_api_reference_lists_the_values_of_an_exported_enum(monkeypatch):
    monkeypatch.setattr(harness, "Basis", Basis, raising=False)
    monkeypatch.setattr(harness, "__all__", ["Basis"])
    assert "the values `proven`, `labels`, `read`" in api_reference.page()
