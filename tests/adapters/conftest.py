import shutil
from pathlib import Path

import pytest

from tests.support import REPOSITORY


@pytest.fixture(scope="session")
def with_example(new_project):
    """A project that holds one of the examples, and this folder's files."""

    def make(example):
        project = new_project()
        for folder in REPOSITORY / "examples" / example, Path(__file__).with_name("files"):
            shutil.copytree(folder, project.path, dirs_exist_ok=True)
        return project

    return make


@pytest.fixture(scope="session")
def sweep():
    """Runs named rows of overrides as one matrix, and gives their cases by name."""

    def run(project, rows, *overrides):
        project.write("suite_conf/matrix/rows.yaml", "cases:\n" + "".join(f"  - {row}\n" for row in rows.values()))
        done = project.suite("run", "matrix=rows", "timeout=60", *overrides)
        assert done.status in (0, 1, 3), done
        return dict(zip(rows, done.cases, strict=True))

    return run
