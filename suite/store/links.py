"""Addresses of MLflow's pages."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

from suite.store import location

if TYPE_CHECKING:
    from suite.schema.record import Record
    from suite.store.client import Store

FOR_TRAINING = "workflowType=machine_learning"
"""Without it the pages open on traces, and the experiment looks empty."""
PORT = "suite.ui_port"
MOST_CURVES = 8


def note_port(store: Store, port: int) -> None:
    """Later reports link to the port that `suite ui` last served on."""
    with store.if_permitted():
        store.client.set_experiment_tag(store.experiment, PORT, str(port))


def root(store: Store) -> str:
    """The store's own server, or that of `suite ui`. What the other functions return follows it."""
    port = "" if store.uri.startswith("http") else store.client.get_experiment(store.experiment).tags.get(PORT, "")
    return f"http://127.0.0.1:{port}/" if port.isdecimal() else f"{location.ui(store.uri)}/"


def runs(experiment: str) -> str:
    return f"#/experiments/{experiment}/runs?{FOR_TRAINING}"


def run(experiment: str, run_id: str, tab: str = "") -> str:
    return f"#/experiments/{experiment}/runs/{run_id}{tab}?{FOR_TRAINING}"


def case(store: Store, run_id: str, record: Record | None, theirs: Any) -> str:
    """To each rank's loss curve beside those of the run `theirs`, else to the run's page."""
    losses = [f"rank{rank}/loss" for rank in record.trace.losses][:MOST_CURVES] if record else []
    if not (losses and theirs) or theirs.info.run_id == run_id:
        return run(store.experiment, run_id)
    chosen = {
        "runs": [theirs.info.run_id, run_id],  # in this order, since a long legend shows only its first entries
        "experiments": sorted({store.experiment, theirs.info.experiment_id}),
        "metric": losses[0],
        "plot_metric_keys": losses,
    }
    query = urlencode({name: json.dumps(value, separators=(",", ":")) for name, value in chosen.items()})
    return f"#/metric?{query}&x_axis=step&show_point=true&{FOR_TRAINING}"  # the page for comparing runs has no curves
