"""What was compared with what: the run, and its baseline."""

from __future__ import annotations

from dataclasses import astuple, dataclass
from datetime import datetime, timezone

from suite.report import wording
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import CaseVerdict

UNKNOWN = "not recorded"
LABELS = "source", "commit", "Paddle", "device", "date", "run", "promoted"
SideBySide = tuple[str, str, str]
"""A label, the run's value and the baseline's."""


@dataclass(frozen=True)
class Side:
    source: str = ""
    commit: str = ""
    paddle: str = ""
    device: str = ""
    date: str = ""
    run: str = ""
    promoted: str = ""


def compared(
    case: CaseVerdict, record: Record | None, baseline: Baseline | None, started: float | None, stored: bool = False
) -> list[SideBySide]:
    """`stored` if the run is being judged again, perhaps long after its tree has moved on."""
    if record is None:
        return []
    tree = record.case.tree
    ours = Side(
        source=("a stored run" if stored else "the working tree") + ", with uncommitted edits" * tree.dirty,
        commit=(tree.commit or "none")[:12],
        paddle=record.build.paddle,
        device=f"{case.device}: {record.hardware}",
        date=_date(started),
        run=case.run_id or "not stored",
    )
    theirs = _baseline(baseline, started) if baseline else Side("no baseline")
    rows = zip(LABELS, astuple(ours), astuple(theirs), strict=True)
    return [(label, wording.line(now), wording.line(then)) for label, now, then in rows if now or then]


def merged(tables: list[list[SideBySide]]) -> list[SideBySide]:
    """A sweep's, from its cases'."""

    def together(label: str, side: int) -> str:
        values = list(dict.fromkeys(row[side] for table in tables for row in table if row[0] == label and row[side]))
        if label == "date" and len(dates := sorted(set(values) - {UNKNOWN})) > 1:
            return f"{dates[0]} to {dates[-1]}"
        return "; ".join(values) if len(values) <= (1 if label == "run" else 2) else "see each case"

    rows = [(label, together(label, 1), together(label, 2)) for label in LABELS]
    return [row for row in rows if any(row[1:])]


def _baseline(baseline: Baseline, now: float | None) -> Side:
    origin = baseline.origin
    fresh = origin.source == "version"
    sources = {"file": f"the file {origin.name}", "version": f"the other version, {origin.name}", "run": "a stored run"}
    return Side(
        source=sources[origin.source],
        commit=(origin.commit or "none")[:12],
        paddle=baseline.paddle,
        device=f"{baseline.settings.get('device')}: {baseline.hardware}",
        date=_date(now if fresh else origin.started),
        run="trained for this comparison" if fresh else origin.run_id or UNKNOWN,
        promoted=origin.by and f"by {origin.by}: {origin.reason}",
    )


def _date(seconds: float | None) -> str:
    if seconds is None or not 0 < seconds < 2**34:
        return UNKNOWN
    return f"{datetime.fromtimestamp(seconds, timezone.utc):%Y-%m-%d %H:%M} UTC"
