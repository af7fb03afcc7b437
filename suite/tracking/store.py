"""Opening a store, and reading runs back from it."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from suite.errors import UsageError
from suite.record import Record
from suite.results import CaseFolder
from suite.tracking import location

EXPERIMENT = "paddle-regression-suite"
BESIDE_DATABASE = "suite.artifacts_beside_database"
PARENT = "mlflow.parentRunId"
PAGE = 1000


def is_missing(error: MlflowException) -> bool:
    return error.error_code == "RESOURCE_DOES_NOT_EXIST"


class Store:
    def __init__(self, uri: str) -> None:
        for name in "mlflow", "alembic", "urllib3":
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.uri, self._database = uri, location.database(uri)
        with self._first_use():
            self.client = MlflowClient(uri, registry_uri=uri)
            self.experiment: str = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT)

    def _first_use(self) -> contextlib.AbstractContextManager[Any]:
        """MLflow retries a database for minutes, and two processes that create one SQLite file both fail."""
        if self._database:
            self._database.parent.mkdir(parents=True, exist_ok=True)
        if re.match(r"(sqlite|postgresql|mysql)\b", self.uri):
            patience = {"timeout": 30} if self._database else {"connect_timeout": 10}
            engine = sqlalchemy.create_engine(self.uri, connect_args=patience, poolclass=sqlalchemy.NullPool)
            with engine.connect() as connection:
                sqlalchemy.inspect(connection).has_table("runs")
        return FileLock(f"{self._database}.lock") if self._database else contextlib.nullcontext()

    def _experiment(self, name: str) -> str:
        artifacts = self._database and (self._database.parent.resolve() / "artifacts").as_uri()
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            try:
                return self.client.create_experiment(name, artifacts, {BESIDE_DATABASE: "true"} if artifacts else None)
            except MlflowException:
                if (experiment := self.client.get_experiment_by_name(name)) is None:  # else another command won
                    raise
        if artifacts and BESIDE_DATABASE in experiment.tags and experiment.artifact_location != artifacts:
            self._relocate(experiment.experiment_id, artifacts)
        return experiment.experiment_id

    def _relocate(self, experiment: str, artifacts: str) -> None:
        """Artifact locations are absolute, and MLflow has no call that changes them after a store has moved."""
        with contextlib.closing(sqlite3.connect(str(self._database), timeout=30)) as connection, connection:
            values = artifacts, experiment
            connection.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", values)
            connection.execute(
                "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' WHERE experiment_id = ?", values
            )

    def run(self, run_id: str) -> Any:
        try:
            if re.fullmatch(r"\w{1,64}", run_id):
                return self.client.get_run(run_id)
        except MlflowException as error:
            if not is_missing(error):
                raise
        raise UsageError(f"There is no run {run_id} in {location.redacted(self.uri)}.")

    def cases(self, run_id: str) -> list[Any]:
        """A case's run, or the case runs of a sweep's."""
        run = self.run(run_id)
        if run.data.tags.get("suite.kind") != "sweep":
            return [run]
        return list(self.search(f"tags.`{PARENT}` = '{run.info.run_id}'"))[::-1]

    def search(self, condition: str, most: int = 100_000) -> Iterator[Any]:
        """Newest first."""
        token = None
        while most > 0:
            page = self.client.search_runs([self.experiment], condition, max_results=min(most, PAGE), page_token=token)
            yield from page
            token, most = page.token, most - len(page) if page.token else 0

    def download(self, run: Any, folder: Path, names: tuple[str, ...] = ("record.json",)) -> CaseFolder:
        folder.mkdir(parents=True, exist_ok=True)
        for artifact in self.client.list_artifacts(run.info.run_id):
            if artifact.path in names:
                self.client.download_artifacts(run.info.run_id, artifact.path, str(folder))
        return CaseFolder(folder)

    def record(self, run: Any) -> Record | None:
        with tempfile.TemporaryDirectory(prefix="suite-") as folder:
            return self.download(run, Path(folder)).record()

    def recent_step_times(self, key: str, hardware: str) -> list[float]:
        """Of passing runs that were timed."""
        runs = self.search(f"tags.`suite.key` = '{key}' and tags.`suite.verdict` = 'pass'", most=40)
        same = [run.data.metrics for run in runs if run.data.tags.get("suite.hardware") == hardware]
        return [metrics["timed_step_time"] for metrics in same if "timed_step_time" in metrics][:20]

    def link(self, run_id: str, baseline: str | None) -> str:
        """To the run's page, or to MLflow's comparison of it with its baseline."""
        if baseline is None:
            return f"{location.ui(self.uri)}/#/experiments/{self.experiment}/runs/{run_id}"
        runs, experiments = (
            quote(json.dumps(ids, separators=(",", ":"))) for ids in ([run_id, baseline], [self.experiment])
        )
        return f"{location.ui(self.uri)}/#/compare-runs?runs={runs}&experiments={experiments}"
