"""The CI files that the suite ships."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.store.support import TINY, in_process
from tests.support import REPOSITORY, SUITE, Project

STARTER = "suite/cli/starter/workflow.yml"
GITHUB = [STARTER, ".github/workflows/gate.yml", "examples/ci/gpu.yml"]
FOR_USERS = [STARTER, "examples/ci/gpu.yml", "examples/ci/gitlab-ci.yml"]


@pytest.mark.parametrize("name", GITHUB)
def test_actionlint_accepts_it(name):
    if not shutil.which("actionlint") and os.environ.get("CI") != "true":
        pytest.skip("actionlint is not on PATH")
    done = subprocess.run(["actionlint", name], cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def loaded(name):
    workflow = yaml.safe_load((REPOSITORY / name).read_text())
    return workflow, {step.get("name"): step for step in workflow["jobs"]["gate"]["steps"]}


@pytest.mark.parametrize("name", GITHUB)
def test_no_change_passes_without_being_compared(name):
    workflow, steps = loaded(name)
    assert set(workflow[True]) == {"pull_request", "merge_group", "push"}  # YAML reads `on` as true
    assert "if" not in workflow["jobs"]["gate"], "a skipped job counts as a pass"
    assert workflow["concurrency"]["group"].endswith("pull_request.number || github.run_id }}")
    gates = {step["if"] for step in steps.values() if "suite gate" in step.get("run", "")}
    assert gates == {"github.event_name == 'push'", "github.event_name != 'push'"}
    assert "steps.store.outcome == 'success'" in steps["Save the store"]["if"]


@pytest.mark.parametrize(
    "event", [{"GITHUB_BASE_REF": "release/2"}, {"GITHUB_BASE_REF": "", "QUEUE_TARGET": "refs/heads/release/2"}]
)
def test_a_pull_request_and_a_merge_queue_are_compared_with_their_branch(tmp_path, event):
    project = Project(tmp_path / "work")
    base = project.commit("base")
    project.git("update-ref", "refs/remotes/origin/release/2", base)
    project.commit("ahead in the queue")
    project.commit("this one")
    script = loaded(STARTER)[1]["Gate the pull request against its merge base"]["run"]
    command = ["bash", "-ec", f'suite() {{ echo "$@"; }}\n{script}']
    assert f"against={base}" in subprocess.check_output(command, cwd=project.path, env=os.environ | event, text=True)


def test_a_fork_fails_the_gpu_gate_before_its_code_is_fetched():
    first = loaded("examples/ci/gpu.yml")[0]["jobs"]["gate"]["steps"][0]
    assert "head.repo.full_name != github.repository" in first["if"]
    assert subprocess.run(["bash", "-ec", first["run"]], capture_output=True).returncode == 1


@pytest.mark.parametrize("name", FOR_USERS)
def test_nothing_is_installed_until_the_source_is_set(name):
    text = (REPOSITORY / name).read_text()
    workflow = yaml.safe_load(text)
    variables = workflow.get("env") or workflow["variables"]
    (install,) = re.findall(r"python -m pip install .*", text)

    def arguments(**environment):
        command = ["bash", "-c", install.replace("python -m pip install", "echo")]
        return subprocess.run(command, env=os.environ | variables | environment, capture_output=True, text=True)

    unset = arguments()
    assert (unset.returncode != 0, unset.stdout) == (True, "")
    assert "SUITE_SOURCE" in unset.stderr
    assert arguments(SUITE_SOURCE="file:///suite.whl").stdout.endswith("] @ file:///suite.whl\n")


@pytest.mark.slow
def test_the_starters_scripts_promote_main_and_block_a_pull_request(project):
    _, steps = loaded(STARTER)

    def play(name, **variables):
        path = f"{Path(SUITE).parent}{os.pathsep}{os.environ['PATH']}"
        environment = project.environment | {"PATH": path} | variables
        return subprocess.run(["bash", "-ec", steps[name]["run"]], cwd=project.path, env=environment).returncode

    project.write("suite_conf/model/mine.yaml", "_target_: suite.models.simple_net.SimpleNet\nwidth: 16\n")
    project.write("suite_conf/matrix/gate.yaml", f"cases: [model=mine {' '.join(TINY[2:])}]")
    first = project.commit("first")
    project.git("update-ref", "refs/remotes/origin/main", first)
    push = {"BEFORE": "0" * 40, "GITHUB_SHA": first, "GITHUB_ACTOR": "lin"}
    assert play("Gate main against what it was, and promote it", **push) == 0
    assert f"promoted by lin: merged as {first}" in in_process(project, "baseline", "list").stdout

    project.edit("suite_conf/model/mine.yaml", "16", "24")
    project.commit("wider")
    assert play("Gate the pull request against its merge base", GITHUB_BASE_REF="main") == 1
    assert play("Publish the summary", GITHUB_STEP_SUMMARY="summary.md") == 0
    assert "model.width is 24, was 16" in (project.path / "summary.md").read_text()
    assert all((project.path / path).exists() for path in steps["Publish the reports"]["with"]["path"].split())
