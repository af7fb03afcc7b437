"""The manual's links, paths and keys."""

import re
from dataclasses import fields

import pytest

from suite.cli.main import COMMANDS
from suite.schema.case import Settings
from tests.records import composed
from tests.support import PAGES, REPOSITORY

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    """As GitHub makes them from headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_the_paths_that_a_page_names_exist(page):
    paths = re.findall(r"(?<![\w/-])(?:suite|conf|models|examples|tests|benchmarks)/[\w/.-]*", page.read_text())
    assert [path for path in paths if not (REPOSITORY / path.rstrip(".")).exists()] == []


def test_the_readme_lists_every_page():
    readme, *manual = PAGES
    assert [page.name for page in manual if f"](docs/{page.name}) |" not in readme.read_text()] == []


def test_every_command_key_and_shim_is_in_the_reference():
    reference = (REPOSITORY / "docs/config.md").read_text()
    names = [*(f"suite {name}" for name in COMMANDS), *(each.name for each in fields(Settings)), *composed().compat]
    assert [name for name in names if f"`{name}" not in reference] == []
