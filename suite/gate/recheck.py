"""Judging a stored run again, without training."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.baseline import Baseline
from suite.baselines import make
from suite.checks import drift
from suite.errors import CannotJudgeError
from suite.gate import job
from suite.record import Record
from suite.results import CaseFolder
from suite.tracking import promotions
from suite.verdict import CaseVerdict, Origin, Verdict

if TYPE_CHECKING:
    from suite.tracking.store import Store

ARTIFACTS = "result.json", "record.json", "baseline.json"


def recheck(store: Store, run_id: str, baseline_id: str | None, scratch: Path) -> tuple[Verdict, list[CaseFolder]]:
    """A case's run, or all of a sweep's."""
    runs, cases, folders = store.cases(run_id), [], []
    given = [_as_baseline(store, run) for run in store.cases(baseline_id)] if baseline_id else []
    for run in runs:
        folders.append(store.download(run, scratch / run.info.run_id, ARTIFACTS))
        cases.append(_case(store, run, folders[-1], given))
    status = store.run(run_id).info.status
    unfinished = [] if status in ("FINISHED", "FAILED") else [f"Run {run_id} is {status.lower()}, not finished."]
    return Verdict.of(cases, unfinished), folders


def _as_baseline(store: Store, run: Any) -> Baseline:
    record, run_id = promotions.promotable(store, run), run.info.run_id
    return make.baseline(record, Origin("run", f"run {run_id[:8]}", record.case.tree.commit, run_id))


def _case(store: Store, run: Any, folder: CaseFolder, given: list[Baseline]) -> CaseVerdict:
    result, record = folder.result(), folder.record()
    if result is None:
        raise CannotJudgeError(f"Run {run.info.run_id} holds no result: it was cut short, or is not the suite's.")
    if record is None or result.killed:
        return result.verdict
    if given and not any(baseline.key == record.key for baseline in given):
        nearest = min((drift.differing(record.settings, baseline.settings) for baseline in given), key=len)
        why = f"the baseline was recorded under other settings: {', '.join(nearest)}"
        verdict = job.judged(result.verdict, record, None, why)
        return replace(verdict, status="error", reason=f"Not compared: {why}") if verdict.status == "pass" else verdict
    baseline = _baseline(store, record, folder, given)
    if baseline:
        folder.save(baseline)
    verdict = job.judged(result.verdict, record, baseline, "there is no baseline")
    known = baseline.origin.run_id if baseline and baseline.origin.source == "run" else None
    return replace(verdict, link=store.link(run.info.run_id, known))


def _baseline(store: Store, record: Record, folder: CaseFolder, given: list[Baseline]) -> Baseline | None:
    """The one asked for, else the file or version that the run was judged against, else today's promoted run."""
    if given:
        return next(baseline for baseline in given if baseline.key == record.key)
    then = folder.baseline()
    if then and then.origin.source != "run":
        return then
    return promotions.choose(store, record.settings, record.hardware, str(Path.cwd()))
