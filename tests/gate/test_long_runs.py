"""Real ranks that run on after their verified steps."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from tests.support import explained, finding, wait_for

SCRIPT = Path(__file__).parent / "files/marathon.py"
COMMON = "verify.steps=3", "verify.every=40", "device=cpu", "timing.enabled=false", "verify.epochs=0"
LONG = "model=script", "model.file=marathon.py", "steps=all", *COMMON


@pytest.fixture
def marathon(project):
    shutil.copy(SCRIPT, project.path)
    return project


def logged(project, run_id, name):
    return sorted(point.step for point in project.client().get_metric_history(run_id, name))


def plant(project, late):
    """By an edit, since a baseline matches on the script's arguments."""
    project.write("marathon.py", SCRIPT.read_text().replace('"--late", default=""', f'"--late", default="{late}"'))


def test_a_script_runs_to_its_end_unless_a_check_turns_red(marathon):
    rows = ["model.args='--late best'", "model.args='--late flip --epochs 4000'"]
    whole, flipped = marathon.matrix(rows, *LONG).values()
    assert whole["status"] == "pass", explained(whole)
    assert finding(whole, "completion")["message"] == "every rank took 150 steps"
    for name in "rank0/loss", "rank1/loss", "rank1/step_time", "loss":
        assert logged(marathon, whole["run_id"], name) == list(range(150))
    assert logged(marathon, whole["run_id"], "rank1/weight_norm") == [39, 79, 119, 149]
    first = flipped["findings"][0]
    assert (first["check"], first["step"], first["rank"], first["tensor"]) == ("replicas", 79, 1, "0.bias")
    assert "in steps 40 to 79" in first["message"]
    assert finding(flipped, "completion")["message"] == "the run was stopped, since replicas had failed"
    assert not list(marathon.path.glob("outputs/*/sweeps/*/metrics*"))


@pytest.mark.long
def test_late_faults_are_named_with_their_step_and_rank(marathon):
    rows = [f"model.args='--late {late}'" for late in ("nan", "leave", "flip --at 149")]
    found = [case["findings"][0] for case in marathon.matrix(rows, *LONG, "timeout=15").values()]
    where = [(each["check"], each["status"], each["step"], each["rank"]) for each in found]
    assert where == [("finite", "fail", 70, 1), ("completion", "fail", 70, 1), ("replicas", "fail", 149, 1)]
    assert found[1]["message"].startswith("rank 1 ended after 70 steps, and rank 0 went on")


def test_the_copies_are_gone_while_the_ranks_train_on(marathon):
    def workers():
        """A zombie has no variables, and holds no memory."""
        with contextlib.suppress(psutil.Error):
            leaders = [each for each in marathon.processes() if os.getsid(each.pid) == each.pid]
            return [each for each in leaders if each.parent().cmdline()[-1:] == ["server"]]

    process = marathon.start("run", *LONG, "model.args=--late mark", "out=out")
    wait_for(lambda: any(path.read_text().count("\n") > 70 for path in marathon.path.glob("out/sweeps/*/metrics*l")))
    try:
        wait_for(lambda: len(workers() or ()) == 3, patience=20)  # two ranks, and the reference
    finally:
        process.terminate()
        marathon.finish(process)


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_curves_appear_during_the_run_and_survive_its_being_killed(marathon, number):
    process = marathon.start("run", *LONG, "model.args=--late mark", "out=out")
    wait_for(lambda: list(marathon.path.glob("out/sweeps/*/metrics*.sent")))
    client = marathon.client()
    (run,) = client.search_runs(
        [each.experiment_id for each in client.search_experiments()], "tags.`suite.kind` = 'case'"
    )
    wait_for(lambda: len(logged(marathon, run.info.run_id, "rank1/loss")) == 70)
    assert client.get_run(run.info.run_id).info.status == "RUNNING"
    process.send_signal(number)
    marathon.finish(process)
    marathon.assert_nothing_left()
    assert marathon.suite("upload", "out").status == 0
    assert client.get_run(run.info.run_id).info.status == "KILLED"
    assert logged(marathon, run.info.run_id, "rank1/loss") == list(range(70))


@pytest.mark.long
def test_drift_judges_the_curve_by_the_baselines_perturbed_runs(marathon):
    assert marathon.suite("run", *LONG, "baseline.missing=record").status == 0
    found = {}
    for late in "", "rounding", "rate", "momentum":
        plant(marathon, late)
        done = marathon.suite("run", *LONG, "verify.steps=4", "verify.every=9")
        found[late] = done.status, finding(done.case, "drift")["brief"]
        assert "round differently" not in done.stdout
    assert found == {
        "": (0, "identical"),
        "rounding": (0, "within spread"),
        "rate": (1, "changed"),
        "momentum": (1, "changed"),
    }


@pytest.mark.long
@pytest.mark.parametrize("stored", [True, False])
def test_the_perturbed_runs_of_the_baselines_commit_are_made_once_they_are_needed(marathon, stored):
    marathon.commit("Start")
    if stored:
        done = marathon.suite("run", *LONG)
        assert "round differently" not in done.stdout
        assert marathon.suite("baseline", "promote", done.case["run_id"], "--reason", "first").status == 0
    plant(marathon, "rounding")
    done = marathon.suite("run", *LONG, *([] if stored else ["against=HEAD"]))
    assert (done.status, finding(done.case, "drift")["brief"]) == (0, "within spread"), done


@pytest.mark.long
def test_workloads_run_long_too(project):
    rows = ["strategy=data_parallel", "strategy=static_fleet", "fault=flipped_bit fault.step=130"]
    small = "model=simple_net", "model.width=16", "steps=150", *COMMON
    *healthy, flipped = project.matrix(rows, *small, "baseline.missing=record").values()
    assert [case["status"] for case in healthy] == ["pass", "pass"], list(map(explained, healthy))
    assert "in steps 120 to 149" in finding(flipped, "replicas")["message"]
    assert project.suite("baseline", "export", "baselines").status == 0
    assert all('"spread": {\n' in path.read_text() for path in (project.path / "baselines").glob("*.json"))
    again = project.matrix(rows[:2], *small, "baseline.dir=baselines").values()
    assert [finding(case, "drift")["brief"] for case in again] == ["identical", "identical"]


@pytest.mark.long
def test_late_steps_have_the_losses_of_steps_that_are_watched_in_full(project):
    shutil.copytree(Path(__file__).parents[1] / "programs/script/files", project.path, dirs_exist_ok=True)
    rows = [
        "model.file=styles.py model.args='workers own_clip evaluates teacher' device=cpu",
        "model.file=styles.py model.args='fp16 own_clip' device=virtual",
        "model.file=static_fleet.py device=cpu",
    ]
    common = "model=script", "steps=8", "verify.steps=2", "verify.epochs=0", "timing.enabled=false"
    project.matrix(rows, *common, "baseline.missing=record")
    cases = project.matrix(rows, *common, "verify.every=3").values()
    assert [(case["status"], finding(case, "drift")["brief"]) for case in cases] == [("pass", "identical")] * 3
