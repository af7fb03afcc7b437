"""Two nodes over ssh, and a sweep under Slurm."""

import json
import os
import re
import sys
import time

import pytest

from tests.runtime import cluster
from tests.support import explained, finding, wait_for

pytestmark = pytest.mark.long
SMALL = "model=simple_net", "model.width=16", "device=cpu", "timing.enabled=false"
ENDLESS = """
import os, pathlib, subprocess
from suite.models.simple_net import SimpleNet


class Endless(SimpleNet):
    steps = 0

    def loss(self, output, label):
        Endless.steps += 1
        if Endless.steps == 5 and os.environ.get("PADDLE_TRAINER_ID") == "1":
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            pathlib.Path({mark!r}).touch()
        return super().loss(output, label)
"""


@pytest.fixture
def machines(project):
    with cluster.two_machines() as (head, node):
        project.prefix = head.enter
        yield head, node


@pytest.fixture
def over_ssh(machines, tmp_path):
    """The overrides that put rank 1 on the second machine."""
    ssh = cluster.serve_ssh(*machines, tmp_path)
    return f"launcher.nodes={json.dumps([ssh])}", "launcher.host=10.0.0.1", f"launcher.interface={cluster.INTERFACE}"


def assert_nothing_left(project, head, node):
    project.assert_nothing_left()
    wait_for(lambda: not node.commands(other_than="sshd"), patience=30, required=False)
    assert (head.commands(), node.commands(other_than="sshd")) == ([], [])


def training(project, *overrides, **environment):
    mark = project.path / "training"
    project.write("endless.py", ENDLESS.format(mark=str(mark)))
    endless = "model._target_=endless.Endless", "steps=50000", "verify.steps=1", "timeout=600"
    process = project.start("run", *SMALL, *endless, "discard_writes=false", *overrides, **environment)
    wait_for(lambda: mark.exists() or process.poll() is not None, patience=300)
    assert mark.exists(), project.finish(process)
    return process


def test_two_nodes_give_the_bits_of_one_and_a_fault_on_the_second_is_placed(project, machines, over_ssh):
    python = project.write("a b's/python", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')  # ssh splits its arguments
    python.chmod(0o755)
    common = *SMALL, "steps=3", f"python={python}"
    assert project.suite("run", *common, "launcher=launch", "baseline.missing=record").status == 0
    cases = project.matrix(["verify.resume=true", "fault=summed", "fault=crash"], *common, *over_ssh)
    healthy, summed, crashed = cases.values()
    assert healthy["status"] == finding(healthy, "resume")["status"] == "pass", explained(healthy)
    assert finding(healthy, "drift")["message"].startswith("identical")
    assert (summed["findings"][0]["check"], summed["findings"][0]["step"]) == ("gradients", 0)
    assert (crashed["status"], crashed["findings"][0]["rank"]) == ("fail", 1)
    assert "an injected crash" in crashed["findings"][0]["log"]
    assert_nothing_left(project, *machines)
    assert list(machines[1].path("/run/tmp").iterdir()) == []


def cut_off(node):
    node.ip(f"link set {cluster.INTERFACE} down")


def lose_power(node):
    cut_off(node)
    node.kill_everything()


def lose_the_server(node):
    """As to the kernel's hunt for memory. Its keeper and the workers that it forks have its command line."""
    alike = [each for each in node.processes() if each.cmdline()[-1:] == ["server"]]
    _, server, *_ = sorted(alike, key=lambda each: len(each.parents()))
    server.kill()


@pytest.mark.parametrize("mishap", [cut_off, lose_power, cluster.Machine.kill_everything, lose_the_server])
def test_a_node_that_goes_mid_run_is_named_and_no_regression(project, machines, over_ssh, mishap):
    process = training(project, *over_ssh)
    mishap(machines[1])
    since = time.monotonic()
    done = project.finish(process, timeout=300)
    assert (done.status, done.case["status"]) == (3, "error"), done
    assert "node1` died or was cut off" in done.case["reason"]
    assert "node1" in done.stdout
    assert time.monotonic() - since < 120  # far short of `timeout`
    assert_nothing_left(project, *machines)
    if mishap in (cut_off, lose_the_server):
        assert list(machines[1].path("/run/tmp").iterdir()) == []


def test_a_node_that_is_down_from_the_start_is_named(project, machines, over_ssh):
    lose_power(machines[1])
    done = project.suite("run", *SMALL, *over_ssh)
    assert done.status == 3, done
    assert "node1` cannot be reached. ssh:" in done.stderr
    assert_nothing_left(project, *machines)


@pytest.fixture
def slurm(project, machines, tmp_path):
    project.environment |= cluster.serve_slurm(machines[0], tmp_path)
    return lambda *command: machines[0].run(*command, env=project.environment).stdout


def test_a_sweep_under_slurm_has_one_parent_run_and_one_verdict(project, slurm):
    done = project.suite("run", "-m", "hydra/launcher=submitit_slurm", "fault=none,summed", "steps=2", *SMALL)
    assert done.status == 1, done
    assert [case["status"] for case in done.cases] == ["pass", "fail"]
    parents = {project.client().get_run(case["run_id"]).data.tags["mlflow.parentRunId"] for case in done.cases}
    assert parents == {done.verdict["run_id"]}
    wait_for(lambda: slurm("squeue", "--noheader", "--states=all", "--format=%T").split() == ["COMPLETED"] * 2)
    project.assert_nothing_left()


def test_a_job_may_start_before_sbatch_has_returned(project, slurm):
    late = project.write("late/sbatch", f'#!/bin/sh\n{cluster.program("sbatch")} "$@" && sleep 10\n')
    late.chmod(0o755)
    path = f"{late.parent}:{os.environ['PATH']}"
    process = project.start("run", "hydra/launcher=submitit_slurm", "steps=2", *SMALL, PATH=path)
    done = project.finish(process, timeout=150)
    assert done.status == 0, done


def test_a_job_that_slurm_cancels_is_no_regression(project, slurm):
    process = training(project, "hydra/launcher=submitit_slurm")
    slurm("scancel", "--user=root")
    done = project.finish(process, timeout=300)
    assert (done.status, done.case["status"]) == (3, "error"), done
    wait_for(lambda: slurm("squeue", "--noheader") == "")
    project.assert_nothing_left()


def test_a_job_that_dies_with_no_word_ends_the_sweep_on_a_cluster_with_no_accounting(project, machines, slurm):
    process = training(project, "hydra/launcher=submitit_slurm")
    tasks = [each for each in machines[0].processes() if each.name().startswith("python")]
    (job,) = [each for each in tasks if each.parent().name().startswith("slurmstepd")]
    job.kill()
    done = project.finish(process, timeout=200)
    assert (done.status, done.case["status"]) == (3, "error"), done
    assert re.search(r"state: (CANCELLED|FAILED)", " ".join(done.verdict["problems"])), done
    project.assert_nothing_left()
