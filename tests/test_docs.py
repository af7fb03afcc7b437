"""The manual's commands, links and keys."""

import re
import shlex
from dataclasses import fields

import pytest

from suite.case import Settings
from suite.cli.main import COMMANDS
from tests.records import composed
from tests.support import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted((REPOSITORY / "docs").glob("*.md"))]
STANDING_ALONE = "README.md", "config.md", "strategies.md", "known-faults.md"
"""The other pages' commands need a history, a store or a user's files, and run in the tests of those features."""
SHOWN = [
    (command, int(status or 0))
    for page in PAGES
    if page.name in STANDING_ALONE
    for command, status in re.findall(r"^\$ suite (.*?)(?:  # exits (\d))?$", page.read_text(), re.MULTILINE)
]


@pytest.mark.slow
@pytest.mark.parametrize(("command", "status"), SHOWN)
def test_a_shown_command_does_what_the_page_says(project, command, status):
    done = project.suite(*shlex.split(command), CUDA_VISIBLE_DEVICES="")
    assert done.status == status, done


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_command_key_and_shim_is_in_the_reference():
    reference = (REPOSITORY / "docs/config.md").read_text() + (REPOSITORY / "docs/strategies.md").read_text()
    names = [*(f"suite {name}" for name in COMMANDS), *(each.name for each in fields(Settings)), *composed().compat]
    assert [name for name in names if f"`{name}" not in reference] == []
