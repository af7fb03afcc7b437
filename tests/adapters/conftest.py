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
