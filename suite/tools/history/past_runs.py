"""Reading the runs that a history is made from."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from suite.redaction import concealed
from suite.schema.verdict import ADVISORY
from suite.tools.history.series import PastRun

if TYPE_CHECKING:
    from suite.store.client import Store

MOST_RUNS = 20_000


def runs(store: Store) -> list[PastRun]:
    """The newest runs of this repository's cases that were launched."""
    found = store.runs_of(store.repository(), "tags.`suite.kind` = 'case'", MOST_RUNS)
    return [_run(run) for run in found if "suite.key" in run.data.tags]


def _run(run: Any) -> PastRun:
    tags, params = run.data.tags, concealed(run.data.params)  # an old run may hold secrets
    same_build = params.get("against_python", "None") == "None"
    return PastRun(
        run_id=run.info.run_id,
        started=run.info.start_time,
        key=tags["suite.key"],
        hardware=tags["suite.hardware"],
        paddle=tags["suite.paddle"],
        commit=tags.get("suite.commit"),
        params=params,
        metrics=run.data.metrics,
        against=tags.get("suite.paired_with") if same_build else None,
        dirty=tags.get("suite.dirty") == "true",
        flaw=_flaw(tags),
    )


def _flaw(tags: dict[str, str]) -> str:
    """A run that only changed, or was slower or bigger, has none: such runs are what a history is for."""
    verdict = tags.get("suite.verdict", "killed")  # an upload that was cut short has no verdict
    if tags.get("suite.fault", "none") != "none":
        return "with an injected fault"
    if verdict not in ("pass", "fail"):
        return "killed" if verdict == "killed" else "not judged"
    return "" if ADVISORY.issuperset(tags.get("suite.failed", "").split()) else "incorrect"
