"""Writing a sweep's folders to the store."""

from __future__ import annotations

import functools
import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from mlflow.entities import Metric, Param

from suite.checks import outcome
from suite.report import description, sides, wording
from suite.schema import storage
from suite.schema.baseline import RECORDED, Baseline
from suite.schema.case import flatten
from suite.schema.record import Record
from suite.schema.results import CaseFolder, Result
from suite.schema.verdict import CaseVerdict, Verdict
from suite.store import baseline_files, links, live, metrics, promotions
from suite.store.client import CURVES, NUMBER, PARENT, Store
from suite.vcs.repository import Repository

LONGEST_PARAM = 6000
METRICS_PER_BATCH = 900
"""The params go with the first."""
YAML = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
REPORT = "/artifacts/report.html"
RUN_STATUS = {"pass": "FINISHED", "unsupported": "KILLED", "fail": "FAILED", "error": "FAILED"}
"""MLflow has no status for a run that was skipped, and gives `FINISHED` the tick of a pass."""
ITS_OWN = {
    "Script": r"(optimizer|data)[.=]|(batch_size|precision|amp_level|accumulate|recompute|loss_factor)=",
    "Runner": r"optimizer\.|data(\.name)?=synthetic|batch_size=",
}
"""By the model's class, the settings that a user's file makes for itself, whatever the config says."""
NOT_RECORDED = "Not recorded: the store has a baseline that this run did not meet. `suite check` compares them."


def open_sweep(store: Store, folder: Path, started: float | None = None) -> str:
    """The sweep's parent run: the one noted in its folder if this store has it, else a new one."""
    note = folder / "run_id"
    if note.exists() and (run := store.find(note.read_text())):
        return run.info.run_id
    started = started or min((start for start, _ in _spans(folder)), default=time.time())
    run_id = _create(store, f"sweep {folder.name}", {"suite.kind": "sweep"}, started)
    storage.write_text(note, run_id)
    return run_id


def close_sweep(store: Store, folder: Path, verdict: Verdict, reports: list[Path], killed: bool) -> None:
    run_id = open_sweep(store, folder)
    for report in reports:
        store.client.log_artifact(run_id, str(report))
    for case, words in zip(verdict.cases, description.told_apart(verdict.cases), strict=True):
        if len(verdict.cases) > 1 and (run := store.active(case.run_id)):
            role, _ = description.parts(run)
            store.tag(run.info.run_id, {description.NAME: description.name(run.info.run_id, words, role)})
    page = functools.partial(links.run, store.experiment)
    tags = {
        description.NAME: description.name(run_id, f"sweep: {wording.tally(verdict)}"),
        description.TAG: description.sweep(verdict, page, {"The full report": page(run_id, REPORT)}),
    }
    store.tag(run_id, tags | {"suite.cases": str(len(verdict.cases)), "suite.verdict": verdict.status})
    ended = max((end for _, end in _spans(folder)), default=time.time())
    store.client.set_terminated(run_id, "KILLED" if killed else RUN_STATUS[verdict.status], _milliseconds(ended))


def upload_metrics(store: Store, folder: CaseFolder) -> str | None:
    """Those of a long run so far. Return its run, which stays `RUNNING` and has no verdict."""
    sweep = folder.path.parent
    return live.send(store, folder, lambda *heading: _create_case(store, open_sweep(store, sweep), folder, *heading))


def _create_case(store: Store, parent: str, folder: CaseFolder, title: str, started: float) -> str:
    return _create(store, title, {PARENT: parent, "suite.kind": "case", NUMBER: folder.path.name}, started)


def upload_case(store: Store, parent: str, folder: CaseFolder) -> None:
    """The verdict tag and the status come last, so a run that was cut short is never taken for a result."""
    result = folder.result()
    if result is None:
        return
    if earlier := store.find(result.verdict.run_id):
        if result.uploaded:
            return
        for left in filter(None, map(store.active, [earlier.info.run_id, earlier.data.tags.get(CURVES)])):
            store.client.delete_run(left.info.run_id)  # by an upload that was cut short
    record, baseline, verdict = folder.record(), folder.baseline(), result.verdict
    started, ended = _span(folder, result)
    running = upload_metrics(store, folder)
    run_id = running or _create_case(store, parent, folder, verdict.title, started)
    stored = baseline and store.active(baseline.origin.run_id)
    if baseline and not stored:
        _add_curves(store, run_id, baseline, started)
    link = links.case(store, run_id, record, stored or store.curves(run_id, baseline))
    verdict = replace(verdict.stored_as(run_id), link=links.root(store) + link)
    if record:
        store.tag(run_id, metrics.tags(record, shared_store=not store.repository(record.case.tree.root).holds_store))
    repository = record and store.repository_of(store.run(run_id), record)
    first = bool(result.promote and record and repository and _is_first(store, record, repository))
    if result.promote:
        notes = [note for note in verdict.notes if note not in (RECORDED, NOT_RECORDED)]
        verdict = replace(verdict, notes=[*notes, RECORDED if first else NOT_RECORDED])
    result = replace(result, verdict=verdict, uploaded=False, started=started, ended=ended)
    folder.save(result)

    pages = {}
    if stored:
        pages["The baseline's run"] = links.run(stored.info.experiment_id, stored.info.run_id)
    if link != links.run(store.experiment, run_id):
        pages["Loss beside the baseline's"] = link
    pages["The sweep's report"] = links.run(store.experiment, parent, REPORT)
    points = _points(record, verdict, baseline, bool(stored), ended) if record else iter(())
    points = (each for each in points if not (running and live.NAMES.fullmatch(each.key)))
    _log(store, run_id, points, _params(folder, result))
    store.client.log_artifacts(run_id, str(folder.path))
    tags = {
        description.NAME: description.name(run_id, *description.told_apart([verdict])),
        description.TAG: description.case(verdict, sides.compared(verdict, record, baseline, started), pages),
        "suite.failed": " ".join(sorted({finding.check for finding in verdict.findings if finding.status == "fail"})),
        "suite.verdict": "killed" if result.killed else verdict.status,
    }
    store.tag(run_id, tags)
    store.client.set_terminated(run_id, "KILLED" if result.killed else RUN_STATUS[verdict.status], _milliseconds(ended))
    if first and record:
        promotions.register(store, store.run(run_id), record, "the first run of this case")
    elif record and repository and not (stored and description.parts(stored)[0] == "baseline"):
        promotions.refresh(store, repository, baseline_files.name(record.settings))
    folder.save(replace(result, uploaded=True))
    live.forget(folder)


