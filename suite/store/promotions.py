"""Promoted runs, kept in MLflow's registry: a registered model for each case's settings, a version for each promotion.

The registry is indexed by name, so choosing a baseline takes no longer among many runs than among few.
"""

from __future__ import annotations

import getpass
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.checks import baselines, outcome
from suite.errors import UsageError
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import Origin
from suite.store import baseline_files, marks
from suite.vcs import git

if TYPE_CHECKING:
    from suite.store.client import Store

PREFIX = "baseline-"
PAGE = 50
MOST_CONSIDERED = 1000
LONGEST_REASON = 2000
NO_ANCESTOR = "No promoted run is an ancestor of the merge base: the newest serves."


@dataclass(frozen=True)
class Promotion:
    name: str
    version: str
    run_id: str
    commit: str | None
    hardware: str
    by: str
    reason: str
    at: str
    waived: list[str]
    revoked_by: str | None
    revoked_reason: str | None

    @classmethod
    def of(cls, version: Any) -> Promotion:
        tags = version.tags
        at = datetime.fromtimestamp(version.creation_timestamp / 1000, timezone.utc).strftime("%Y-%m-%d %H:%M")
        return cls(
            name=version.name,
            version=str(version.version),
            run_id=version.run_id,
            commit=tags.get("commit") or None,
            hardware=tags.get("hardware", ""),
            by=tags.get("by", ""),
            reason=version.description or "",
            at=at,
            waived=tags.get("waived", "").split(),
            revoked_by=tags.get(marks.REVOKED),
            revoked_reason=tags.get("revoked_reason"),
        )


def _user() -> str:
    try:
        return git.user(Path.cwd()) or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def _require_finished(run: Any) -> None:
    finished = run.info.status in ("FINISHED", "FAILED") and "suite.verdict" in run.data.tags
    if not finished or run.info.lifecycle_stage != "active":
        raise UsageError(f"Run {run.info.run_id} cannot be a baseline: it was killed or deleted, or is incomplete.")


def promotable(store: Store, run: Any) -> Record:
    """The run's record, or an error that says why it can never be a baseline."""
    _require_finished(run)
    with store.record(run) as record:
        if record and not (objection := outcome.objection(record)):
            return record
    why = objection if record else "it has no record of any training."
    raise UsageError(f"Run {run.info.run_id} cannot be a baseline: {why}")


def supported_cases(store: Store, run_id: str) -> list[Any]:
    """A case's run, or the supported cases of a sweep that ran to its end."""
    _require_finished(store.run(run_id))
    runs = [run for run in store.cases(run_id) if run.data.tags.get("suite.verdict") != "unsupported"]
    if not runs:
        raise UsageError(f"Run {run_id} cannot be a baseline: it has no supported case.")
    return runs


def promote(store: Store, run_id: str, reason: str) -> list[Promotion]:
    """If one case of a sweep cannot be promoted, none is."""
    _check_reason(reason)
    runs = supported_cases(store, run_id)
    for run in runs:
        promotable(store, run)  # read twice, since a large sweep's records need not fit in memory together
    return [register(store, run, promotable(store, run), reason) for run in runs]


def _check_reason(reason: str) -> None:
    if not 0 < len(reason.strip()) <= LONGEST_REASON:
        raise UsageError(f"--reason must say why, in at most {LONGEST_REASON} characters.")


def register(store: Store, run: Any, record: Record, reason: str) -> Promotion:
    name, run_id = PREFIX + baseline_files.name(record.settings), run.info.run_id
    try:
        store.client.create_registered_model(name, description=json.dumps(record.settings)[:5000])
    except Exception as error:
        if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
            raise
    waived = run.data.tags.get("suite.failed", "")
    tags = {"by": _user(), "commit": record.case.tree.commit, "hardware": record.hardware, "waived": waived}
    filled, source = {key: value for key, value in tags.items() if value}, f"runs:/{run_id}/record.json"
    promotion = Promotion.of(store.client.create_model_version(name, source, run_id, filled, description=reason))
    marks.refresh(store, name)
    return promotion


def revoke(store: Store, run_id: str, reason: str) -> list[Promotion]:
    _check_reason(reason)
    found = [each for run in store.cases(run_id) for each in marks.versions(store, f"run_id = '{run.info.run_id}'")]
    live = [version for version in found if marks.REVOKED not in version.tags]
    if not live:
        raise UsageError(f"Run {run_id} is not a baseline.")
    for version in live:
        for key, value in ("revoked_reason", reason), (marks.REVOKED, _user()):
            store.client.set_model_version_tag(version.name, version.version, key, value)
    for name in {version.name for version in live}:
        marks.refresh(store, name)
    return [Promotion.of(version) for version in live if marks.RESTORES not in version.tags]


def _versions(store: Store, condition: str) -> Iterator[Promotion]:
    """Newest first within each case."""
    return (Promotion.of(each) for each in marks.versions(store, condition) if marks.RESTORES not in each.tags)


def everything(store: Store) -> list[Promotion]:
    return list(_versions(store, f"name LIKE '{PREFIX}%'"))


def current(found: list[Promotion]) -> list[Promotion]:
    """Each case's newest live promotion; on GPU, one for each model of device."""
    live = [each for each in reversed(found) if not each.revoked_by]
    return list({(each.name, "-gpu-" in each.name and each.hardware): each for each in live}.values())[::-1]


def known_settings(store: Store) -> Iterator[tuple[str, dict[str, Any]]]:
    for model in store.client.search_registered_models(f"name LIKE '{PREFIX}%'", max_results=1000):
        try:
            settings = json.loads(model.description or "")
        except ValueError:  # cut short, or edited in MLflow's pages
            continue
        if isinstance(settings, dict):
            yield f"the promoted {model.name.removeprefix(PREFIX)}", settings


def load(store: Store, promotion: Promotion) -> Baseline | None:
    """None if the run has been deleted."""
    run_id = promotion.run_id
    run = store.find(run_id)
    if run is None or run.info.lifecycle_stage != "active":
        return None
    origin = Origin("run", f"run {run_id[:8]}", promotion.commit, run_id, promotion.reason, promotion.by)
    origin = replace(origin, started=run.info.start_time / 1000)
    with store.record(run) as record:
        if record is None:
            raise UsageError(f"Baseline run {run_id} has lost its record. Revoke it, or restore its artifacts.")
        return baselines.baseline(record, origin, promotion.waived)


def choose(store: Store, settings: dict[str, Any], hardware: str, repository: str) -> Baseline | None:
    """The promoted run nearest to the merge base among its ancestors, else the newest."""
    promotions = _versions(store, f"name = '{PREFIX}{baseline_files.name(settings)}'")
    live = (each for each in itertools.islice(promotions, MOST_CONSIDERED) if not each.revoked_by)
    candidates = list(itertools.islice(live, PAGE))
    if not candidates:
        return None
    ancestry = {commit: n for n, commit in enumerate(git.ancestry(repository, git.merge_base(repository)))}
    if ancestry and not any(each.commit in ancestry for each in candidates):
        candidates += live

    def remoteness(each: Promotion) -> tuple[bool, int]:
        other_gpu = settings["device"] == "gpu" and each.hardware != hardware
        return other_gpu, ancestry.get(each.commit or "", len(ancestry))

    for promotion in sorted(candidates, key=remoteness):
        if baseline := load(store, promotion):
            note = "" if promotion.commit in ancestry else NO_ANCESTOR
            return replace(baseline, origin=replace(baseline.origin, note=note))
    return None
