"""Promoting runs to baselines, taking that back, and choosing among a repository's promotions."""

from __future__ import annotations

import getpass
import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from suite.checks import baselines, outcome
from suite.errors import UsageError
from suite.redaction import concealed
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.verdict import Origin
from suite.store import baseline_files, registry
from suite.store.registry import Promotion
from suite.vcs import git
from suite.vcs.repository import Repository

if TYPE_CHECKING:
    from suite.store.client import Store

MOST_CONSIDERED = 1000
LONGEST_REASON = 2000
NO_ANCESTOR = "No promoted run is an ancestor of the merge base: the newest serves."


def _user() -> str:
    try:
        return git.user(Path.cwd()) or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


def finished(run: Any) -> bool:
    verdict = run.data.tags.get("suite.verdict")
    return verdict == "unsupported" or bool(verdict and run.info.status in ("FINISHED", "FAILED"))


def _require_finished(run: Any) -> None:
    if not finished(run) or run.info.lifecycle_stage != "active":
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
    """For the run's own repository, wherever the command is given."""
    provenance, repository = store.provenance(run, record), store.repository_of(run, record)
    tags = {"by": _user(), "reason": reason, "hardware": record.hardware} | provenance.tags()
    tags["waived"] = run.data.tags.get("suite.failed", "")
    promotion = registry.add(store, repository, record.settings, run.info.run_id, tags)
    refresh(store, repository, promotion.case)
    return promotion


def revoke(store: Store, run_id: str, reason: str) -> list[Promotion]:
    _check_reason(reason)
    found = [each for run in store.cases(run_id) for each in registry.versions(store, f"run_id = '{run.info.run_id}'")]
    live = [each for each in found if each.name.startswith(registry.PREFIX) and registry.REVOKED not in each.tags]
    if not live:
        raise UsageError(f"Run {run_id} is not a baseline.")
    revoked = [Promotion.of(store, each) for each in live if registry.RESTORES not in each.tags]
    repository = store.repository()
    if not all(registry.owned(store, repository, each) for each in revoked):
        raise UsageError(f"Run {run_id} is a baseline of another repository. Revoke it from a clone of that one.")
    for version in live:
        for key, value in ("revoked_reason", reason), (registry.REVOKED, _user()):
            store.client.set_model_version_tag(version.name, version.version, key, value)
    for case in {each.case for each in revoked}:
        refresh(store, repository, case)
    return revoked


def _ours(store: Store, repository: Repository, case: str) -> Iterator[Promotion]:
    """Newest first."""
    return (each for each in registry.promotions(store, case) if registry.owned(store, repository, each))


def by_case(store: Store, repository: Repository) -> dict[str, list[Promotion]]:
    found = sorted(_ours(store, repository, ""), key=lambda each: each.case)
    return {case: list(same) for case, same in itertools.groupby(found, lambda each: each.case)}


def _kind(promotion: Promotion) -> str:
    """On GPU, each model of device has its own baseline."""
    return promotion.hardware if "-gpu-" in promotion.case else ""


def first_of_each_kind(store: Store, ordered: list[Promotion]) -> list[Promotion]:
    """Of those that can serve."""
    first: dict[str, Promotion] = {}
    for each in ordered:
        if _kind(each) not in first and not each.revoked_by and store.active(each.run_id):
            first[_kind(each)] = each
    return list(first.values())


def _ancestry(repository: Repository, ref: str) -> dict[str, int]:
    return {commit: distance for distance, commit in enumerate(git.ancestry(repository.root, ref))}


def _nearest_first(found: list[Promotion], ancestry: dict[str, int]) -> list[Promotion]:
    return sorted(found, key=lambda each: ancestry.get(each.provenance.commit, len(ancestry)))


def roles(store: Store, repository: Repository, found: list[Promotion], ref: str) -> dict[Promotion, str]:
    """Of one case's promotions, for a branch that starts at `ref`."""
    ancestry = _ancestry(repository, ref)
    current = first_of_each_kind(store, _nearest_first(found, ancestry))

    def role(number: int, each: Promotion) -> str:
        if each.revoked_by or each in current:
            return "revoked" if each.revoked_by else "current"
        if not store.active(each.run_id):
            return "deleted"
        newer = not any(other in current for other in found[:number])
        return "unmerged" if newer and each.provenance.commit not in ancestry else "earlier"

    return {each: role(number, each) for number, each in enumerate(found)}


def refresh(store: Store, repository: Repository, case: str) -> None:
    """Bring the marks up to date. A merge or a deleted run changes which promotion serves, and tells nobody."""
    if found := list(itertools.islice(_ours(store, repository, case), MOST_CONSIDERED)):
        wanted = roles(store, repository, found, git.default_branch(repository.root))
        with store.if_permitted():
            registry.mark(store, wanted)


def known_settings(store: Store, repository: Repository) -> Iterator[tuple[str, dict[str, Any]]]:
    for model, settings in registry.described(store):
        if any(registry.owned(store, repository, Promotion.of(store, each)) for each in model.latest_versions):
            yield f"the promoted {registry.case_of(store, model.name)}", concealed(settings)


def why_none(store: Store, settings: dict[str, Any], repository: Repository) -> str:
    """If the case has a promotion that was not revoked, why it does not serve."""
    recent = itertools.islice(registry.promotions(store, baseline_files.name(settings)), registry.PAGE)
    live = [each for each in recent if not each.revoked_by]
    if deleted := [each for each in live if registry.owned(store, repository, each) and not store.active(each.run_id)]:
        return f"its baseline, run {deleted[0].run_id[:8]}, was deleted"
    if live and repository.clones and not repository.whole:
        return (
            "the case was promoted only in another repository, as far as this shallow clone can tell. "
            "If it was this one or its upstream, run: git fetch --unshallow"
        )
    return ""


def load(store: Store, promotion: Promotion) -> Baseline | None:
    """None if the run has been deleted."""
    run_id = promotion.run_id
    if (run := store.active(run_id)) is None:
        return None
    origin = Origin(
        "run", f"run {run_id[:8]}", promotion.provenance.commit or None, run_id, promotion.reason, promotion.by
    )
    origin = replace(origin, started=run.info.start_time / 1000)
    with store.record(run) as record:
        if record is None:
            raise UsageError(f"Baseline run {run_id} has lost its record. Revoke it, or restore its artifacts.")
        return baselines.baseline(record, origin, promotion.waived)


def choose(store: Store, settings: dict[str, Any], hardware: str, repository: Repository) -> Baseline | None:
    """The repository's promoted run that is nearest to the merge base among its ancestors, else its newest."""
    ours = itertools.islice(_ours(store, repository, baseline_files.name(settings)), MOST_CONSIDERED)
    live = (each for each in ours if not each.revoked_by)
    if not (candidates := list(itertools.islice(live, registry.PAGE))):
        return None
    ancestry = _ancestry(repository, git.merge_base(repository.root))
    if ancestry and not any(each.provenance.commit in ancestry for each in candidates):
        candidates += live
    deleted = ""
    for promotion in sorted(_nearest_first(candidates, ancestry), key=lambda each: _kind(each) not in ("", hardware)):
        if baseline := load(store, promotion):
            note = deleted + ("" if promotion.provenance.commit in ancestry else NO_ANCESTOR)
            return replace(baseline, origin=replace(baseline.origin, note=note.strip()))
        deleted = deleted or f"The promoted run {promotion.run_id[:8]} would have served, but it was deleted. "
    return None
