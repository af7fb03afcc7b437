"""`suite upload`."""

from __future__ import annotations

from pathlib import Path

from suite.checks.common import count
from suite.cli.main import Parser
from suite.gate import publish
from suite.store.tracker import Tracker


def main(arguments: list[str]) -> int:
    parser = Parser("upload")
    parser.add_argument("out", type=Path, help="the `out` folder of the run that missed the store")
    out = parser.parse_args(arguments).out.absolute()
    verdicts = publish.upload_pending(tracker := Tracker.here(), out)
    if killed := sum(publish.close_killed(tracker, sweep) for sweep in (out / publish.SWEEPS).iterdir()):
        print(f"Uploaded the last metrics of {count(killed, 'killed run')}.")
    for verdict in verdicts:
        print(f"Uploaded {len(verdict.cases)} cases as run {verdict.run_id}: {verdict.status}")
    if not (verdicts or killed):
        print("Nothing is waiting to be uploaded.")
    return 0
