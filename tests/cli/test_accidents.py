"""Things that happen around a command: a reader that leaves, an ASCII locale, a script that is careless."""

import os
import subprocess
import sys

import pytest

from suite.vcs import git
from tests.store.support import holds, in_process
from tests.support import SUITE, Project, finding

PASSWORD, TOKEN = "hunter2-sesame", "eyJ0b2tlbi4uLi59"
ASCII = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
CARELESS = """
import os, signal, subprocess, sys
subprocess.Popen(["sleep", "600"], start_new_session=True)
subprocess.run(["sh", "-c", "(setsid sleep 600 &)"])
print("密码", os.environ["MLFLOW_TRACKING_PASSWORD"], os.environ["MLFLOW_TRACKING_TOKEN"], flush=True)
if sys.argv[1] == "dies":
    os.kill(os.getpid(), signal.SIGKILL)
raise RuntimeError("." * 470 + os.environ["MLFLOW_TRACKING_PASSWORD"])
"""


@pytest.fixture(scope="module")
def mishaps(tmp_path_factory, empty_store):
    """One sweep, to which everything happens at once."""
    project = Project(tmp_path_factory.mktemp("mishaps") / "模型 仓库", empty_store)
    project.write("训练.py", CARELESS)
    project.write("suite_conf/matrix/rows.yaml", "cases: [model.args=raises, model.args=dies]")
    project.commit("first")
    (project.path / ".git/info/exclude").unlink()
    secrets = {"MLFLOW_TRACKING_PASSWORD": PASSWORD, "MLFLOW_TRACKING_TOKEN": TOKEN}
    process = project.start(
        "run", "matrix=rows", "model=script", "model.file=训练.py", "device=cpu", **ASCII, **secrets
    )
    assert process.stdout.readline().startswith("Paddle"), project.finish(process)
    process.stdout.close()
    return project, project.finish(process)


def test_a_reader_that_leaves_changes_nothing(mishaps):
    project, done = mishaps
    assert (done.status, done.stderr, done.verdict["status"]) == (1, "", "fail")
    client = project.client()
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert [run.info.status for run in runs] == ["FAILED"] * 3


def test_what_a_script_prints_or_raises_gives_no_password_away(mishaps):
    project, done = mishaps
    assert all("密码 *** ***" in finding(case, "completion")["log"] for case in done.cases)
    assert holds(project.path, PASSWORD[:7]) == holds(project.path, TOKEN) == []


def test_no_child_of_a_script_outlives_the_command(mishaps):
    mishaps[0].assert_nothing_left()


def test_git_sees_nothing_that_the_suite_wrote(mishaps):
    assert mishaps[0].git("status", "--porcelain") == ""


def test_git_still_sees_the_users_own_files(tmp_path, monkeypatch):
    project = Project(tmp_path / "work")
    project.write("published/report.md", "committed on purpose")
    project.commit("first")
    monkeypatch.chdir(project.path)
    for name in "published/junit.xml", "shared/junit.xml", "shared/notes.txt", "junit.xml":
        git.ignore(project.write(name, "").parent, ["junit.xml"])
    listed = project.git("ls-files", "--others", "--exclude-standard").split()
    assert listed == ["junit.xml", "published/junit.xml", "shared/notes.txt"]


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("run stepz=1 out=out", False),
        ("gate --frob ++out='out'", False),
        ("gate matrix=absent out=out", False),
        ("gate matrix=rows", False),
        ("gaet out=out", False),
        ("check --out out", False),
        ("run stepz=1 out=out --cfg job", True),
        ("run stepz=1 out=out out=elsewhere", True),
    ],
)
def test_bad_input_leaves_no_earlier_verdict_in_out(project, command, kept):
    project.write("suite_conf/matrix/rows.yaml", "cases: [stepz=1 out=out]")
    earlier = [project.write(f"out/{name}", "PASS") for name in ("verdict.json", "report.md", "junit.xml")]
    assert in_process(project, *command.split()).status == 2
    assert [path.exists() for path in earlier] == [kept] * 3


def test_bad_input_removes_no_report_of_somebody_elses(project):
    theirs = project.write("docs/report.md", "mine")
    assert in_process(project, "run", "--frob", "out=docs").status == 2
    assert theirs.exists()


def shell(script, folder):
    done = subprocess.run(["sh", "-c", script, SUITE], cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stderr


@pytest.mark.parametrize("command", ["gate", "init", "baseline list"])
def test_a_deleted_working_directory_is_named(tmp_path, command):
    status, errors = shell(f'mkdir gone && cd gone && rmdir ../gone && exec "$0" {command}', tmp_path)
    assert (status, errors.startswith("suite: The working directory has been deleted")) == (2, True), errors


def test_a_path_that_is_not_text_is_named(tmp_path):
    folder = tmp_path / os.fsdecode("模型".encode("gbk") + b"\xff")
    folder.mkdir()
    status, errors = shell('"$0" gate', folder)
    assert (status, f"is not {sys.getfilesystemencoding()} text" in errors) == (2, True), errors


def test_output_that_is_lost_is_no_success_and_output_that_is_closed_no_failure(tmp_path):
    full = "suite: Standard output cannot be written: No space left on device.\n"
    assert shell('"$0" --help > /dev/full', tmp_path) == (3, full)
    assert shell('"$0" --help >&-', tmp_path) == (0, "")
    assert shell('"$0" rnu 2> /dev/full', tmp_path) == (2, "")


@pytest.mark.slow
def test_a_working_directory_that_goes_during_the_run_is_no_regression(project, tmp_path):
    project.write("train.py", "import os, shutil\nshutil.rmtree(os.getcwd(), ignore_errors=True)\nopen('data.csv')")
    store = f"sqlite:///{tmp_path}/mlflow.db"
    script = "model=script", "model.file=train.py", "device=cpu", "discard_writes=false"
    done = project.suite("run", *script, f"out={tmp_path}/out", MLFLOW_TRACKING_URI=store)
    assert (done.status, done.case["status"]) == (3, "error"), done
    assert "was deleted during the run" in done.case["reason"]
    assert "Errno" not in done.stderr
