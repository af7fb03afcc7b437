"""Keeping the suite's own SQLite store usable: when it is new, when MLflow is upgraded, and when it has moved."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import mlflow

from suite import cache

BESIDE_DATABASE = "suite.artifacts_beside_database"
"""A tag on each experiment that the suite made in a SQLite store."""


def prepare(database: Path, default: bool) -> None:
    """A store that is not in the default place is the suite's own only if the suite made all its experiments."""
    if not os.access(database.parent, os.W_OK):
        return
    with _connect(database) as store, _empty() as empty:
        revision = _revision(store)
        if store.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            empty.backup(store)
        elif revision and revision != _revision(empty) and (default or _only_ours(store)):
            with _upgraded(store) as upgraded, _connect(Path(f"{database}.{revision}.backup")) as backup:
                store.backup(backup)
                upgraded.backup(store)


def relocate(database: Path, experiment: str, artifacts: str) -> None:
    """Artifact locations are absolute, and MLflow has no call that changes them after a store has moved."""
    with _connect(database) as store, store:
        values = artifacts, experiment
        store.execute("UPDATE experiments SET artifact_location = ? WHERE experiment_id = ?", values)
        store.execute(
            "UPDATE runs SET artifact_uri = ? || '/' || run_uuid || '/artifacts' WHERE experiment_id = ?", values
        )


def add_metrics(database: Path, run_id: str, points: list[tuple[str, float, int, int]]) -> bool:
    """MLflow takes a millisecond over the metrics of one step, which a small model would feel. False if it must."""
    insert = "INSERT INTO metrics (key, value, timestamp, step, run_uuid, is_nan) VALUES (?, ?, ?, ?, ?, 0)"
    try:
        with _connect(database) as store, store:
            store.executemany(insert, [(*point, run_id) for point in points])
    except sqlite3.Error:  # the table has changed, or holds some of them
        return False
    return True


@contextlib.contextmanager
def _empty() -> Iterator[sqlite3.Connection]:
    """A new store of the installed MLflow. It is kept in the cache, since MLflow takes seconds to make one."""
    kept = cache.folder("stores") / f"empty-{mlflow.__version__}.db"
    with _connect(":memory:") as empty:
        with contextlib.suppress(sqlite3.Error), _connect(f"{kept.as_uri()}?immutable=1") as file:
            file.backup(empty)
        if not _revision(empty):
            with _upgraded(empty) as made:
                made.backup(empty)
            with contextlib.suppress(OSError, sqlite3.Error):
                kept.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
                    with _connect(Path(folder, kept.name)) as file:
                        empty.backup(file)
                    Path(folder, kept.name).replace(kept)
        yield empty


@contextlib.contextmanager
def _upgraded(store: sqlite3.Connection) -> Iterator[sqlite3.Connection]:
    """A duplicate with the installed MLflow's schema. Its migrations are not transactions, and may fail half way."""
    with tempfile.TemporaryDirectory(prefix="suite-") as folder, _connect(Path(folder, "store.db")) as duplicate:
        store.backup(duplicate)
        command = [sys.executable, "-m", "mlflow", "db", "upgrade", "sqlite:///store.db"]
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise ValueError(
                f"MLflow {mlflow.__version__} could not upgrade it, and it was left as it was. A newer one may have "
                f"written it. Upgrade MLflow, or move the store aside to start a new one. ({cause})"
            )
        yield duplicate


def _revision(store: sqlite3.Connection) -> str | None:
    versioned = store.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone()
    return store.execute("SELECT max(version_num) FROM alembic_version").fetchone()[0] if versioned else None


def _only_ours(store: sqlite3.Connection) -> bool:
    ours = set(store.execute("SELECT experiment_id FROM experiment_tags WHERE key = ?", [BESIDE_DATABASE]))
    used = "SELECT experiment_id FROM experiments WHERE experiment_id UNION SELECT experiment_id FROM runs"
    return bool(ours) and set(store.execute(used)) <= ours


def _connect(where: Path | str) -> contextlib.closing[sqlite3.Connection]:
    """To a file, or to what a URI names."""
    return contextlib.closing(sqlite3.connect(where, timeout=30, uri=isinstance(where, str)))
