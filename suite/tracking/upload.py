"""Writing a sweep's folders to the store."""

from __future__ import annotations

import contextlib
import itertools
import re
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from suite import storage
from suite.baselines import make
from suite.case import flatten
from suite.results import CaseFolder, Result
from suite.tracking import metrics, promotions
from suite.tracking.store import PARENT, Store
from suite.verdict import Verdict

LONGEST_PARAM = 6000
METRICS_PER_BATCH = 1000
RUN_STATUS = {"pass": "FINISHED", "unsupported": "FINISHED", "fail": "FAILED", "error": "FAILED"}


def open_sweep(store: Store, folder: Path) -> str:
    """The sweep's parent run: the one noted in its folder if this store has it, else a new one."""
    note = folder / "run_id"
    if note.exists():
        with contextlib.suppress(MlflowException):
            return store.client.get_run(note.read_text()).info.run_id
    run_id: str = _create(store, f"sweep {folder.name}", {"suite.kind": "sweep"}).info.run_id
    storage.write_text(note, run_id)
    return run_id


def close_sweep(store: Store, run_id: str, verdict: Verdict, reports: list[Path], killed: bool) -> None:
    for report in reports:
        store.client.log_artifact(run_id, str(report))
    store.client.set_tag(run_id, "suite.verdict", verdict.status)
    store.client.set_terminated(run_id, "KILLED" if killed else RUN_STATUS[verdict.status])


def _create(store: Store, name: str, tags: dict[str, str]) -> Any:
    return store.client.create_run(
        store.experiment, run_name=name[:250], tags=tags | {"suite.format": str(storage.FORMAT)}
    )


def upload_case(store: Store, parent: str, folder: CaseFolder) -> None:
    """The verdict tag and the status come last, so a run that was cut short is never taken for a result."""
    result, record = folder.result(), folder.record()
    if result is None or result.uploaded:
        return
    if result.verdict.run_id:
        with contextlib.suppress(MlflowException):
            store.client.delete_run(result.verdict.run_id)  # left by an upload that was cut short
    run_id = _create(store, result.verdict.title, {PARENT: parent, "suite.kind": "case"}).info.run_id
    origin = result.verdict.baseline
    link = store.link(run_id, origin.run_id if origin and _has(store, origin.run_id) else None)
    result = replace(result, verdict=replace(result.verdict, run_id=run_id, link=link))
    folder.save(result)

    tags = metrics.tags(record) if record else {}
    store.client.log_batch(run_id, params=_params(folder, result), tags=[RunTag(*tag) for tag in tags.items()])
    now = int(time.time() * 1000)
    points = metrics.points(record, result.verdict) if record else iter(())
    while batch := [
        Metric(name, value, now, step) for name, value, step in itertools.islice(points, METRICS_PER_BATCH)
    ]:
        store.client.log_batch(run_id, batch)
    store.client.log_artifacts(run_id, str(folder.path))

    failed = " ".join(sorted({finding.check for finding in result.verdict.findings if finding.status == "fail"}))
    verdict = "killed" if result.killed else result.verdict.status
    store.client.log_batch(run_id, tags=[RunTag("suite.failed", failed), RunTag("suite.verdict", verdict)])
    store.client.set_terminated(run_id, "KILLED" if result.killed else RUN_STATUS[result.verdict.status])
    if result.promote and record and make.objection(record) is None:
        promotions.register(store, store.run(run_id), record, "the first run of this case")
    folder.save(replace(result, uploaded=True))


def _has(store: Store, run_id: str | None) -> bool:
    """A baseline file may name a run of another store."""
    with contextlib.suppress(MlflowException):
        return bool(run_id and run_id.isalnum() and store.client.get_run(run_id))
    return False


def _params(folder: CaseFolder, result: Result) -> list[Any]:
    """A long value is cut short here, and whole in the `config.yaml` artifact."""
    config = yaml.safe_load(folder.config.read_text(encoding="utf-8"))
    case = result.verdict
    chosen = {"model": case.model, "strategy": case.strategy, "data": config["data"]["name"], "device": case.device}
    values = {re.sub(r"[^\w. -]", "_", key)[:250]: value for key, value in flatten(config)} | chosen
    values["world_size"] = case.world_size
    return [Param(key, str(value)[:LONGEST_PARAM]) for key, value in values.items()]
