"""Promotions as MLflow's registry holds them, and the marks that show a reader which one serves.

A registered model stands for a case's settings, and a version for a promotion. The registry is indexed by name, so
choosing a baseline takes no longer among many runs than among few. No verdict depends on a mark.

A version's tags are `by`, `reason`, `commit`, `remote`, `folder`, `hardware` and `waived`, and later `revoked_by` and
`revoked_reason`. Revoking adds a version tagged `restores_version`, or tags the model `all_revoked`. After a merge or a
deletion, the next run of the case, or `suite baseline list`, moves the marks.
"""

from __future__ import annotations

import contextlib
import functools
import heapq
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import TYPE_CHECKING, Any

from suite.errors import UsageError
from suite.redaction import concealed
from suite.report import description
from suite.schema.case import fingerprint
from suite.store import baseline_files
from suite.vcs.repository import Provenance, Repository

if TYPE_CHECKING:
    from suite.store.client import Store

PREFIX = "baseline-"
SERVING = "serving"
"""The alias of the promotion that the default branch is compared with."""
REVOKED, RESTORES, NONE_SERVES = "revoked_by", "restores_version", "all_revoked"
PAGE = 50


@dataclass(frozen=True)
class Promotion:
    case: str
    model: str
    version: str
    run_id: str
    provenance: Provenance
    hardware: str
    by: str
    reason: str
    at: str
    waived: tuple[str, ...]
    revoked_by: str | None
    revoked_reason: str | None

    @classmethod
    def of(cls, store: Store, version: Any) -> Promotion:
        tags = version.tags
        return cls(
            case=case_of(store, version.name),
            model=version.name,
            version=str(version.version),
            run_id=version.run_id,
            provenance=Provenance.read(tags),
            hardware=tags.get("hardware", ""),
            by=tags.get("by", ""),
            reason=tags.get("reason") or version.description or "",
            at=datetime.fromtimestamp(version.creation_timestamp / 1000, timezone.utc).strftime("%Y-%m-%d %H:%M"),
            waived=tuple(tags.get("waived", "").split()),
            revoked_by=tags.get(REVOKED),
            revoked_reason=tags.get("revoked_reason"),
        )


def case_of(store: Store, model: str) -> str:
    """As its baseline file is named. Where repositories have a case in common, the later ones' models add a suffix."""
    return _named_after_secrets(store).get(model) or model.removeprefix(PREFIX).partition("+")[0]


def described(store: Store) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each registered model, with the settings that it stands for."""
    token = None
    while True:
        page = store.client.search_registered_models(f"name LIKE '{PREFIX}%'", 1000, page_token=token)
        for model in page:
            with contextlib.suppress(ValueError):  # cut short, or edited in MLflow's pages
                if isinstance(settings := json.loads(model.description or ""), dict) and "model.name" in settings:
                    yield model, settings
        if not (token := page.token):
            return


@functools.lru_cache(1)
def _named_after_secrets(store: Store) -> dict[str, str]:
    """Before format 4 the settings, and so a model's name, depended on a script's tokens. Each such model's case."""
    today = ((model.name, settings, concealed(settings)) for model, settings in described(store))
    return {name: baseline_files.name(masked) for name, settings, masked in today if masked != settings}


def versions(store: Store, condition: str) -> Iterator[Any]:
    """Newest first."""
    token, order = None, ["creation_timestamp DESC", "version_number DESC"]
    while True:
        page = store.client.search_model_versions(condition, PAGE, order, token)
        yield from page
        if not (token := page.token):
            return


def promotions(store: Store, case: str = "") -> Iterator[Promotion]:
    """Every repository's, newest first."""
    older = [f"name = '{model}'" for model, its in _named_after_secrets(store).items() if its == case]
    found = [versions(store, condition) for condition in [f"name LIKE '{PREFIX}{case}%'", *older]]
    merged = heapq.merge(*found, key=lambda each: -each.creation_timestamp)
    return (Promotion.of(store, each) for each in merged if RESTORES not in each.tags)


