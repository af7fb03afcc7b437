"""`suite selftest`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from suite.cli.main import Parser
from suite.config import overrides, tree
from suite.config.composer import Composer
from suite.errors import UsageError
from suite.report import terminal
from suite.tools.selftest import run, trials

COLUMNS = "fault", "result", "check", "step", "rank", "tensor", "mean losses at 1e-5"
LAYER_COLUMNS = "planted fault", "result", "check", "step", "layer named", "operator", "pass"


def main(arguments: list[str]) -> int:
    parser = Parser("selftest")
    parser.add_argument("overrides", nargs="*", help="for every case, such as device=gpu; fault=a,b picks faults")
    typed = parser.parse_args(arguments).overrides
    composer = Composer(tree.working(Path.cwd())).for_built_in_cases()
    picked = [each.partition("=")[2] for each in typed if overrides.key_of(each) == "fault"]
    common = [each for each in typed if overrides.key_of(each) != "fault"]
    faults = picked[-1].split(",") if picked else composer.options("fault")
    chosen = [trial for fault in faults for trial in trials.of(composer, fault, common)]
    if not chosen:
        raise UsageError(f"fault={','.join(faults)} is not in the self-test.")
    rows = run.run(composer, chosen)

    screen = terminal.console()
    planted = [row for row in rows if row.trial.planted]
    for columns, cells in (
        (COLUMNS, [_cells(row) for row in rows if not row.trial.planted]),
        (LAYER_COLUMNS, [_layer_cells(row) for row in planted]),
    ):
        if cells:
            screen.print()
            terminal.table(columns, cells)
    screen.print()
    for row in rows:
        if row.why:
            screen.print(f"{row.trial.name}, {row.answer}: {row.why}")
    tally = ", ".join(f"{count} {answer.lower()}" for answer, count in Counter(row.answer for row in rows).items())
    by_loss = [row.by_loss for row in rows if row.by_loss is not None]
    screen.print(f"{tally}. Comparing mean losses caught {sum(by_loss)} of the {len(by_loss)} that it was tried on.")
    tried = [row for row in planted if row.answer in ("caught", "LATE", "MISSED", "MISNAMED")]
    too_few = False
    for place, total in Counter(row.trial.planted for row in tried).items():
        right = sum(row.answer in ("caught", "LATE") for row in tried if row.trial.planted == place)
        screen.print(f"The right {place} was named for {right} of {total} planted faults.")
        too_few |= right < trials.LEAST_SHARE * total
    answers = {row.answer for row in rows}
    if answers & {"MISSED", "LATE", "FALSE ALARM"} or too_few:
        return 1
    return 3 if "ERROR" in answers or answers == {"not run"} else 0


def _cells(row: trials.Row) -> list[str]:
    found = row.finding
    place = [found.check, found.step, found.rank, found.tensor] if found else [None] * 4
    by_loss = {True: "caught", False: "missed", None: None}[row.by_loss]
    return [row.trial.title, row.answer, *("-" if cell is None else str(cell) for cell in [*place, by_loss])]


def _layer_cells(row: trials.Row) -> list[str]:
    found = row.finding
    site = [found.site.operator, found.site.phase] if found and found.site else [None] * 2
    place = [*([found.check, found.step, found.layer] if found else [None] * 3), *site]
    return [row.trial.title, row.answer, *("-" if cell is None else str(cell) for cell in place)]