def close_killed(store: Store, folder: CaseFolder) -> None:
    """A long run that left no result, with the last of its metrics."""
    parent, ended = open_sweep(store, folder.path.parent), _milliseconds(folder.metrics.stat().st_mtime)
    for run_id in filter(None, [upload_metrics(store, folder), parent]):
        if store.run(run_id).info.status == "RUNNING":
            store.client.set_terminated(run_id, "KILLED", ended)
    live.forget(folder)


def _add_curves(store: Store, case: str, baseline: Baseline, started: float) -> None:
    """MLflow draws all of a run's curves in one colour, so a file's or another version's get their own run."""
    run_id, when = _create(store, "baseline", {PARENT: case, "suite.kind": "baseline"}, started), _milliseconds(started)
    _log(store, run_id, (Metric(name, value, when, step) for name, value, step in metrics.of_baseline(baseline)), [])
    store.tag(run_id, {description.NAME: description.name(run_id, baseline.origin.name, "baseline")})
    store.client.set_terminated(run_id, "FINISHED", when)
    store.tag(case, {CURVES: run_id})


def _log(store: Store, run_id: str, points: Iterator[Any], params: list[Any]) -> None:
    while (batch := list(itertools.islice(points, METRICS_PER_BATCH))) or params:
        store.client.log_batch(run_id, batch, params)
        params = []


def _span(folder: CaseFolder, result: Result) -> tuple[float, float]:
    """Where the result does not say, the case's files do: the config is written first, and the result last."""
    written = [path.stat().st_mtime for path in folder.path.iterdir()]
    return result.started or min(written), result.ended or max(written)


def _spans(sweep: Path) -> list[tuple[float, float]]:
    folders = [CaseFolder(path) for path in sweep.glob("[0-9]*")]
    return [_span(folder, result) for folder in folders if (result := folder.result())]


def _milliseconds(seconds: float) -> int:
    return int(seconds * 1000)


def _create(store: Store, name: str, tags: dict[str, str], started: float) -> str:
    tags = tags | {"suite.format": str(storage.FORMAT)}
    return store.client.create_run(
        store.experiment, _milliseconds(started), tags, name[: description.LONGEST_NAME]
    ).info.run_id


def _is_first(store: Store, record: Record, repository: Repository) -> bool:
    """A run that could not reach the store found no baseline there, and must not displace one that it never met."""
    existing = promotions.choose(store, record.settings, record.hardware, repository)
    return existing is None and outcome.objection(record) is None


def _points(
    record: Record, verdict: CaseVerdict, baseline: Baseline | None, stored: bool, ended: float
) -> Iterator[Any]:
    ends = metrics.step_ends(record)
    theirs = metrics.of_baseline(baseline, "baseline/") if baseline and not stored else ()
    for name, value, step in itertools.chain(metrics.by_step(record, verdict, baseline), theirs):
        yield Metric(name, value, _milliseconds(ends.get(step, ended)), step)
    yield from (Metric(name, value, _milliseconds(ended), step) for name, value, step in metrics.once(record, verdict))


def _params(folder: CaseFolder, result: Result) -> list[Any]:
    """A long value is cut short here, and whole in the `config.yaml` artifact."""
    config = yaml.load(folder.config.read_text(encoding="utf-8"), YAML)
    case = result.verdict
    chosen = {"model": case.model, "strategy": case.strategy, "data": config["data"]["name"], "device": case.device}
    values = {re.sub(r"[^\w. -]", "_", key)[:250]: value for key, value in flatten(config)} | chosen
    values["world_size"] = case.world_size
    target = str(values.get("model._target_"))
    unused = ITS_OWN.get(target.rpartition(".")[2]) if target.startswith("suite.") else None
    used = {key: value for key, value in values.items() if not (unused and re.match(unused, f"{key}={value}"))}
    return [Param(key, str(value)[:LONGEST_PARAM]) for key, value in used.items()]
