"""The suite as users get it: installed in a clean environment, and run far from this checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import REPOSITORY, Project

pytestmark = pytest.mark.slow
SHIPPED = {"suite": "suite", "models": "suite/models", "conf": "suite/conf"}


def run(*command, cwd):
    """Without PYTHONPATH, through which the checkout could stand in for what the install lacks."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MLFLOW_"))}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The working tree as a repository of its own, free of stale build folders."""
    copy = Project(tmp_path_factory.mktemp("source") / "repository")
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY)
    for name in (name for name in listed.split("\0") if (REPOSITORY / name).is_file()):
        (copy.path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(REPOSITORY / name, copy.path / name)
    copy.commit("Release")
    return copy.path


@pytest.fixture(scope="module", params=["wheel", "git"])
def venv(request, source, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    url = source.as_uri().replace("file://", "git+file://localhost")  # pip 23 refuses a named URL with no host
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source, cwd=folder)
        url = next(folder.glob("*.whl")).as_uri()
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", "--no-compile", f"paddle-regression-suite[cpu] @ {url}", cwd=folder)
    yield folder / "venv"
    shutil.rmtree(folder)  # over a gigabyte, and pytest keeps its last three runs


def test_every_file_is_shipped_under_one_name(venv, source):
    (site,) = venv.glob("lib/python*/site-packages")
    tracked = [Path(name) for name in run("git", "ls-files", *SHIPPED, cwd=source).splitlines()]
    assert [path for path in tracked if not Path(site, SHIPPED[path.parts[0]], *path.parts[1:]).exists()] == []
    (names,) = site.glob("paddle_regression_suite-*.dist-info/top_level.txt")
    assert names.read_text().split() == ["suite"]


def test_the_main_job_runs(venv, tmp_path):
    suite = venv / "bin/suite"
    run(suite, "gate", "baseline.missing=record", cwd=tmp_path)

    run(suite, "init", cwd=tmp_path)
    run(suite, "gate", "matrix=gate", "baseline.missing=record", cwd=tmp_path)
    run(suite, "gate", "matrix=gate", "timing.enabled=false", "out=again", cwd=tmp_path)
    cases = json.loads((tmp_path / "again/verdict.json").read_text())["cases"]
    drift = [each["message"] for case in cases for each in case["findings"] if each["check"] == "drift"]
    assert len(drift) == 2
    assert all(message.startswith("identical") for message in drift)
