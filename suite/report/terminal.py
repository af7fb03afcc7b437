"""The verdict on a terminal, or in a CI log."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from suite.report import wording
from suite.verdict import Verdict

STYLES = {"pass": "green", "fail": "bold red", "error": "yellow", "unsupported": "dim"}
PIPED_WIDTH = 240


def console() -> Console:
    """Nothing printed through it is read as markup."""
    made = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = PIPED_WIDTH
    return made


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for column in columns:
        grid.add_column(column, overflow="fold")
    for row in rows:
        grid.add_row(*(Text(wording.clean(cell), STYLES.get(cell, "")) for cell in row))
    console().print(grid, soft_wrap=False)


def show(verdict: Verdict, out: Path | None) -> None:
    screen = console()
    screen.print()
    table(wording.COLUMNS, map(wording.row, verdict.cases))
    remarks: dict[str, list[str]] = {}
    for case in verdict.cases:
        for line in wording.remarks(case):
            remarks.setdefault(wording.clean(line), []).append(case.title)
    screen.print(end="\n" if remarks else "")
    for line, titles in remarks.items():
        who = (
            ""
            if len(titles) == len(verdict.cases)
            else f"{titles[0]}: "
            if len(titles) == 1
            else f"{len(titles)} cases: "
        )
        screen.print(wording.clean(who) + line, style="dim")
    for case in verdict.cases:
        if case.status != "pass":
            screen.print(f"\n{case.status.upper()} {wording.clean(case.title)}", style=STYLES[case.status])
            lines = [*wording.explanation(case), textwrap.indent(wording.log(case), "| ")]
            if case.status != "unsupported":
                lines += [f"reproduce: {wording.clean(case.command)}", f"run: {case.run_id}" if case.run_id else ""]
            screen.print(textwrap.indent("\n".join(filter(None, lines)), "  "))
    screen.print()
    for problem in verdict.problems:
        screen.print(wording.clean(problem), style="yellow")
    screen.print(wording.summary(verdict), style=STYLES[verdict.status])
    single = verdict.cases[0].run_id if len(verdict.cases) == 1 else None
    if run_id := single or verdict.run_id:
        screen.print(f"MLflow run: {run_id}")
    if out:
        screen.print(f"Reports: {out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out}")
