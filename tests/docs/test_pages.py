"""The manual's links and keys."""

import re
from dataclasses import fields

import pytest

from suite.cli.main import COMMANDS
from suite.schema.case import Settings
from tests.records import composed
from tests.support import PAGES, REPOSITORY


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_command_key_and_shim_is_in_the_reference():
    reference = (REPOSITORY / "docs/config.md").read_text() + (REPOSITORY / "docs/strategies.md").read_text()
    names = [*(f"suite {name}" for name in COMMANDS), *(each.name for each in fields(Settings)), *composed().compat]
    assert [name for name in names if f"`{name}" not in reference] == []
