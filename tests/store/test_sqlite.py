"""Stores that another version of MLflow made."""

import contextlib
import shutil
import sqlite3

import pytest
import sqlalchemy
from alembic import command
from alembic.script import ScriptDirectory
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from suite.store import sqlite
from tests.store.support import in_process

NEWEST, _, _, OLDER, *_ = (
    each.revision for each in ScriptDirectory.from_config(_get_alembic_config("")).walk_revisions()
)


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        return [row[0] for row in connection.execute(statement)]


def revision(path):
    return sql(path, "SELECT version_num FROM alembic_version")[0]


@pytest.fixture(scope="module")
def old_store(tmp_path_factory):
    """Made by MLflow's own migrations, stopped short of the last three."""
    path = tmp_path_factory.mktemp("old") / "mlflow.db"
    Base.metadata.create_all(sqlalchemy.create_engine(f"sqlite:///{path}"))
    command.upgrade(_get_alembic_config(f"sqlite:///{path}"), OLDER)
    sql(path, "INSERT INTO experiments (experiment_id, name, lifecycle_stage) VALUES (7, 'earlier', 'active')")
    return path


def test_the_default_store_is_backed_up_and_upgraded(project, old_store):
    store = shutil.copy(old_store, project.path / "mlruns/mlflow.db")
    done = in_process(project, "baseline", "list")
    assert done.status == 0, done
    assert (revision(store), revision(f"{store}.{OLDER}.backup")) == (NEWEST, OLDER)
    assert project.client().get_experiment("7").name == "earlier"


@pytest.mark.slow
def test_a_store_elsewhere_is_upgraded_only_if_all_in_it_is_the_suites(tmp_path, old_store):
    store = shutil.copy(old_store, tmp_path / "shared.db")
    sqlite.prepare(store, default=False)
    assert revision(store) == OLDER
    sql(
        store, f"INSERT INTO experiment_tags (key, value, experiment_id) VALUES ('{sqlite.BESIDE_DATABASE}', 'true', 7)"
    )
    sqlite.prepare(store, default=False)
    assert revision(store) == NEWEST


@pytest.mark.slow
def test_an_upgrade_that_fails_half_way_leaves_the_store_as_it_was(tmp_path, old_store):
    store = shutil.copy(old_store, tmp_path / "mlflow.db")
    sql(store, "DROP TABLE runs")
    sql(store, "UPDATE alembic_version SET version_num = '451aebb31d03'")  # MLflow's first: its next steps were made
    before = store.read_bytes()
    with pytest.raises(ValueError, match="left as it was"):
        sqlite.prepare(store, default=True)
    assert store.read_bytes() == before


@pytest.mark.slow
def test_a_store_of_a_newer_mlflow_is_refused_with_the_remedy(project):
    sql(project.path / "mlruns/mlflow.db", "UPDATE alembic_version SET version_num = 'not_yet_made'")
    done = in_process(project, "baseline", "list")
    assert done.status == 3, done
    assert "Upgrade MLflow, or move the store aside" in done.stderr
