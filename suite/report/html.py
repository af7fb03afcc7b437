"""The verdict as one page that needs no other file."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources

import jinja2

from suite.checks import charted
from suite.checks.drift import bits, miniatures
from suite.report import charts, grid, remarks, sides, wording
from suite.schema.results import CaseFolder
from suite.schema.verdict import CaseVerdict, Verdict

MOST_PLOTTED = 50
"""Failed cases come first. MLflow has the curves of the rest."""
ORDER = "fail", "error", "pass", "unsupported"


@dataclass(frozen=True)
class Section:
    number: int
    case: CaseVerdict
    compared: list[sides.SideBySide]
    drawn: Sequence[charts.Chart] = ()
    errors: grid.Grid | None = None
    trouble: str = ""


def render(verdict: Verdict, folders: list[CaseFolder]) -> str:
    numbers = sorted(range(len(verdict.cases)), key=lambda number: ORDER.index(verdict.cases[number].status))
    sections = [_section(n, verdict.cases[n], folders[n], place < MOST_PLOTTED) for place, n in enumerate(numbers)]
    script = (resources.files("suite.report") / "templates" / "framed.js").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("suite.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(wording=wording, remarks=remarks, levels=grid.LEVELS.values())
    page = environment.get_template("report.html").render(
        verdict=verdict,
        sections=sections,
        compared=sides.merged([section.compared for section in sections]),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return wording.clean(page)


def _section(number: int, case: CaseVerdict, folder: CaseFolder, plotted: bool) -> Section:
    result, record, baseline = folder.result(), folder.record(), folder.baseline()
    compared = sides.compared(case, record, baseline, result.started if result else None, stored=bool(folder.run_id))
    if not (record and plotted):
        return Section(number, case, compared)
    failures = case.failures
    if failures and failures[0].miniature and record.miniature:
        record, baseline = miniatures.paired(record, baseline) or (record.miniature, None)
    try:
        moved = baseline is not None and (failures or not bits.same(record.trace, baseline.trace))
        drift = charted.measured("drift", record, baseline) if moved else []
        drawn = charts.of(record, baseline, drift, failures[0].step if failures else None)
        drawn += charts.timing(case.finding("step_time"), record.timed.ratios)
        return Section(number, case, compared, drawn, grid.of(failures, record, drift))
    except (ArithmeticError, LookupError, ValueError) as error:  # an odd record must not cost the sweep its verdict
        return Section(number, case, compared, trouble=f"The plots could not be drawn: {error!r}")
