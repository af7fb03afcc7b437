"""Giving the suite's own SQLite store the schema of the installed MLflow, which refuses an older one."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import tempfile
import uuid
from pathlib import Path

import mlflow.db
from alembic.script import ScriptDirectory

from suite import cache
from suite.store import location

MIGRATIONS = Path(mlflow.__file__).parent / "store" / "db_migrations"
BESIDE_DATABASE = "suite.artifacts_beside_database"
"""A tag on each experiment that the suite made in a SQLite store."""


def upgrade(database: Path, default: bool) -> None:
    """A store that is not in the default place is the suite's own only if the suite made all its experiments."""
    with _connect(database) as store:
        versioned = store.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'").fetchone()
        row = store.execute("SELECT version_num FROM alembic_version").fetchone() if versioned else None
        if store.execute("SELECT 1 FROM sqlite_master").fetchone() is None:
            _create(store)
            return
        if row and row[0] == _kept_revision():  # listing MLflow's revisions runs each of their files
            return
        newest, *older = (each.revision for each in ScriptDirectory(str(MIGRATIONS)).walk_revisions())
        if row is None or row[0] == newest:
            return
        if row[0] not in older:
            raise ValueError(
                f"a newer MLflow than this one, {mlflow.__version__}, has upgraded it. "
                "Upgrade MLflow, or move the store aside to start a new one."
            )
        if (default or _only_ours(store)) and os.access(database.parent, os.W_OK):
            _migrate(store, database.with_name(f"{database.name}.{row[0]}.backup"))


def _kept() -> Path:
    return cache.folder("stores") / f"empty-{mlflow.__version__}.db"


def _kept_revision() -> str | None:
    with contextlib.suppress(sqlite3.Error), _connect(f"{_kept().as_uri()}?immutable=1") as empty:
        row = empty.execute("SELECT version_num FROM alembic_version").fetchone()
        return row[0] if row else None
    return None


def _create(store: sqlite3.Connection) -> None:
    """From an empty store that is kept in the cache, since MLflow takes seconds to make one."""
    kept = _kept()
    if _kept_revision():
        with contextlib.suppress(sqlite3.Error), _connect(f"{kept.as_uri()}?immutable=1") as empty:
            empty.backup(store)
            return
    # In memory: on disk each of MLflow's many statements would wait, and a kill would leave half a store.
    with _connect(name := f"file:{uuid.uuid4().hex}?mode=memory&cache=shared") as made:
        mlflow.db.upgrade.callback(f"sqlite:///{name}&uri=true")
        made.backup(store)
        with contextlib.suppress(OSError, sqlite3.Error):
            kept.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=kept.parent) as folder:
                with _connect(Path(folder, kept.name)) as copy:
                    made.backup(copy)
                Path(folder, kept.name).replace(kept)


def _only_ours(store: sqlite3.Connection) -> bool:
    ours = {
        row[0] for row in store.execute("SELECT experiment_id FROM experiment_tags WHERE key = ?", [BESIDE_DATABASE])
    }
    used = store.execute(
        "SELECT experiment_id FROM experiments WHERE experiment_id UNION SELECT experiment_id FROM runs"
    )
    return bool(ours) and {row[0] for row in used} <= ours


def _migrate(store: sqlite3.Connection, backup: Path) -> None:
    """MLflow's migrations are not transactions. So they run on a copy, which then replaces the store in one."""
    with _connect(backup) as kept:
        store.backup(kept)
    with tempfile.TemporaryDirectory(prefix="suite-") as folder, _connect(Path(folder, backup.name)) as copy:
        store.backup(copy)
        try:
            mlflow.db.upgrade.callback(location.sqlite(Path(folder, backup.name)))
        except Exception as error:
            raise ValueError(f"MLflow could not upgrade it, and it was left as it was: {error}") from None
        copy.backup(store)


def _connect(where: Path | str) -> contextlib.closing[sqlite3.Connection]:
    """To a file, or to what a URI names."""
    return contextlib.closing(sqlite3.connect(where, timeout=30, uri=isinstance(where, str)))
