"""Opening a store, and reading runs back from it."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import sqlalchemy
from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException

from suite.errors import UsageError
from suite.schema import storage
from suite.schema.baseline import Baseline
from suite.schema.record import Record
from suite.schema.results import CaseFolder
from suite.store import location, sqlite
from suite.vcs import git
from suite.vcs.repository import Provenance, Repository

EXPERIMENT = "paddle-regression-suite"
FOR_TRAINING = {
    "mlflow.experimentKind": "custom_model_development",
    "mlflow.note.content": "To see the runs, choose Model training at the top left.",
}
"""MLflow's pages open on traces, of which there are none. Older ones heed the first tag."""
PARENT = "mlflow.parentRunId"
NUMBER = "suite.number"
"""A case's place in its sweep, which under a parallel launcher is not the order in which cases start."""
CURVES = "suite.baseline_curves"
"""On a case whose baseline has no run in the store: the run that stands in for it in charts."""
DATABASE = re.compile(r"(sqlite|postgresql|mysql)\b")
PAGE = 1000


class Store:
    def __init__(self, uri: str, workdir: Path) -> None:
        for name in "mlflow", "alembic", "urllib3":
            logging.getLogger(name).setLevel(logging.CRITICAL)
        self.uri, self._workdir, self._database = uri, workdir, location.database(uri)
        home = self._database.parent if self._database else workdir / "mlruns"
        artifacts = (home.resolve() / "artifacts").as_uri() if DATABASE.match(uri) else None  # a server chooses its own
        with self._first_use():
            if self._database:
                sqlite.prepare(self._database, default=self._database == location.default(workdir))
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
            tags = FOR_TRAINING | ({sqlite.BESIDE_DATABASE: "true"} if self._database else {})
            try:
                return self.client.create_experiment(name, artifacts, tags)
            except MlflowException:
                if (experiment := self.client.get_experiment_by_name(name)) is None:  # else another command won
                    raise
        moved = sqlite.BESIDE_DATABASE in experiment.tags and experiment.artifact_location != artifacts
        if self._database and artifacts and moved:
            sqlite.relocate(self._database, experiment.experiment_id, artifacts)
        return experiment.experiment_id

    def find(self, run_id: str | None) -> Any:
        """None if the store answers that it has no such run. A baseline file may name a run of another store."""
        try:
            return self.client.get_run(run_id) if run_id and re.fullmatch(r"[0-9A-Za-z]{1,64}", run_id) else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        return None

    def active(self, run_id: str | None) -> Any:
        """None for a deleted run too."""
        run = self.find(run_id)
        return run if run and run.info.lifecycle_stage == "active" else None

    def tag(self, run_id: str, tags: dict[str, str]) -> None:
        self.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in tags.items() if value])

    def log(self, run_id: str, points: list[tuple[str, float, int, int]]) -> None:
        """Many metrics, as name, value, milliseconds and step. MLflow itself notes each name's latest."""
        latest = {point[0]: point for point in points}
        plain = [point for point in points if math.isfinite(point[1]) and point is not latest[point[0]]]
        if self._database and sqlite.add_metrics(self._database, run_id, plain):
            points = [point for point in points if not math.isfinite(point[1]) or point is latest[point[0]]]
        for start in range(0, len(points), PAGE):
            self.client.log_batch(run_id, [Metric(*point) for point in points[start : start + PAGE]])

    def if_permitted(self) -> contextlib.AbstractContextManager[None]:
        """For what only helps a reader. A read-only store, or a registry that this user may only read, still serves."""
        return contextlib.suppress(MlflowException)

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

    def curves(self, run_id: str, baseline: Baseline | None) -> Any:
        """The run that holds the loss curves of a case's baseline, if there is one."""
        return baseline and (self.active(baseline.origin.run_id) or self.active(self.run(run_id).data.tags.get(CURVES)))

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

    def repository(self, folder: str | None = None) -> Repository:
        """By default, the one in which the command was given."""
        return Repository.at(Path(folder or self._workdir), self._database)

    def provenance(self, run: Any, record: Record) -> Provenance:
        tree, tagged = record.case.tree, Provenance.read(run.data.tags, "suite.")
        return replace(tagged, commit=tree.commit or "", remote=tree.remote, folder=tree.root, dirty=tree.dirty)

    def repository_of(self, run: Any, record: Record) -> Repository:
        """A checkout of the run's repository, or if none is at hand, what the run itself says of it."""
        made = self.provenance(run, record)
        checkouts = (self.repository(folder) for folder in (None, made.folder))
        return next((each for each in checkouts if each.owns(made)), Repository(Path(made.folder), made.remote))

    def runs_of(self, repository: Repository, condition: str, most: int) -> Iterator[Any]:
        """The repository's, among the newest `most`."""
        return (
            run for run in self.search(condition, most) if repository.owns(Provenance.read(run.data.tags, "suite."))
        )

    def recent_step_times(self, record: Record) -> tuple[list[float], list[float]]:
        """Of passing runs of its case, on its hardware: those of timed launches, and those of verified ones."""
        passing = f"tags.`suite.key` = '{record.key}' and tags.`suite.verdict` = 'pass'"
        runs = self.runs_of(self.repository(record.case.tree.workdir), passing, most=200)
        same = [run.data.metrics for run in runs if run.data.tags.get("suite.hardware") == record.hardware]
        timed, verified = (
            [each[name] for each in same if each.get(name)][:20] for name in ("timed_step_time", "median_step_time")
        )
        return timed, verified
