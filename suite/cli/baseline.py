"""`suite baseline`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from suite.baselines import files
from suite.cli.main import Parser
from suite.errors import CannotJudgeError
from suite.report import terminal
from suite.tracking import promotions
from suite.tracking.promotions import PREFIX, Promotion
from suite.tracking.tracker import Tracker

if TYPE_CHECKING:
    from suite.tracking.store import Store


def main(arguments: list[str]) -> int:
    parser = Parser("baseline")
    actions = parser.add_subparsers(dest="action", required=True)
    promote = actions.add_parser("promote", help="make a run, or every case of a sweep, the baseline")
    promote.add_argument("run_id")
    promote.add_argument("--reason", required=True, help="why; reviewers see it")
    revoke = actions.add_parser("revoke", help="take a promotion back; the one before it serves again")
    revoke.add_argument("run_id")
    revoke.add_argument("--reason", default="no reason given")
    actions.add_parser("list", help="show every promotion, with who made or revoked it and why")
    actions.add_parser("export", help="write each case's newest baseline to a file").add_argument("dir", type=Path)
    given, tracker = parser.parse_args(arguments), Tracker.here()
    if given.action == "list":
        _list(tracker.do(promotions.everything))
    elif given.action == "export":
        entries = files.index(given.dir)
        given.dir.mkdir(parents=True, exist_ok=True)
        tracker.do(lambda store: _export(store, given.dir, entries))
    else:
        act = promotions.promote if given.action == "promote" else promotions.revoke
        for promotion in tracker.do(lambda store: act(store, given.run_id, given.reason)):
            print(f"{given.action.capitalize()}d run {promotion.run_id} for {promotion.name.removeprefix(PREFIX)}")
    return 0


def _list(found: list[Promotion]) -> None:
    current = promotions.current(found)

    def row(each: Promotion) -> list[str]:
        state = "current" if each in current else "earlier"
        state = f"revoked by {each.revoked_by}: {each.revoked_reason}" if each.revoked_by else state
        return [
            each.name.removeprefix(PREFIX),
            each.run_id,
            (each.commit or "-")[:8],
            each.at,
            each.by,
            each.reason,
            state,
        ]

    if found:
        terminal.table(["case", "run", "commit", "promoted (UTC)", "by", "reason", "state"], map(row, found))
    else:
        print("No run has been promoted.")


def _export(store: Store, folder: Path, entries: list[files.Entry]) -> None:
    found = promotions.everything(store)
    current = promotions.current(found)
    revoked = {each.run_id for each in found if each.revoked_by} - {each.run_id for each in current}
    for entry in entries:
        if entry.run_id in revoked:
            entry.path.unlink()
            print(f"removed {entry.path}: its run was revoked")
    if not found:
        raise CannotJudgeError("No run has been promoted, so there is nothing to export.")
    for baseline in filter(None, (promotions.load(store, promotion) for promotion in current)):
        path, changed = files.write(folder, baseline)
        print(f"{'wrote' if changed else 'unchanged'} {path}")
