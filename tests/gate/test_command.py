"""`model.command`: the gate is given the line that a team already types."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from suite.runtime.sandbox import landlock
from tests.support import explained, finding

QUICK = "steps=2", "device=cpu", "timing.enabled=false"
LAUNCH = "python -m paddle.distributed.launch --host 127.0.0.1"
WRAPPER = f"""#!/bin/sh
set -e
export PYTHONPATH=. MISTAKE="$1"
rm -rf stale && mkdir -p made/empty
python -c 'print(0.5)' > made/rate
temporary=$(mktemp) && echo 1 > "$temporary"
trap 'rm "$temporary"' EXIT
{LAUNCH} --gpus 0,1 --master 127.0.0.1:$$ "$PWD/train.py" --rates "$PWD/made/rate" "$temporary" --port $$
echo trained > after
"""


@pytest.fixture
def team(project):
    shutil.copy(Path(__file__).with_name("files") / "commanded.py", project.path / "train.py")
    project.write("train.sh", WRAPPER).chmod(0o755)
    project.write("stale/checkpoint", "precious")
    project.environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    project.commit("Begin")
    return project


def rows(*lines):
    return [shlex.join(["model=script", f"model.command={line}"]) for line in lines]


def exported(project, done):
    assert done.status == 0, done
    assert project.suite("baseline", "export", "baselines").status == 0
    (file,) = (project.path / "baselines").iterdir()
    return json.loads(file.read_text())


def assert_verified(case):
    assert case["status"] == finding(case, "gradients")["status"] == "pass", explained(case)


def test_the_launchers_line_gives_the_ranks_and_runs_without_its_gpus(team):
    done = team.suite("run", *QUICK, "--", *LAUNCH.split(), "--gpus", "0,1,2", "train.py", "--ranks", "3", "--use-gpu")
    assert done.status == 0, done
    assert_verified(done.case)
    assert "x3" in done.stdout
    assert "It names the GPUs 0,1,2, and ran on the CPU" in (done.out / "report.md").read_text()


def test_a_wrappers_variables_and_files_reach_the_ranks_and_nothing_else(team, tmp_path_factory):
    outside = team.write(tmp_path_factory.mktemp("outside") / "old/checkpoint", "precious").parents[1]
    team.edit("train.sh", "rm -rf stale", f"rm -r {outside}/old && mkdir {outside}/new && rm -rf stale")
    team.edit("train.sh", "--port $$", f"--port $$ > {outside}/new/log")
    team.edit("train.py", "rate = 0.1", f"rate = 0.1\nassert os.listdir('{outside}') == ['new']")
    team.commit("Work outside too")
    right, wrong = team.matrix(rows("./train.sh", "sh train.sh yes"), *QUICK).values()
    assert_verified(right)
    assert finding(wrong, "gradients")["status"] == "fail", explained(wrong)
    assert team.git("status", "--porcelain") == "?? suite_conf/"
    assert not (team.path / "made").exists()
    assert [path.name for path in outside.rglob("*")] == ["old", "checkpoint"]
    team.assert_nothing_left()


@pytest.mark.skipif(landlock.version() < 6, reason="needs Linux 6.12")
@pytest.mark.slow
def test_a_wrappers_redirections_reach_the_ranks_and_its_signals_reach_nobody(team, tmp_path):
    (tmp_path / "rate").write_text("precious")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        prepare = f"kill {bystander.pid}; rm -r stale; echo 2 > {tmp_path}/rate && cat {tmp_path}/rate > copied"
        line = f"{prepare} && {LAUNCH} train.py --rates {tmp_path}/rate copied > {tmp_path}/log 2>&1"
        done = team.suite("run", *QUICK, "--", line)
        assert bystander.poll() is None
    assert done.status == 0, done
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"rate": "precious"}


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("python -c 'print(1 + 41)' && rm train.py", ["starts no training", "python -c", "status 0", "| 42"]),
        ("no-such-toolkit train", ["status 127", "not found"]),
        (f"{LAUNCH} missing.py", ["missing.py, which model.command starts, is not a file"]),
    ],
)
def test_a_command_that_starts_no_training_is_bad_input(team, line, said):
    done = team.suite("run", *QUICK, "--", line)
    assert done.status == 2, done
    assert all(each in done.stderr for each in said), done
    assert team.git("status", "--porcelain") == ""


@pytest.mark.slow
def test_every_way_to_start_a_script(team):
    team.write("kit/__init__.py", "")
    team.write("kit/helper.py", "")
    team.write("kit/__main__.py", f"from . import helper\n{(team.path / 'train.py').read_text()}")
    team.write("cli.py", f"import subprocess, sys\nsubprocess.run({LAUNCH.split()} + sys.argv[1:])")
    team.write("call.py", "from paddle.distributed import launch\nlaunch()")
    team.write("plain.sh", "rm -r stale; echo 2 > rate; cd kit; python -u ../train.py --rates ../rate")
    lines = "python train.py", "python -m kit", "python cli.py train.py", "python call.py train.py", "bash plain.sh"
    typed = f"{rows(f'nohup {LAUNCH} --nproc_per_node 8 train.py &')[0]} world_size=2"
    team.write("broken.py", "raise KeyError('typo')")
    *healthy, broken = team.matrix([*rows(*lines), typed, *rows("python broken.py")], *QUICK).values()
    for case in healthy:
        assert_verified(case)
    assert (broken["status"], finding(broken, "completion")["status"]) == ("fail", "fail")
    team.assert_nothing_left()


@pytest.mark.long
def test_a_baseline_serves_another_clone_and_a_change_to_the_wrapper_is_red(team, new_project):
    options = *QUICK, "baseline.dir=baselines"
    exported(team, team.suite("run", *QUICK, "baseline.missing=record", "--", "./train.sh"))
    team.commit("Record")
    clone = new_project()
    shutil.copytree(team.path, clone.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("mlruns", "outputs"))
    clone.environment["PATH"] = team.environment["PATH"]
    same = clone.suite("run", *options, "baseline.missing=error", "--", "bash", "train.sh")
    assert same.status == 0, same
    assert finding(same.case, "drift")["message"].startswith("identical")

    clone.edit("train.sh", "print(0.5)", "print(0.6)")
    changed = clone.suite("run", *QUICK, "against=HEAD", "--", "./train.sh")
    assert changed.status == 1, changed
    assert finding(changed.case, "drift")["status"] == "fail"


@pytest.mark.long
def test_the_ranks_run_under_the_commands_interpreter_unless_another_is_named(team):
    old = os.environ.get("SUITE_TEST_OLD_PYTHON") or pytest.skip("SUITE_TEST_OLD_PYTHON is not set")
    team.edit("train.py", "rate = 0.1", "rate = 0.1\nassert paddle.__version__[0] == os.environ['MAJOR']")
    lines = (f"MAJOR={major} {LAUNCH.replace('python', old)} train.py" for major in "23")
    own, replaced = rows(*lines)
    for case in team.matrix([own, f"{replaced} python={sys.executable}"], *QUICK).values():
        assert_verified(case)


@pytest.mark.long
def test_bisect_runs_each_commits_own_wrapper(team):
    good = team.git("rev-parse", "HEAD")
    team.edit("train.sh", 'MISTAKE="$1"', "MISTAKE=yes")
    team.commit("Divide twice")
    team.commit("Go on")
    done = team.suite("bisect", good, "HEAD", *QUICK, "--", "./train.sh")
    assert done.status == 1, done
    assert "is wrong: " in done.stdout and "Divide twice" in done.stdout.partition("is wrong: ")[2]


def test_init_writes_the_matrix_and_workflow_for_a_command(team):
    line = f'{LAUNCH} train.py --port "${{PORT:-1,2}}"'
    assert team.suite("init", "steps=3", "--", line).status == 0
    assert not (team.path / "my_model.py").exists()
    workflow = yaml.safe_load((team.path / ".github/workflows/paddle-gate.yml").read_text())
    assert any("requirements.txt" in step.get("run", "") for step in workflow["jobs"]["gate"]["steps"])
    done = team.suite("gate", "matrix=gate", "baseline.missing=record", *QUICK[1:])
    settings = exported(team, done)["settings"]
    assert (settings["steps"], settings["model.file"], settings["model.args"]) == (3, "train.py", "--port PORT,2")
