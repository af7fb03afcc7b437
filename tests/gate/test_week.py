"""A team's week, in a scratch clone of this repository. Its gate is the one in the shipped workflow."""

import json

import pytest

from tests.store.support import in_process, promote
from tests.support import REPOSITORY, Project, finding

pytestmark = [pytest.mark.long, pytest.mark.timed]
MODEL = "models/simple_net.py"
SLEEPS = """
    def loss(self, output, label):
        __import__("time").sleep({seconds})
        return super().loss(output, label)

    def network("""


def gate(project, *overrides, timed=False):
    timing = ["timing.steps=5", "timing.budget=120"] if timed else ["timing.enabled=false"]
    return project.suite("gate", "matrix=gate", "baseline.dir=baselines", *timing, *overrides)


def pull_request(project, timed=False):
    return gate(project, f"against={project.git('merge-base', 'HEAD', 'main')}", timed=timed)


def failed(done):
    return {each["check"] for each in done.case["findings"] if each["status"] == "fail"}


def accept(project, done, reason):
    assert promote(project, done.verdict["run_id"], reason).status == 0
    assert in_process(project, "baseline", "export", "baselines").stdout.count("wrote") == 1
    project.commit("Move the baseline")


def branch(project, name, path, old, new):
    project.git("switch", "--quiet", "--create", name, "main")
    project.edit(path, old, new)
    project.commit(name)


def merge(project):
    project.git("branch", "--force", "main", "HEAD")


def test_a_teams_week(tmp_path, empty_store):
    team = Project(tmp_path / "team")
    team.git("clone", "--quiet", str(REPOSITORY), ".")
    team.git("remote", "remove", "origin")
    team.git("switch", "--quiet", "--force-create", "main")
    team = Project(team.path, empty_store)
    team.git("rm", "-r", "--quiet", "--ignore-unmatch", "baselines")

    # Monday: the gate is switched on. It will not pass until it has a baseline.
    team.write("suite_conf/matrix/gate.yaml", "cases: [model=simple_net model.width=16 steps=4 device=cpu]")
    team.commit("Add the gate")
    first = gate(team)
    assert first.status == 3, first
    accept(team, first, "the start")

    # Tuesday: a harmless refactor passes.
    branch(team, "refactor", MODEL, "return nn.Sequential(*layers)", "net = nn.Sequential(*layers)\n        return net")
    refactor = pull_request(team)
    assert refactor.status == 0, refactor
    assert finding(refactor.case, "drift")["message"].startswith("identical to simple_net")
    merge(team)

    # Wednesday: a changed optimizer setting is blocked, and merges once its baseline comes with it.
    branch(team, "tune", "conf/optimizer/adam.yaml", "beta1: 0.9,", "beta1: 0.8,")
    tuned = pull_request(team)
    assert (tuned.status, failed(tuned)) == (1, {"drift"}), tuned
    assert "optimizer.options.beta1 is 0.8, was 0.9" in tuned.stdout
    accept(team, tuned, "less momentum converges sooner")
    intended = pull_request(team)
    assert intended.status == 0, intended
    summary = (intended.out / "report.md").read_text()
    assert "This change moves the baseline." in summary
    assert "less momentum converges sooner" in summary
    merge(team)

    # Thursday: a slowdown is blocked, and merges once a baseline file states it.
    branch(team, "slow", MODEL, "\n    def network(", SLEEPS.format(seconds=0.1))
    slow = pull_request(team, timed=True)
    assert (slow.status, failed(slow)) == (1, {"step_time"}), slow
    accept(team, slow, "the price of safety")
    stated = [json.loads(path.read_text())["slowdown"] for path in (team.path / "baselines").iterdir()]
    assert [each["ratio"] for each in stated if each] == [round(finding(slow.case, "step_time")["observed"], 3)]
    # Both measurements of so large a ratio are rough, so the change that merges is less slow than the file allows.
    team.edit(MODEL, "sleep(0.1)", "sleep(0.02)")
    team.commit("Make it cheaper")
    accepted = pull_request(team, timed=True)
    assert accepted.status == 0, accepted
    assert "the baseline file accepts" in finding(accepted.case, "step_time")["message"]
    merge(team)

    # Friday: that allowance is not there for the next change.
    branch(team, "slower", MODEL, "sleep(0.02)", "sleep(0.1)")
    slower = pull_request(team, timed=True)
    assert (slower.status, failed(slower)) == (1, {"step_time"}), slower
    assert finding(slower.case, "step_time")["limit"] == pytest.approx(1.05)

    # A newcomer's clone has an empty store, and gates from the files alone.
    newcomer = Project(tmp_path / "newcomer")
    newcomer.git("clone", "--quiet", "--branch=main", str(team.path), ".")
    fresh = gate(newcomer)
    assert fresh.status == 0, fresh
    assert fresh.case["baseline"]["source"] == "file"
    assert finding(fresh.case, "drift")["message"].startswith("identical")
