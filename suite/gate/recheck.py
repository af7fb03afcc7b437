"""Judging a stored run again, without training."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.checks import baselines, drift, outcome, policy
from suite.checks.drift import packing
from suite.errors import CannotJudgeError
from suite.schema import storage
from suite.schema.baseline import Baseline
from suite.schema.record import Absence, Record
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import Origin, Verdict
from suite.store import links, promotions

if TYPE_CHECKING:
    from suite.store.client import Store

ARTIFACTS = "result.json", "record.json", "baseline.json"
SWEEP_VERDICT, PARENT = "verdict.json", "mlflow.parentRunId"


def recheck(store: Store, run_id: str, baseline_id: str | None, scratch: Path) -> tuple[Verdict, list[CaseFolder]]:
    """A case's run, or all of a sweep's."""
    asked = store.run(run_id)
    chosen = promotions.supported_cases(store, baseline_id) if baseline_id else []
    given = [_as_baseline(store, run) for run in chosen]
    folders = [store.download(run, scratch / run.info.run_id, ARTIFACTS) for run in store.cases(run_id)]
    results = [_again(store, folder, given) for folder in folders]
    problems = [result.problem for result in results if result.problem]
    swept = _sweep(store, asked, scratch)
    if swept and (len(swept.cases) == len(results) or swept.lost):
        problems = list(dict.fromkeys([*swept.problems, *problems]))
    if not promotions.finished(asked):
        problems.append(f"Run {run_id} is {asked.info.status.lower()}, not finished.")
    elif (planned := asked.data.tags.get("suite.cases")) not in (None, str(len(results))):
        problems.append(f"Run {run_id} had {planned} cases, and the store holds {len(results)}.")
    verdict = Verdict.of([result.verdict for result in results], problems)
    return replace(verdict, lost=swept.lost if swept else []), folders


def _sweep(store: Store, asked: Any, scratch: Path) -> Verdict | None:
    """What was found of the sweep as a whole, such as a case that the change lost. No case's record holds that."""
    sweep = store.find(asked.data.tags.get(PARENT)) or asked
    path = store.download(sweep, scratch / "sweep", (SWEEP_VERDICT,)).path / SWEEP_VERDICT
    return storage.load(path, Verdict, name=f"{SWEEP_VERDICT} of run {sweep.info.run_id}") if path.exists() else None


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
    then = result.verdict
    if record is None or then.status == "unsupported":
        return result
    baseline = _baseline(store, record, folder, given)
    if given:  # it takes the place of whatever the run was to be compared with
        nearest = min((drift.differing(record.settings, each.settings) for each in given), key=len)
        unlike = Absence(f"the baseline was recorded under other settings: {', '.join(nearest)}")
        asking = policy.applied(record.case, {"baseline.missing": "error"})
        record = replace(record, case=asking, absence=unlike, other_absence=None if baseline else unlike)
    if baseline:
        folder.save(baseline)
    with folder.judging():
        verdict = outcome.decide(record, baseline).stored_as(then.run_id)
    run_id = str(folder.run_id)
    link = links.root(store) + links.case(store, run_id, record, store.curves(run_id, baseline))
    return replace(result, verdict=replace(verdict, command=then.command, variant=then.variant, link=link))


def _baseline(store: Store, record: Record, folder: CaseFolder, given: list[Baseline]) -> Baseline | None:
    """The one asked for, else the file or version that the run was judged against, else today's promoted run."""
    then = folder.baseline()
    if given:
        found = next((baseline for baseline in given if baseline.key == record.key), None)
    elif then and then.origin.source != "run":
        return then
    else:
        repository = store.repository_of(store.run(str(folder.run_id)), record)
        found = promotions.choose(store, record.settings, record.hardware, repository)
    # The job may have measured more of that run's code, such as its noise.
    is_same = then and found and then.origin.source == "run" and then.origin.run_id == found.origin.run_id
    return replace(packing.restored(then, found), origin=found.origin) if then and found and is_same else found
