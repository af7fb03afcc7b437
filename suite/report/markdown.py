"""The verdict for a pull request or a job summary."""

from __future__ import annotations

import re

from suite.report import wording
from suite.verdict import CaseVerdict, Verdict

_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", "@": "@\u200b"}  # the last keeps GitHub from notifying anyone


def _text(text: str) -> str:
    """One line that Markdown leaves as it is. An underscore within a word is never emphasis."""
    line = " ".join(wording.clean(text).split())
    escaped = re.sub(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])|:(?=//)", lambda mark: "\\" + mark[0], line)
    return re.sub(r"[<>&@]", lambda mark: _ENTITIES[mark[0]], escaped)


def _block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{wording.clean(text)}\n{fence}"


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _linked_row(case: CaseVerdict) -> str:
    cells = [_text(cell) for cell in wording.row(case)]
    return _row([f"[{cells[0]}]({case.link})" if case.link else cells[0], *cells[1:]])


def render(verdict: Verdict) -> str:
    parts = [f"## {wording.summary(verdict)}", *map(_text, verdict.problems)]
    for case in verdict.cases:
        if case.status in ("fail", "error"):
            parts += [f"### {case.status.upper()} {_text(case.title)}", *map(_text, wording.explanation(case))]
            parts += map(_block, filter(None, [wording.log(case), case.command]))
    header = [_row(list(wording.COLUMNS)), _row(["---"] * len(wording.COLUMNS))]
    parts.append("\n".join([*header, *map(_linked_row, verdict.cases)]))
    notes = [
        f"- {_text(case.title)}: {_text(' '.join(lines))}"
        for case in verdict.cases
        if (lines := [case.reason] if case.status == "unsupported" else wording.remarks(case))
    ]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)])) + "\n"
