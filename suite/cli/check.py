"""`suite check`."""

from __future__ import annotations

from pathlib import Path

from suite.cli.main import Parser, with_out_flag
from suite.gate.publish import SWEEPS
from suite.gate.recheck import recheck
from suite.report import terminal, writing
from suite.runtime.launch.scratch import scratch
from suite.store.tracker import Tracker
from suite.vcs import git


def main(arguments: list[str]) -> int:
    parser = Parser("check")
    parser.add_argument("run_id", help="a case's run, or a sweep's")
    parser.add_argument("--baseline", metavar="RUN_ID", help="compare with this run, promoted or not")
    parser.add_argument("--out", type=Path, help="write the reports here; out=DIR works too")
    given = parser.parse_args(with_out_flag(arguments))
    with scratch() as folder:
        verdict, cases = Tracker.here().do(lambda store: recheck(store, given.run_id, given.baseline, folder))
        if given.out:
            writing.write(given.out, verdict, cases)
            git.ignore(given.out, [SWEEPS, *writing.NAMES])
    terminal.show(verdict, given.out)
    return verdict.exit_status
