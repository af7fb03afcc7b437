"""The names and descriptions of runs in MLflow, whose Markdown is not GitHub's."""

from __future__ import annotations

import contextlib
import re
import shlex
import textwrap
from collections.abc import Callable, Iterable
from typing import Any

from suite.report import remarks, sides, wording
from suite.schema.verdict import CaseVerdict, Verdict

NAME, TAG = "mlflow.runName", "mlflow.note.content"
LONGEST_NAME = 250
LONGEST = 4900
"""Older servers refuse a tag of more than 5,000 characters."""
LONGEST_LINE, MOST_QUOTED, WIDTH = 600, 12, 80
CUT_SHORT = "The rest is in the sweep's report.html."
_PIECE = re.compile(r"[^']{1,56}(?:[ /]|\Z)|[^']{1,56}|'|\A\Z")
"""Of a command's word, short enough for a line when it is quoted."""
_ROLE = re.compile(r"(^|(?<=· ))(earlier |revoked |unmerged )?baseline (?!.*·)")
_PROMOTED = re.compile(r"\A\*\*(\w+ b|B)aseline\.\*\* .*\n*")
_MARKS = re.compile(r"[\\`*\[\]|~#$<>&@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=\d)[.)](?= )")


def name(run_id: str, words: str, role: str = "") -> str:
    """MLflow's tables show only a name's first 15 letters or so. The start of the ID tells any two apart."""
    values, dot, title = words.rpartition("·")
    return wording.line(f"{run_id[:4]} {values}{dot} {role} {title}")[:LONGEST_NAME]


def parts(run: Any) -> tuple[str, str]:
    """The role and the words of a run's name."""
    words = (run.info.run_name or "").removeprefix(f"{run.info.run_id[:4]} ")
    role = _ROLE.search(words)
    return (role[0].strip(), _ROLE.sub("", words, count=1)) if role else ("", words)


def told_apart(cases: list[CaseVerdict]) -> list[str]:
    """Each case's title, after those of its words that not all of the others have: the values of a sweep."""
    words = [re.findall(r"""[^\s=/'"]+""", each.title) for each in cases]
    common = {word for word in words[0] if all(word in each for each in words)} if words else set()
    own = [[word for word in each if word not in common] for each in words]
    return [
        " ".join([*first, *["unsupported"] * (each.status == "unsupported"), *["·"] * bool(first), each.title])
        for first, each in zip(own, cases, strict=True)
    ]


def promoted(described: str, role: str, promotion: str) -> str:
    """A case's description, headed by who promoted it and why."""
    return _joined([f"**{role.capitalize()}.** {text(promotion)}", _PROMOTED.sub("", described)])


def case(verdict: CaseVerdict, compared: list[sides.SideBySide], links: dict[str, str]) -> str:
    """`links` are addresses by label. MLflow folds all but the first three lines away."""
    drift = verdict.finding("drift")
    headline, *rest = wording.explanation(verdict) or [drift.message if drift else ""]
    parts = [f"**{verdict.status.upper()}** {text(headline)}", *map(text, verdict.warnings), _links(links)]
    parts += [*map(text, [*rest, *remarks.major(verdict)]), _quoted("To reproduce it:", _continued(verdict.command))]
    parts += [_table(["", "this run", "baseline"], [map(text, row) for row in compared])]
    parts += [_quoted("The lines of that file that changed:", _ends(wording.changes(verdict)))]
    parts += [_quoted("From the log:", _ends(wording.log(verdict))), *map(text, remarks.minor(verdict))]
    return _joined(parts)


def sweep(verdict: Verdict, page: Callable[[str], str], links: dict[str, str]) -> str:
    """`page` gives the address of a run's page. Red cases come first, since a long table is cut short."""

    def cells(case: CaseVerdict) -> list[str]:
        title, *rest = map(text, wording.row(case))
        return [f"[{title}]({page(case.run_id)})" if case.run_id else title, *rest]

    red = wording.red(verdict.cases)
    ordered = red + [each for each in verdict.cases if each.status not in ("fail", "error")]
    parts = [f"**{wording.summary(verdict)}** {_links(links)}".rstrip()]
    parts += map(text, [*verdict.problems, *remarks.warnings(verdict)])
    parts += [_table(wording.COLUMNS, map(cells, ordered)), text(wording.key(verdict.cases))]
    parts += [f"**{text(each.title)}**: {text(line)}" for each in red for line in wording.explanation(each)[:1]]
    return _joined([*parts, *map(text, remarks.shared(verdict.cases, remarks.of))])


def text(words: str) -> str:
    """As character references: MLflow's Markdown honours only some backslashes, and lets images and frames through."""
    line = wording.line(words)
    return _MARKS.sub(lambda mark: f"&#{ord(mark[0])};", line[:LONGEST_LINE] + "…" * (len(line) > LONGEST_LINE))


def _quoted(label: str, text: str) -> str:
    """Indented, since there any line of backticks would end a fence. MLflow would widen the page for a long line."""
    if len(text) > LONGEST // 2:
        return f"{label} too long for this page, and in the sweep's report.html."
    folded = "\n".join(re.findall(f".{{1,{WIDTH}}}", wording.clean(text)))
    return text and f"{label}\n\n{textwrap.indent(folded, '    ')}"


def _continued(command: str) -> str:
    """Over several lines, which a shell reads as one."""
    lines = [""]
    with contextlib.suppress(ValueError):  # masking a secret may have taken a quote with it
        for word in shlex.split(command) if len(command) > WIDTH else ():
            lines[-1] += " " * bool(lines[-1])
            for piece in map(shlex.quote, _PIECE.findall(word)):
                lines += [""] * (len(lines[-1] + piece) > 60)
                lines[-1] += piece
    return "\\\n".join(lines) or command


def _ends(text: str) -> str:
    lines, half = text.splitlines(), MOST_QUOTED // 2
    return "\n".join(lines if len(lines) <= MOST_QUOTED else [*lines[:half], "…", *lines[-half:]])


def _links(links: dict[str, str]) -> str:
    return " · ".join(f"[{text(label)}]({address})" for label, address in links.items())


def _table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """MLflow's tables have no padding."""
    head, body = list(columns), [f"| {'&emsp;| '.join(row)} |" for row in rows]
    return "\n".join([f"| {'&emsp;| '.join(head)} |", "|:--" * len(head) + "|", *body]) if body else ""


def _joined(parts: list[str]) -> str:
    text = "\n\n".join(filter(None, parts))
    if len(text) <= LONGEST:
        return text
    return text[: LONGEST - len(CUT_SHORT) - 2].rpartition("\n")[0] + f"\n\n{CUT_SHORT}"
