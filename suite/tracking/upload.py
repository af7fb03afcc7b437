"""Writing a sweep's folders to the store."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from mlflow.entities import Metric, Param, RunTag

from suite import storage
from suite.baseline import RECORDED
from suite.baselines import make
from suite.case import flatten
from suite.record import Record
from suite.results import CaseFolder, Result
from suite.tracking import metrics, promotions
from suite.tracking.store import PARENT, Store
from suite.verdict import Verdict

LONGEST_PARAM = 6000
METRICS_PER_BATCH = 1000
RUN_STATUS = {"pass": "FINISHED", "unsupported": "FINISHED", "fail": "FAILED", "error": "FAILED"}
NOT_RECORDED = "Not recorded: the store has a baseline that this run did not meet. `suite check` compares them."


def open_sweep(store: Store, folder: Path) -> str:
    """The sweep's parent run: the one noted in its folder if this store has it, else a new one."""
    note = folder / "run_id"
    if note.exists() and (run := store.find(note.read_text())):
        return run.info.run_id
    run_id: str = _create(store, f"sweep {folder.name}", {"suite.kind": "sweep"})
    storage.write_text(note, run_id)
    return run_id


def close_sweep(store: Store, run_id: str, verdict: Verdict, reports: list[Path], killed: bool) -> None:
    for report in reports:
        store.client.log_artifact(run_id, str(report))
    _tag(store, run_id, {"suite.cases": str(len(verdict.cases)), "suite.verdict": verdict.status})
    store.client.set_terminated(run_id, "KILLED" if killed else RUN_STATUS[verdict.status])


def _create(store: Store, name: str, tags: dict[str, str]) -> str:
    tags = tags | {"suite.format": str(storage.FORMAT)}
    return store.client.create_run(store.experiment, run_name=name[:250], tags=tags).info.run_id


def _tag(store: Store, run_id: str, tags: dict[str, str]) -> None:
    store.client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()])


def upload_case(store: Store, parent: str, folder: CaseFolder) -> None:
    """The verdict tag and the status come last, so a run that was cut short is never taken for a result."""
    result, record = folder.result(), folder.record()
    if result is None:
        return
    if earlier := store.find(result.verdict.run_id):
        if result.uploaded:
            return
        if earlier.info.lifecycle_stage == "active":
            store.client.delete_run(earlier.info.run_id)  # left by an upload that was cut short
    verdict = result.verdict
    run_id = _create(store, verdict.title, {PARENT: parent, "suite.kind": "case"})
    baseline = verdict.baseline.run_id if verdict.baseline else None
    verdict = replace(verdict, run_id=run_id, link=store.link(run_id, baseline, record))
    first = bool(result.promote and record and _is_first(store, record))
    if result.promote:
        notes = [note for note in verdict.notes if note not in (RECORDED, NOT_RECORDED)]
        verdict = replace(verdict, notes=[*notes, RECORDED if first else NOT_RECORDED])
    result = replace(result, verdict=verdict, uploaded=False)
    folder.save(result)

    name = RunTag("mlflow.runName", f"{verdict.title[:230]} [{run_id[:8]}]")  # tells it from its baseline in a legend
    store.client.log_batch(run_id, params=_params(folder, result), tags=[name])
    if record:
        _log_metrics(store, run_id, metrics.points(record, verdict))
    store.client.log_artifacts(run_id, str(folder.path))
    failed = " ".join(sorted({finding.check for finding in verdict.findings if finding.status == "fail"}))
    outcome = {"suite.failed": failed, "suite.verdict": "killed" if result.killed else verdict.status}
    _tag(store, run_id, (metrics.tags(record) if record else {}) | outcome)
    store.client.set_terminated(run_id, "KILLED" if result.killed else RUN_STATUS[verdict.status])
    if first and record:
        promotions.register(store, store.run(run_id), record, "the first run of this case")
    folder.save(replace(result, uploaded=True))


def _is_first(store: Store, record: Record) -> bool:
    """A run that could not reach the store found no baseline there, and must not displace one that it never met."""
    existing = promotions.choose(store, record.settings, record.hardware, record.case.tree.workdir)
    return existing is None and make.objection(record) is None


def _log_metrics(store: Store, run_id: str, points: Iterator[metrics.Point]) -> None:
    now = int(time.time() * 1000)
    pending = (Metric(name, value, now, step) for name, value, step in points)
    while batch := list(itertools.islice(pending, METRICS_PER_BATCH)):
        store.client.log_batch(run_id, batch)


def _params(folder: CaseFolder, result: Result) -> list[Any]:
    """A long value is cut short here, and whole in the `config.yaml` artifact."""
    config = yaml.safe_load(folder.config.read_text(encoding="utf-8"))
    case = result.verdict
    chosen = {"model": case.model, "strategy": case.strategy, "data": config["data"]["name"], "device": case.device}
    values = {re.sub(r"[^\w. -]", "_", key)[:250]: value for key, value in flatten(config)} | chosen
    values["world_size"] = case.world_size
    return [Param(key, str(value)[:LONGEST_PARAM]) for key, value in values.items()]
