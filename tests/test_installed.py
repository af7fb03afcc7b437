"""The suite as users get it: installed in a clean environment, and run far from this checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from suite.cli.main import COMMANDS
from tests.store.servers import require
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


def oldest_python():
    """One that runs: a version manager's stand-in may be on PATH for a version that it has not been told to use."""
    found = [path for folder in os.get_exec_path() if (path := shutil.which("python3.10", path=folder))]
    working = (path for path in found if subprocess.run([path, "-V"], capture_output=True).returncode == 0)
    return require("Python 3.10", next(working, None))


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.long)])
def venv(request, source, tmp_path_factory):
    """The wheel goes under Python 3.10, which Paddle's official images have."""
    python = oldest_python() if request.param == "wheel" else sys.executable
    folder = tmp_path_factory.mktemp(request.param)
    url = source.as_uri().replace("file://", "git+file://localhost")  # pip 23 refuses a named URL with no host
    if request.param == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, source, cwd=folder)
        url = next(folder.glob("*.whl")).as_uri()
    run(python, "-m", "venv", "venv", cwd=folder)
    run(folder / "venv/bin/pip", "install", "--no-compile", f"paddle-regression-suite[cpu] @ {url}", cwd=folder)
    yield folder / "venv"
    shutil.rmtree(folder)  # over a gigabyte, and pytest keeps its last three runs


def test_every_file_is_shipped_under_one_name(venv, source):
    (site,) = venv.glob("lib/python*/site-packages")
    tracked = [Path(name) for name in run("git", "ls-files", *SHIPPED, cwd=source).splitlines()]
    assert [path for path in tracked if not Path(site, SHIPPED[path.parts[0]], *path.parts[1:]).exists()] == []
    (names,) = site.glob("paddle_regression_suite-*.dist-info/top_level.txt")
    assert names.read_text().split() == ["suite"]


@pytest.mark.long
def test_the_main_job_runs(venv, tmp_path):
    suite, work = venv / "bin/suite", tmp_path / "%41 模型"
    work.mkdir()
    # The whole smoke matrix takes a minute. For Python 3.10, the long test of `make gate` runs it.
    small = ["model=mnist_cnn", "strategy=static_fleet", "steps=2"] if venv.parent.name.startswith("wheel") else []
    run(suite, "gate", "baseline.missing=record", *small, cwd=work)
    assert (work / "mlruns/mlflow.db").exists()

    run(suite, "init", cwd=work)
    run(suite, "gate", "matrix=gate", "baseline.missing=record", cwd=work)
    run(suite, "gate", "matrix=gate", "timing.enabled=false", "out=again", cwd=work)
    cases = json.loads((work / "again/verdict.json").read_text())["cases"]
    drift = [each["message"] for case in cases for each in case["findings"] if each["check"] == "drift"]
    assert len(drift) == 2
    assert all(message.startswith("identical") for message in drift)
    assert "history.svg" in run(suite, "history", cwd=work)


def test_the_virtual_device_is_built_from_what_was_installed(venv, tmp_path):
    case = "device=virtual", "strategy=sharding", "strategy.stage=3", "steps=1"
    assert "PASS" in run("env", f"XDG_CACHE_HOME={tmp_path}", venv / "bin/suite", "run", *case, cwd=tmp_path)


def test_every_command_loads(venv, tmp_path):
    imports = "; ".join(f"import suite.cli.{command}" for command in COMMANDS)
    assert run(venv / "bin/python", "-c", f"{imports}; print('loaded')", cwd=tmp_path) == "loaded\n"


@pytest.mark.long
def test_make_gate_works_under_python_3_10(source, tmp_path):
    run("git", "clone", source, "clone", cwd=tmp_path)
    try:
        assert "PASS" in run("make", "gate", f"PYTHON={oldest_python()}", cwd=tmp_path / "clone")
    finally:
        shutil.rmtree(tmp_path / "clone")