def owned(store: Store, repository: Repository, promotion: Promotion) -> bool:
    """A promotion without a folder or a remote is given what is found out here, which a shallow clone cannot find."""
    known, learnt = promotion.provenance, {}
    if not known.folder and not repository.owns(known) and (run := store.find(promotion.run_id)):
        with contextlib.suppress(UsageError), store.record(run) as record:
            learnt["folder"] = record.case.tree.root if record else ""
    known = replace(known, folder=learnt.get("folder", known.folder))
    if not known.remote and repository.remote and known.commit in repository.commits:
        learnt["remote"] = repository.remote
    with store.if_permitted():
        for key in filter(learnt.get, learnt):
            store.client.set_model_version_tag(promotion.model, promotion.version, key, learnt[key])
    return repository.owns(known)


def add(store: Store, repository: Repository, settings: dict[str, Any], run_id: str, tags: dict[str, str]) -> Promotion:
    case = baseline_files.name(settings)
    model, remote = PREFIX + case, tags.get("remote", "")
    others = (each for each in itertools.islice(promotions(store, case), PAGE) if each.model == PREFIX + case)
    if any(each.provenance.remote not in ("", remote) or not owned(store, repository, each) for each in others):
        model += f"+{fingerprint(remote or tags['folder'])[:8]}"  # a model has one `serving`, and each needs its own
    try:
        store.client.create_registered_model(model, description=f"    {json.dumps(settings)}"[:5000])  # not Markdown
    except Exception as error:
        if getattr(error, "error_code", None) != "RESOURCE_ALREADY_EXISTS":
            raise
    source, shown = f"runs:/{run_id}/record.json", description.text(tags["reason"])
    filled = {key: value for key, value in tags.items() if value}
    return Promotion.of(store, store.client.create_model_version(model, source, run_id, filled, description=shown))


def mark(store: Store, roles: dict[Promotion, str]) -> None:
    """`roles` are those of one repository's promotions of one case, newest first."""
    current = [each for each, role in roles.items() if role == "current"]
    serving, shown = next(iter(current), None), {each.run_id: each for each in [*[*roles][:PAGE][::-1], *current]}
    for each in shown.values():
        _mark_run(store, each, "baseline" if roles[each] == "current" else f"{roles[each]} baseline")
    for name in {each.model for each in roles}:
        model = store.client.get_registered_model(name)
        if serving and serving.model == name:
            store.client.set_registered_model_alias(name, SERVING, _shown_version(store, serving))
            if NONE_SERVES in model.tags:
                store.client.delete_registered_model_tag(name, NONE_SERVES)
        elif SERVING in model.aliases:
            marked = store.client.get_model_version_by_alias(name, SERVING)
            if marked.run_id in shown:  # else it is another repository's
                store.client.delete_registered_model_alias(name, SERVING)
        if all(REVOKED in each.tags for each in versions(store, f"name = '{name}'")):
            store.client.set_registered_model_tag(name, NONE_SERVES, "true")


def _shown_version(store: Store, serving: Promotion) -> str:
    """MLflow shows the highest number as the latest. If that one is revoked, the one that serves is listed again."""
    latest = next(versions(store, f"name = '{serving.model}'"))
    if REVOKED in latest.tags:
        old = store.client.get_model_version(serving.model, serving.version)
        tags = old.tags | {RESTORES: serving.version}
        latest = store.client.create_model_version(old.name, old.source, old.run_id, tags, description=old.description)
    return latest.version if latest.tags.get(RESTORES) == serving.version else serving.version


def _mark_run(store: Store, promotion: Promotion, role: str) -> None:
    """In its name too, which is all that a chart's legend shows of it."""
    if run := store.active(promotion.run_id):
        said = f"Promoted by {promotion.by} on {promotion.at} UTC: {promotion.reason}"
        if promotion.revoked_by:
            said = f"Revoked by {promotion.revoked_by}: {promotion.revoked_reason}. {said}"
        _, words = description.parts(run)
        tags = {
            description.NAME: description.name(promotion.run_id, words, role),
            description.TAG: description.promoted(run.data.tags.get(description.TAG, ""), role, said),
        }
        if not tags.items() <= run.data.tags.items():
            store.tag(promotion.run_id, tags)
