"""The verdict for a pull request or a job summary."""

from __future__ import annotations

import re

from suite.report import remarks, wording
from suite.schema.verdict import CaseVerdict, Verdict

MOST_EXPLAINED, MOST_ROWS = 20, 25
"""Beyond these, a summary would bury its verdict."""
_MARKS = re.compile(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+](?=.)")
_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "@": "@\u200b"}  # the last keeps GitHub from notifying anyone


def _text(text: str) -> str:
    """One line that Markdown leaves as it is. An underscore within a word is never emphasis."""
    escaped = _MARKS.sub(lambda mark: "\\" + mark[0], wording.line(text))
    escaped = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", escaped)
    return re.sub(r"[<>&@]", lambda mark: _ENTITIES[mark[0]], escaped)


def _block(text: str, language: str = "") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return text and f"{fence}{language}\n{wording.clean(text)}\n{fence}"


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _linked_row(case: CaseVerdict) -> str:
    cells = [_text(cell) for cell in wording.row(case)]
    return _row([f"[{cells[0]}]({case.link})" if case.link else cells[0], *cells[1:]])


def _table(cases: list[CaseVerdict]) -> str:
    return "\n".join([_row(list(wording.COLUMNS)), _row(["---"] * len(wording.COLUMNS)), *map(_linked_row, cases)])


def _bullets(lines: list[str]) -> str:
    return "\n".join(f"- {_text(line)}" for line in lines)


def _folded(label: str, text: str) -> str:
    return text and f"<details><summary>{label}</summary>\n\n{text}\n\n</details>"


def render(verdict: Verdict) -> str:
    """What a reviewer must see is open: failures, and whatever makes a pass mean less. The rest is folded."""
    cases = verdict.cases
    parts = [f"## {wording.summary(verdict)}", *map(_text, [*verdict.problems, *remarks.warnings(verdict)])]
    red = wording.red(cases)
    for case in red[:MOST_EXPLAINED]:
        parts += [f"### {case.status.upper()} {_text(case.title)}", *map(_text, wording.explanation(case))]
        parts += [_block(wording.changes(case), "diff"), _block(wording.log(case))]
        parts += ["To reproduce it:", _block(case.command)]
    if len(red) > MOST_EXPLAINED:
        parts.append(f"{len(red) - MOST_EXPLAINED} more are explained in report.html.")
    parts.append(_table(cases) if len(cases) <= MOST_ROWS else _folded(f"All {len(cases)} cases", _table(cases)))
    parts.append(_bullets(remarks.shared(cases, remarks.major)))
    notes = [*filter(None, [wording.key(cases)]), *remarks.shared(cases, remarks.minor)]
    notes += [f"{case.title} is unsupported: {case.reason}" for case in cases if case.status == "unsupported"]
    parts.append(_folded("Notes", _bullets(notes)))
    return "\n\n".join(filter(None, parts)) + "\n"
