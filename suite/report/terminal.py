"""The verdict on a terminal, or in a CI log."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.rule import Rule
from rich.table import Table
from rich.text import Text

from suite.report import remarks, wording
from suite.schema.verdict import Verdict

STYLES = {"pass": "green", "fail": "bold red", "error": "yellow", "unsupported": "dim"}
PIPED_WIDTH = 240
GAP = 2


def console() -> Console:
    """Nothing printed through it is read as markup."""
    made = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    if not made.is_terminal:
        made.width = PIPED_WIDTH
    return made


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    screen, headings = console(), [Text(column, "bold") for column in columns]
    cells = [[Text(wording.line(cell), STYLES.get(cell, "")) for cell in row] for row in rows]
    widths = [max(cell.cell_len for cell in column) + GAP for column in zip(headings, *cells, strict=True)]
    if sum(widths[1:]) <= screen.width < sum(widths) - GAP:
        # Too narrow for one line a row, so each name gets a line of its own rather than being folded.
        screen.print(_aligned(headings[1:], widths[1:]))
        screen.print(Rule(style=""), soft_wrap=False)
        for name, *rest in cells:
            screen.print(name, _aligned(rest, widths[1:]), sep="\n")
        return
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        grid.add_column(heading, overflow="fold")
    for row in cells:
        grid.add_row(*row)
    screen.print(grid, soft_wrap=False)


def _aligned(cells: list[Text], widths: list[int]) -> Text:
    line = Text(" " * GAP)
    for cell, width in zip(cells, widths, strict=True):
        line += cell + " " * (width - cell.cell_len)
    line.rstrip()
    return line


def show(verdict: Verdict, out: Path | None) -> None:
    screen = console()
    screen.print()
    table(wording.COLUMNS, map(wording.row, verdict.cases))
    if key := wording.key(verdict.cases):
        screen.print(key, style="dim")
    if notes := remarks.shared(verdict.cases, remarks.minor):
        screen.print("", *notes, sep="\n", style="dim")
    if notes := remarks.shared(verdict.cases, remarks.major):
        screen.print("", *notes, sep="\n")
    for case in verdict.cases:
        if case.status != "pass":
            screen.print(f"\n{case.status.upper()} {wording.line(case.title)}", style=STYLES[case.status])
            quoted = [
                textwrap.indent(text, "| ", lambda _: True) for text in (wording.changes(case), wording.log(case))
            ]
            lines = [*wording.explanation(case), *quoted]
            if case.status != "unsupported":
                lines += [f"reproduce: {wording.clean(case.command)}", f"run: {case.run_id}" if case.run_id else ""]
            screen.print(textwrap.indent("\n".join(filter(None, lines)), "  "))
    screen.print()
    for problem in verdict.problems:
        screen.print(wording.line(problem), style="yellow")
    screen.print(wording.summary(verdict), style=STYLES[verdict.status])
    for warning in remarks.warnings(verdict):
        screen.print(warning, style="yellow")
    single = verdict.cases[0].run_id if len(verdict.cases) == 1 else None
    if run_id := single or verdict.run_id:
        screen.print(f"MLflow run: {run_id}")
    if out:
        screen.print(f"Reports: {out.relative_to(Path.cwd()) if out.is_relative_to(Path.cwd()) else out}")
