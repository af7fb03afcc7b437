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
        yield number, case, _plots(case, folders[number]) if position < MOST_PLOTTED else Markup()


def _plots(case: CaseVerdict, folder: CaseFolder) -> Markup:
    record, baseline = folder.record(), folder.baseline()
    if record is None or not record.by_step():
        return Markup()
    try:
        return Markup(plots.case(case, record, baseline))  # Matplotlib escapes the text in it
    except (ArithmeticError, LookupError, ValueError) as error:  # a loss of 1e308 must not cost the sweep its verdict
        return Markup('<p class="remark">The plots could not be drawn: {}</p>').format(repr(error))
