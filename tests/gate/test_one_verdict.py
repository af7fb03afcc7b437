"""What blocks a pull request blocks it in every command, and the report's way out leads to a merge."""

import json
import shlex
import signal

import pytest

from tests.support import explained, finding

SCRIPT = """
import argparse

import numpy as np
import paddle

argparse.ArgumentParser().parse_args()
BALLAST = np.ones(1)
net = paddle.nn.Linear(4, 1)
optimizer = paddle.optimizer.SGD(0.1, parameters=net.parameters())
for batch in paddle.io.DataLoader(np.ones([200, 4], "float32"), batch_size=2):
    net(batch).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()
"""
ROW = "model=script model.file=train.py strategy=single steps=2 device=cpu"
GATE = "gate", "matrix=gate", "against=main", "timing.enabled=false"
PROJECT = "suite_conf/project.yaml"


def pull_request(project, *rows, script=SCRIPT):
    project.write("train.py", script)
    project.write(PROJECT, "")
    project.write("suite_conf/matrix/gate.yaml", json.dumps({"cases": rows or [ROW]}))
    project.commit("base")
    project.git("switch", "--quiet", "--create", "change")
    return project


def follow_the_report(project, done):
    """Type each command that the terminal shows, and add each line to the project's file."""
    for line in done.case["remedy"]:
        assert line in done.stdout and line in (done.out / "report.md").read_text().replace("\\", "")
        if line.startswith("suite "):
            typed = project.suite(*shlex.split(line)[1:])
            assert typed.status == 0, typed
        elif line.startswith("git "):
            project.git(*shlex.split(line)[1:])
        elif not line.endswith(":"):
            project.write(PROJECT, f"{(project.path / PROJECT).read_text()}{line}\n")
    project.commit("follow the report")


def test_a_change_cannot_raise_its_own_memory_limit_but_a_team_can(project):
    pull_request(project).edit("train.py", "np.ones(1)", "np.ones(2**25)")
    project.write(PROJECT, "memory: {threshold: 100}\n")
    project.commit("change")
    blocked = project.suite(*GATE)
    assert (blocked.status, finding(blocked.case, "memory")["status"]) == (1, "fail"), blocked
    assert "memory.threshold=0.1 holds" in blocked.stdout
    follow_the_report(project, blocked)
    assert (merged := project.suite(*GATE)).status == 0, merged


def test_an_unverified_case_blocks_until_the_team_has_accepted_it(project):
    pull_request(project, f"{ROW} model.reference_args=--typo")
    blocked = project.suite(*GATE)
    assert (blocked.status, finding(blocked.case, "gradients")["status"]) == (3, "inconclusive"), blocked
    assert "model.reference_args" in blocked.case["reason"]
    assert project.suite("check", blocked.case["run_id"]).status == 3
    assert project.suite("baseline", "promote", blocked.case["run_id"], "--reason", "why not").status == 2

    follow_the_report(project, blocked)
    by_itself = project.suite(*GATE)
    assert (by_itself.status, "accept=[] holds" in by_itself.stdout) == (3, True), by_itself
    follow_the_report(project, by_itself)
    merged = project.suite(*GATE)
    assert (merged.status, "gradients" in merged.case["accepted"]) == (0, True), merged


def crashed_other_version(project):
    pull_request(project, script=SCRIPT.replace("np.ones(1)", "1 / 0")).write("train.py", SCRIPT)
    return project.suite(*GATE)


def missing_baseline(project):
    return pull_request(project).suite("gate", *ROW.split(), "timing.enabled=false")


def lost_case(project):
    pull_request(project, ROW, f"{ROW} seed=1").write(PROJECT, "baseline: {dir: baselines}\n")
    project.suite("run", *ROW.split(), "seed=1", "baseline.missing=record", "timing.enabled=false")
    project.suite("baseline", "export", "baselines")
    project.git("branch", "--force", "main", project.commit("baselines"))
    project.write("suite_conf/matrix/gate.yaml", json.dumps({"cases": [ROW]}))
    return project.suite(*GATE)


@pytest.mark.parametrize(
    ("gated", "cause"),
    [(crashed_other_version, "ZeroDivisionError"), (missing_baseline, "baseline is required"), (lost_case, "loses")],
)
def test_check_exits_3_where_the_gate_did(project, gated, cause):
    done = gated(project)
    assert (done.status, cause in done.stdout) == (3, True), done
    checked = project.suite("check", done.verdict["run_id"] if gated is missing_baseline else done.case["run_id"])
    assert (checked.status, cause in checked.stdout) == (3, True), checked


@pytest.mark.parametrize(
    ("edit", "stage", "status"),
    [(("0.1", "0.1"), "timing", 3), (("0.1", "0.2"), "timing", 1), (("0.1", "0.2"), "repeats itself", 3)],
)
def test_checks_that_had_finished_outlast_a_signal(project, edit, stage, status):
    pull_request(project).edit("train.py", *edit)
    process = project.start(*GATE[:-1])
    assert any(stage in line for line in process.stdout), process.stderr.read()
    process.send_signal(signal.SIGTERM)
    done = project.finish(process)
    assert (done.status, finding(done.case, "gradients")["status"]) == (status, "pass"), explained(done.case)
    assert "SIGTERM" in (done.out / "report.md").read_text()
    project.assert_nothing_left()


RESULTS = {
    "pass": (0, "model=simple_net baseline.missing=ignore"),
    "wrong": (1, "model=simple_net fault=scaled_gradient fault.step=0"),
    "changed": (1, f"{ROW} against=main"),
    "edited row": (1, "model=simple_net optimizer.lr=0.5 against=main"),
    "no baseline": (3, "model=simple_net seed=5"),
    "unverified": (3, f"{ROW} model.reference_args=--typo baseline.missing=ignore"),
    "unsupported": (3, "model=simple_net strategy=sharding strategy.stage=3 precision=fp16"),
}


@pytest.mark.long
@pytest.mark.parametrize(("status", "row"), RESULTS.values(), ids=RESULTS)
def test_the_command_that_reproduces_a_result_has_its_exit_status(project, status, row):
    row, _, against = row.partition(" against=")
    pull_request(project, row.replace("lr=0.5", "lr=0.1")).edit("train.py", "0.1", "0.2")
    project.write("suite_conf/matrix/gate.yaml", json.dumps({"cases": [row]}))
    typed = "steps=2", "device=cpu", "timing.enabled=false", *([f"against={against}"] if against else [])
    done = project.suite("gate", "matrix=gate", *typed)
    assert done.status == status, done
    again = project.suite(*shlex.split(done.case["command"])[1:])
    assert (again.status, again.case["status"]) == (status, done.case["status"]), again
