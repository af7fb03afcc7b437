"""The verdict as one page that needs no other file."""

from __future__ import annotations

from collections.abc import Iterator

import jinja2
from markupsafe import Markup

from suite.report import plots, wording
from suite.results import CaseFolder
from suite.verdict import CaseVerdict, Verdict

MOST_PLOTTED = 50
"""Failed cases come first. MLflow has the curves of the rest."""


def render(verdict: Verdict, folders: list[CaseFolder]) -> str:
    loader = jinja2.PackageLoader("suite.report")
    template = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True).get_template("report.html")
    return wording.clean(template.render(verdict=verdict, sections=_sections(verdict, folders), wording=wording))


def _sections(verdict: Verdict, folders: list[CaseFolder]) -> Iterator[tuple[int, CaseVerdict, Markup]]:
    order = ["fail", "error", "pass", "unsupported"]
    numbered = sorted(enumerate(verdict.cases), key=lambda pair: order.index(pair[1].status))
    for position, (number, case) in enumerate(numbered):
        record = folders[number].record() if position < MOST_PLOTTED else None
        drawn = plots.case(case, record, folders[number].baseline()) if record and record.by_step() else ""
        yield number, case, Markup(drawn)  # Matplotlib escapes the text in it
