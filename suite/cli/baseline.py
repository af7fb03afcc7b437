"""`suite baseline`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from suite.cli.main import Parser
from suite.errors import CannotJudgeError
from suite.report.wording import clean
from suite.store import baseline_files, promotions
from suite.store.tracker import Tracker
from suite.vcs import git

if TYPE_CHECKING:
    from suite.store.client import Store


def main(arguments: list[str]) -> int:
    parser = Parser("baseline")
    actions = parser.add_subparsers(dest="action", required=True)
    promote = actions.add_parser("promote", help="make a run, or every case of a sweep, the baseline")
    promote.add_argument("run_id")
    promote.add_argument("--reason", required=True, help="why; reviewers see it")
    revoke = actions.add_parser("revoke", help="take a promotion back; the one before it serves again")
    revoke.add_argument("run_id")
    revoke.add_argument("--reason", default="no reason given")
    actions.add_parser("list", help="show this repository's promotions, with who made or revoked each and why")
    actions.add_parser("export", help="write each case's newest baseline to a file").add_argument("dir", type=Path)
    given, tracker = parser.parse_args(arguments), Tracker.here()
    if given.action == "list":
        print("\n".join(tracker.do(lambda store: list(_list(store)))))
    elif given.action == "export":
        _export(tracker, given.dir)
    else:
        act = promotions.promote if given.action == "promote" else promotions.revoke
        for promotion in tracker.do(lambda store: act(store, given.run_id, given.reason)):
            print(f"{given.action.capitalize()}d run {promotion.run_id} for {promotion.case}")
    return 0


def _list(store: Store) -> Iterator[str]:
    """Not a table: on a narrow terminal that would fold the run IDs, which people copy."""
    repository = store.repository()
    found = promotions.by_case(store, repository)
    if not found:
        yield "No run has been promoted."
    for case, same_case in found.items():
        yield case
        for each, role in promotions.roles(store, repository, same_case, git.merge_base(repository.root)).items():
            waived = f", accepting {' and '.join(each.waived)}" if each.waived else ""
            yield f"  {role}  {each.run_id}  {each.at} UTC  {each.provenance.commit[:8]}".rstrip()
            yield clean(f"           promoted by {each.by}{waived}: {each.reason}")
            if each.revoked_by:
                yield clean(f"           revoked by {each.revoked_by}: {each.revoked_reason}")
        promotions.refresh(store, repository, case)


def _export(tracker: Tracker, folder: Path) -> None:
    entries = baseline_files.index(folder)
    found = tracker.do(lambda store: promotions.by_case(store, store.repository()))
    if not found:
        raise CannotJudgeError("No run has been promoted, so there is nothing to export.")
    every = [each for same_case in found.values() for each in same_case]
    revoked = {each.run_id for each in every} - {each.run_id for each in every if not each.revoked_by}
    for entry in entries:
        if entry.run_id in revoked:
            entry.path.unlink()
            print(f"removed {entry.path}: its run was revoked")
    folder.mkdir(parents=True, exist_ok=True)
    for case, same_case in found.items():
        newest = tracker.do(functools.partial(promotions.first_of_each_kind, ordered=same_case))
        if not newest and not all(each.revoked_by for each in same_case):
            print(f"skipped {case}: its run was deleted")
        for promotion in newest:
            if baseline := tracker.do(functools.partial(promotions.load, promotion=promotion)):
                path, changed = baseline_files.write(folder, baseline)
                print(f"{'wrote' if changed else 'unchanged'} {path}")
