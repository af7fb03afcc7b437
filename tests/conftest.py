import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import REPOSITORY, Project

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


@pytest.fixture(scope="module")
def with_example(new_project, request):
    """A project that holds one of the examples, and the `files` beside the test."""

    def make(example):
        project = new_project()
        for folder in filter(Path.is_dir, [REPOSITORY / "examples" / example, request.path.with_name("files")]):
            shutil.copytree(folder, project.path, dirs_exist_ok=True)
        return project

    return make
