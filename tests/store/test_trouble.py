"""Stores that are out of reach, read-only, or met by several commands at once."""

import os
import shutil
import socket
import subprocess
import time

import pytest

from tests.store.support import TINY, check, free_port, holds, in_process
from tests.support import SUITE, Done, Project, finding

PASSWORD = "hunter2-sesame"


def run_against(project, uri, *overrides):
    """Thirty seconds is the promise on an idle machine. A busy one gets more, in proportion to its load."""
    started = time.monotonic()
    done = project.suite("run", *TINY, *overrides, MLFLOW_TRACKING_URI=uri)
    assert time.monotonic() - started < 30 * max(1, os.getloadavg()[0] / len(os.sched_getaffinity(0)))
    assert done.status == 3, done
    assert "cannot be used" in done.stdout
    assert PASSWORD not in done.stdout + done.stderr
    assert holds(project.path, PASSWORD) == []
    return done


def test_results_that_missed_the_store_are_kept_and_uploaded_later(project):
    done = run_against(project, f"http://lin:{PASSWORD}@127.0.0.1:{free_port()}", "baseline.missing=record")
    assert (done.verdict["status"], done.case["status"], done.case["run_id"]) == ("error", "pass", None)
    assert f"suite upload {done.out}" in done.stdout
    assert "Recorded" not in done.stdout
    shutil.copytree(done.out, project.path / "later")

    assert in_process(project, "upload", done.out).status == 0
    assert (done.verdict["status"], done.verdict["problems"]) == ("pass", [])
    assert check(project, done.verdict["run_id"]).status == 0
    assert in_process(project, "upload", done.out).stdout == "Nothing is waiting to be uploaded.\n"

    # The copy stands for a run that was never compared with the baseline that the store now has.
    assert in_process(project, "upload", "later").status == 0
    assert [version.run_id for version in project.client().search_model_versions()] == [done.case["run_id"]]
    assert "Not recorded" in (project.path / "later/report.md").read_text()


@pytest.mark.long
@pytest.mark.parametrize("scheme", ["http", "postgresql+psycopg2"])
def test_a_server_that_never_answers_does_not_hold_the_gate(project, scheme):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        done = run_against(project, f"{scheme}://lin:{PASSWORD}@127.0.0.1:{silent.getsockname()[1]}/runs")
    assert len(done.cases) == 1


def test_a_file_that_is_no_database_is_named(project):
    project.write("mlruns/mlflow.db", "not a database, though long enough to be read as one")
    done = in_process(project, "baseline", "list")
    assert done.status == 3, done
    assert "mlruns/mlflow.db cannot be used" in done.stderr


@pytest.mark.long
def test_a_read_only_store_is_read_and_results_stay_on_disk(project):
    first = project.suite("run", *TINY, "baseline.missing=record")
    # Root writes through any permission unless it gives up this capability.
    unprivileged = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"] if os.geteuid() == 0 else []

    def suite(*arguments):
        command = [*unprivileged, SUITE, *arguments]
        done = subprocess.run(command, cwd=project.path, env=project.environment, capture_output=True, text=True)
        return Done(done.returncode, done.stdout, done.stderr, project.path / "out")

    subprocess.run(["chmod", "-R", "a-w", project.path / "mlruns"], check=True)
    try:
        checked, done = suite("check", first.case["run_id"]), suite("run", *TINY, "out=out")
    finally:
        subprocess.run(["chmod", "-R", "u+w", project.path / "mlruns"], check=True)
    assert checked.status == 0, checked
    assert done.status == 3, done
    assert "readonly database" in done.stdout
    assert finding(done.case, "gradients")["status"] == "pass"
    assert suite("upload", "out").status == 0
    assert done.verdict["status"] == "pass"


@pytest.mark.long
def test_four_commands_meet_one_new_store(tmp_path):
    project = Project(tmp_path / "work")
    started = [project.start("run", *TINY, "strategy=single", f"seed={seed}") for seed in range(4)]
    finished = [project.finish(process) for process in started]
    assert [done.status for done in finished] == [0] * 4, finished
    runs = [project.client().get_run(done.case["run_id"]) for done in finished]
    assert len({run.info.experiment_id for run in runs}) == 1
    assert [run.data.params["seed"] for run in runs] == ["0", "1", "2", "3"]
