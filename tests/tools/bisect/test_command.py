"""`suite bisect` in a user's repository, with real probes."""

import os
import signal
import sys

import pytest

from tests.support import wait_for

MODEL = """
import time

import numpy as np
import paddle

from suite import Workload


class Net(Workload):
    def network(self):
        return paddle.nn.Linear(4, 1)

    def sample(self, rng):
        return rng.normal(size=4) + np.loadtxt("data/offset.txt"), rng.normal(size=1)

    def loss(self, output, label):
        time.sleep(0.004)
        return ((output - label) ** 2).mean() * 1.0
"""
CASE = "model=net", "strategy=single", "steps=2", "timeout=60"
CHANGE, SLOWDOWN = ("* 1.0", "* 1.01"), ("0.004", "0.1")
BROKEN = 7
"""Git's first choice among 16."""


def planted(project, edit, culprit, length=16):
    """The model reads an ignored file by a relative path, and cannot be imported at one commit."""
    project.write("net.py", MODEL)
    project.write("suite_conf/model/net.yaml", "_target_: net.Net\n")
    project.write(".gitignore", "data/\n")
    project.write("data/offset.txt", "0.5\n")
    commits = []
    for number in range(length):
        swaps = {culprit: edit, BROKEN: ("import time", "import tiem"), BROKEN + 1: ("import tiem", "import time")}
        if number in swaps:
            project.edit("net.py", *swaps[number])
        commits.append(project.commit(f"commit {number}"))
    return commits


def state(project):
    asked = ["status", "--porcelain"], ["rev-parse", "HEAD"], ["worktree", "list"], ["for-each-ref"]
    return [project.git(*each) for each in asked], (project.path / "net.py").read_text()


@pytest.mark.long
def test_a_numerical_change_among_16_commits(project):
    commits = planted(project, CHANGE, culprit=11)
    # A baseline file that accepts the change must not hide it.
    promoted = project.suite("run", *CASE, "baseline.missing=record")
    assert (promoted.status, project.suite("baseline", "export", "baselines").status) == (0, 0)
    project.git("bisect", "start", commits[-1], commits[3])
    project.edit("net.py", "import numpy", "import unsaved_work, numpy")
    before = state(project), project.git("bisect", "log")

    done = project.suite("bisect", commits[0], "main", *CASE, f"baseline.dir={project.path}/baselines")

    assert done.status == 1, done
    assert f"is changed: {commits[11][:7]} commit 11\n  drift, step 0" in done.stdout, done
    assert f"skip  {commits[BROKEN][:7]}" in done.stdout
    assert (state(project), project.git("bisect", "log")) == before
    client = project.client()
    runs = client.search_runs([each.experiment_id for each in client.search_experiments()])
    assert {commits[10], commits[11]} <= {run.data.tags.get("suite.commit") for run in runs}
    assert not any("timed_step_time" in run.data.metrics for run in runs)
    project.assert_nothing_left()


@pytest.mark.long
@pytest.mark.timed
def test_a_slowdown_among_16_commits(project):
    commits = planted(project, SLOWDOWN, culprit=4)
    done = project.suite("bisect", commits[0], "HEAD", *CASE, "timing.steps=4", "timing.warmup=1")
    assert done.status == 1, done
    assert f"is slower: {commits[4][:7]} commit 4\n  step_time" in done.stdout, done
    assert f"skip  {commits[BROKEN][:7]}" in done.stdout


@pytest.mark.long
@pytest.mark.timed
def test_a_rise_in_memory(project):
    commits = planted(project, ("time.sleep(0.004)", "self.kept = np.ones(2**24)"), culprit=2, length=4)
    done = project.suite("bisect", commits[0], "HEAD", *CASE)
    assert done.status == 1, done
    assert f"is bigger: {commits[2][:7]} commit 2\n  memory" in done.stdout, done


@pytest.mark.long
def test_a_skipped_commit_leaves_a_range(project):
    commits = planted(project, CHANGE, culprit=BROKEN - 1, length=BROKEN)
    project.git("reset", "--quiet", "--soft", "HEAD~1")
    project.write("suite_conf/model/net.yaml", "_target_: [\n")
    unreadable = project.commit("a change, and a config that is refused")
    project.write("suite_conf/model/net.yaml", "_target_: net.Net\n")
    mended = project.commit("mend the config")
    before = state(project)
    done = project.suite("bisect", commits[-2], "HEAD", *CASE)
    assert done.status == 1, done
    *_, heading, first, second = done.stdout.partition("\n  drift")[0].splitlines()
    assert heading.endswith("is changed is one of these 2:"), done
    assert unreadable[:7] in first and "could not be judged" in first and mended[:7] in second
    assert state(project) == before


@pytest.mark.long
def test_nothing_is_blamed_if_bad_passes_or_good_fails(project):
    planted(project, CHANGE, culprit=1, length=4)
    assert project.suite("bisect", "HEAD~2", "HEAD", *CASE, "--for", "changed").status == 0
    project.edit("net.py", "* 1.01", "* np.nan")
    project.commit("wrong")
    project.commit("still wrong")
    done = project.suite("bisect", "HEAD~1", "HEAD", *CASE)
    assert done.status == 3 and "needs a good commit" in done.stderr, done


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.long)])
def test_a_signal_leaves_nothing_behind(project, stop):
    commits = planted(project, ("0.004", "600"), culprit=1, length=3)
    before = state(project)
    process = project.start("bisect", commits[0], "HEAD", *CASE)
    wait_for(lambda: list(project.temporary.glob("*/01/sweeps/*/000")) or process.poll() is not None)
    process.send_signal(stop)
    done = project.finish(process)
    assert done.status == 3 and stop.name in done.stderr, done
    assert state(project) == before and not (project.path / ".git/worktrees").exists()
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["HEAD"], "give two commits"),
        (["HEAD~1", "HEAD", "matrix=smoke"], "one case"),
        (["HEAD~1", "HEAD", "stesp=3"], "Did you mean steps?"),
        ([f"python={sys.executable},no/such/python"], "no/such/python"),
    ],
)
def test_bad_usage(project, arguments, message):
    planted(project, CHANGE, culprit=1, length=2)
    done = project.suite("bisect", *arguments)
    assert done.status == 2 and message in done.stderr, done


@pytest.mark.long
@pytest.mark.skipif("SUITE_TEST_OLD_PYTHON" not in os.environ, reason="needs an interpreter with Paddle 2.6.2")
def test_the_float16_fault_among_interpreters(project):
    old, bare = os.environ["SUITE_TEST_OLD_PYTHON"], project.write("bare/python", "#!/bin/sh\nexit 1\n")
    new = project.write("new/python", f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    for python in bare, new:
        python.chmod(0o755)
    case = "model=mnist_relu_cnn", "strategy=fp16_allreduce", "compat.gloo_fp16_sum=false", "steps=2", "device=cpu"
    done = project.suite("bisect", f"python={old},new/python,bare/python,{sys.executable}", *case)
    assert done.status == 1, done
    assert "skip  bare/python" in done.stdout and "is wrong: new/python\n" in done.stdout, done
