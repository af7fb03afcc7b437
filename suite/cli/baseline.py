"""`suite baseline`."""

from __future__ import annotations

import functools
import itertools
from pathlib import Path

from suite.cli.main import Parser
from suite.errors import CannotJudgeError
from suite.report.wording import clean
from suite.store import baseline_files, promotions
from suite.store.promotions import PREFIX, Promotion
from suite.store.tracker import Tracker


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
        _export(tracker, given.dir)
    else:
        act = promotions.promote if given.action == "promote" else promotions.revoke
        for promotion in tracker.do(lambda store: act(store, given.run_id, given.reason)):
            print(f"{given.action.capitalize()}d run {promotion.run_id} for {promotion.name.removeprefix(PREFIX)}")
    return 0


def _list(found: list[Promotion]) -> None:
    """Not a table: on a narrow terminal that would fold the run IDs, which people copy."""
    if not found:
        print("No run has been promoted.")
    current = promotions.current(found)
    for name, same_case in itertools.groupby(found, lambda each: each.name):
        print(name.removeprefix(PREFIX))
        for each in same_case:
            state = "revoked" if each.revoked_by else "current" if each in current else "earlier"
            waived = f", accepting {' and '.join(each.waived)}" if each.waived else ""
            print(f"  {state}  {each.run_id}  {each.at} UTC  {(each.commit or '')[:8]}".rstrip())
            print(clean(f"           promoted by {each.by}{waived}: {each.reason}"))
            if each.revoked_by:
                print(clean(f"           revoked by {each.revoked_by}: {each.revoked_reason}"))


def _export(tracker: Tracker, folder: Path) -> None:
    entries, found = baseline_files.index(folder), tracker.do(promotions.everything)
    if not found:
        raise CannotJudgeError("No run has been promoted, so there is nothing to export.")
    current = promotions.current(found)
    revoked = {each.run_id for each in found if each.revoked_by} - {each.run_id for each in current}
    for entry in entries:
        if entry.run_id in revoked:
            entry.path.unlink()
            print(f"removed {entry.path}: its run was revoked")
    folder.mkdir(parents=True, exist_ok=True)
    for promotion in current:
        if baseline := tracker.do(functools.partial(promotions.load, promotion=promotion)):
            path, changed = baseline_files.write(folder, baseline)
            print(f"{'wrote' if changed else 'unchanged'} {path}")
        else:
            print(f"skipped {promotion.name.removeprefix(PREFIX)}: run {promotion.run_id} was deleted")
