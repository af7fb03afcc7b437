"""Judging a stored run again, without training."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.checks import baselines, drift
from suite.errors import CannotJudgeError
from suite.gate import job
from suite.schema.baseline import Absence, Baseline
from suite.schema.record import Record
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import CaseVerdict, Origin, Verdict
from suite.store import links, promotions

if TYPE_CHECKING:
    from suite.store.client import Store

ARTIFACTS = "result.json", "record.json", "baseline.json"


def recheck(store: Store, run_id: str, baseline_id: str | None, scratch: Path) -> tuple[Verdict, list[CaseFolder]]:
    """A case's run, or all of a sweep's."""
    asked = store.run(run_id)
    chosen = promotions.supported_cases(store, baseline_id) if baseline_id else []
    given = [_as_baseline(store, run) for run in chosen]
    folders = [store.download(run, scratch / run.info.run_id, ARTIFACTS) for run in store.cases(run_id)]
    results = [_again(store, folder, given) for folder in folders]
    problems = [result.problem for result in results if result.problem]
    if asked.info.status not in ("FINISHED", "FAILED"):
        problems.append(f"Run {run_id} is {asked.info.status.lower()}, not finished.")
    elif (planned := asked.data.tags.get("suite.cases")) not in (None, str(len(results))):
        problems.append(f"Run {run_id} had {planned} cases, and the store holds {len(results)}.")
    return Verdict.of([result.verdict for result in results], problems), folders


def _as_baseline(store: Store, run: Any) -> Baseline:
    record, run_id = promotions.promotable(store, run), run.info.run_id
    origin = Origin("run", f"run {run_id[:8]}", record.case.tree.commit, run_id, started=run.info.start_time / 1000)
    return baselines.baseline(record, origin)


def _again(store: Store, folder: CaseFolder, given: list[Baseline]) -> Result:
    result, record = folder.result(), folder.record()
    if result is None:
        raise CannotJudgeError(f"Run {folder.run_id} holds no result: it was cut short, or is not the suite's.")
    if record is None and result.verdict.status == "pass":
        raise CannotJudgeError(f"Run {folder.run_id} has lost its record, so it cannot be judged again.")
    if record is None or result.killed:
        return result
    if given and not any(baseline.key == record.key for baseline in given):
        with folder.judging():
            return replace(result, verdict=_not_compared(result.verdict, record, given))
    baseline = _baseline(store, record, folder, given)
    if baseline:
        folder.save(baseline)
    with folder.judging():
        verdict = job.judged(result.verdict, record, baseline)
    stored = baseline and store.find(baseline.origin.run_id)
    link = links.root(store) + links.case(store, str(folder.run_id), record, baseline, stored)
    return replace(result, verdict=replace(verdict, link=link))


def _not_compared(then: CaseVerdict, record: Record, given: list[Baseline]) -> CaseVerdict:
    nearest = min((drift.differing(record.settings, baseline.settings) for baseline in given), key=len)
    why = f"the baseline was recorded under other settings: {', '.join(nearest)}"
    verdict = job.judged(then, record, None, Absence(why))
    return replace(verdict, status="error", reason=f"Not compared: {why}") if verdict.status == "pass" else verdict


def _baseline(store: Store, record: Record, folder: CaseFolder, given: list[Baseline]) -> Baseline | None:
    """The one asked for, else the file or version that the run was judged against, else today's promoted run."""
    if given:
        return next(baseline for baseline in given if baseline.key == record.key)
    then = folder.baseline()
    if then and then.origin.source != "run":
        return then
    return promotions.choose(store, record.settings, record.hardware, str(Path.cwd()))
