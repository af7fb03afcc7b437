import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import Project

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture(scope="session")
def new_project(tmp_path_factory, empty_store):
    """For fixtures that share one sweep among several tests."""
    return lambda: Project(tmp_path_factory.mktemp("project") / "work", empty_store)


@pytest.fixture
def project(new_project):
    return new_project()
