import shutil
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def with_scripts(new_project):
    def make():
        project = new_project()
        shutil.copytree(Path(__file__).with_name("files"), project.path, dirs_exist_ok=True)
        return project

    return make


@pytest.fixture(scope="session")
def swept(with_scripts):
    """Runs one file once for each string of words. After a `|` come further overrides."""

    def run(file, variants, *overrides):
        rows = {each: 'model.args="{}" {}'.format(*map(str.strip, each.partition("|")[::2])) for each in variants}
        fixed = "model=script", f"model.file={file}", "steps=3", "timing.enabled=false"
        return with_scripts().matrix(rows, *fixed, *overrides)

    return run
