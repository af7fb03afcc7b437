"""What tells a reader of MLflow's pages which run is a baseline. No verdict depends on these marks."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from suite.store.client import Store

SERVING = "serving"
"""The alias of a case's newest promotion that has not been revoked."""
REVOKED, RESTORES = "revoked_by", "restores_version"
NONE_SERVES = "all_revoked"
PAGE = 50
LONGEST_NAME = 250
_ROLE = re.compile(r"^(earlier |revoked )?baseline ")


def versions(store: Store, condition: str) -> Iterator[Any]:
    """Newest first within each registered model."""
    token = None
    while True:
        page = store.client.search_model_versions(condition, PAGE, ["name", "version_number DESC"], token)
        yield from page
        if not (token := page.token):
            return


def refresh(store: Store, model: str) -> None:
    """After a promotion or a revocation."""
    client, found = store.client, versions(store, f"name = '{model}'")
    recent = list(itertools.islice(found, PAGE))
    live = (each for each in itertools.chain(recent, found) if REVOKED not in each.tags)
    serving = next((each for each in live if RESTORES not in each.tags), None)
    roles = {each.run_id: "revoked baseline" if REVOKED in each.tags else "earlier baseline" for each in recent[::-1]}
    for run_id, role in (roles | ({serving.run_id: "baseline"} if serving else {})).items():
        _rename(store, store.find(run_id), role)
    if serving is None:
        client.delete_registered_model_alias(model, SERVING)
        client.set_registered_model_tag(model, NONE_SERVES, "true")
        return
    latest = recent[0]
    if REVOKED in latest.tags:  # MLflow shows the highest number as the latest, so the one that serves gets it
        tags = serving.tags | {RESTORES: str(serving.version)}
        latest = client.create_model_version(
            model, serving.source, serving.run_id, tags, description=serving.description
        )
    client.set_registered_model_alias(model, SERVING, latest.version)
    if len(recent) > 1:
        client.delete_registered_model_tag(model, NONE_SERVES)


def name(run_id: str, words: str) -> str:
    """MLflow's tables show only a name's first 15 letters or so. The start of the ID tells any two apart."""
    return f"{run_id[:4]} {words}"[:LONGEST_NAME]


def name_as_baseline(store: Store, run: Any) -> None:
    """For one that release 1 promoted."""
    if not _ROLE.match(_words(run)):
        _rename(store, run, "baseline")


def _rename(store: Store, run: Any, role: str) -> None:
    """A run's name is all that a chart's legend shows of it."""
    if run and run.info.lifecycle_stage == "active":
        renamed = name(run.info.run_id, f"{role} {_ROLE.sub('', _words(run))}")
        if renamed != run.info.run_name:
            store.client.update_run(run.info.run_id, name=renamed)


def _words(run: Any) -> str:
    return (run.info.run_name or "").removeprefix(name(run.info.run_id, ""))
