"""Opening a store, and reading runs back from it."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from suite.errors import UsageError
from suite.schema import storage
from suite.schema.record import Record
from suite.schema.results import CaseFolder
from suite.store import location, schema
from suite.store.schema import BESIDE_DATABASE
from suite.vcs import git

EXPERIMENT = "paddle-regression-suite"
FOR_TRAINING = {
    "mlflow.experimentKind": "custom_model_development",
    "mlflow.note.content": "To see the runs, choose Model training at the top left.",
}
"""MLflow's pages open on traces, of which there are none. Older ones heed the first tag."""
PARENT = "mlflow.parentRunId"
NUMBER = "suite.number"
"""A case's place in its sweep, which under a parallel launcher is not the order in which cases start."""
DATABASE = re.compile(r"(sqlite|postgresql|mysql)\b")
PAGE = 1000


class Store:
    def __init__(self, uri: str, workdir: Path) -> None:
        for name in "mlflow", "alembic", "urllib3":
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.uri, self._database = uri, location.database(uri)
        home = self._database.parent if self._database else workdir / "mlruns"
        artifacts = (home.resolve() / "artifacts").as_uri() if DATABASE.match(uri) else None  # a server chooses its own
        with self._first_use():
            if self._database:
                schema.upgrade(self._database, default=self._database == location.default(workdir))
                git.ignore(home, [f"{self._database.name}*", "artifacts"])
            elif artifacts:
                with contextlib.suppress(OSError):
                    home.mkdir(exist_ok=True)
                git.ignore(home, ["artifacts"])
            self.client = MlflowClient(uri, registry_uri=uri)
            self.experiment = self._experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME") or EXPERIMENT, artifacts)

    def _first_use(self) -> contextlib.AbstractContextManager[Any]:
        """MLflow retries a database for minutes, and two processes that create one SQLite file both fail."""
        if self._database:
            self._database.parent.mkdir(parents=True, exist_ok=True)
        if DATABASE.match(self.uri):
            patience = {"timeout": 30} if self._database else {"connect_timeout": 10}
            engine = sqlalchemy.create_engine(self.uri, connect_args=patience, poolclass=sqlalchemy.NullPool)
            with engine.connect() as connection:
                sqlalchemy.inspect(connection).has_table("runs")
        writable = self._database and os.access(self._database.parent, os.W_OK)  # a read-only store can still be read
        return FileLock(f"{self._database}.lock") if writable else contextlib.nullcontext()

    def _experiment(self, name: str, artifacts: str | None) -> str:
        experiment = self.client.get_experiment_by_name(name)
        if experiment is None:
            tags = FOR_TRAINING | ({BESIDE_DATABASE: "true"} if self._database else {})
            try:
                return self.client.create_experiment(name, artifacts, tags)
            except MlflowException:
                if (experiment := self.client.get_experiment_by_name(name)) is None:  # else another command won
                    raise
        movable = self._database and BESIDE_DATABASE in experiment.tags
        if movable and artifacts and experiment.artifact_location != artifacts:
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

    def find(self, run_id: str | None) -> Any:
        """None if the store answers that it has no such run. A baseline file may name a run of another store."""
        try:
            return self.client.get_run(run_id) if run_id and re.fullmatch(r"[0-9A-Za-z]{1,64}", run_id) else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def run(self, run_id: str) -> Any:
        if run := self.find(run_id):
            return run
        raise UsageError(f"There is no run {run_id} in {location.redacted(self.uri)}.")

    def cases(self, run_id: str) -> list[Any]:
        """A case's run, or the case runs of a sweep's."""
        run = self.run(run_id)
        if run.data.tags.get("suite.kind") != "sweep":
            return [run]
        oldest_first = list(self.search(f"tags.`{PARENT}` = '{run.info.run_id}'"))[::-1]
        return sorted(oldest_first, key=lambda case: case.data.tags.get(NUMBER, ""))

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
            if artifact.path.removesuffix(storage.GZIP) in names:
                self.client.download_artifacts(run.info.run_id, artifact.path, str(folder))
        return CaseFolder(folder, run.info.run_id)

    @contextlib.contextmanager
    def record(self, run: Any) -> Iterator[Record | None]:
        """To be judged within the block, so that a damaged one is refused by its run's name."""
        with tempfile.TemporaryDirectory(prefix="suite-") as temporary:
            folder = self.download(run, Path(temporary))
            with folder.judging():
                yield folder.record()

    def recent_step_times(self, key: str, hardware: str) -> list[float]:
        """Of passing runs that were timed."""
        runs = self.search(f"tags.`suite.key` = '{key}' and tags.`suite.verdict` = 'pass'", most=40)
        same = [run.data.metrics for run in runs if run.data.tags.get("suite.hardware") == hardware]
        return [metrics["timed_step_time"] for metrics in same if "timed_step_time" in metrics][:20]
