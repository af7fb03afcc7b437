"""What a run holds in MLflow. One sweep serves, made under awkward conditions that must not matter."""

import html
import json
import shutil

import pytest
import yaml

from tests.store.support import TINY, artifacts, check
from tests.support import Project, finding

AWKWARD = "my work %20 100% #1? 中文"
LONG = "x" * 7000


@pytest.fixture(scope="module")
def swept(tmp_path_factory, empty_store):
    project = Project(tmp_path_factory.mktemp("runs") / AWKWARD, empty_store)
    commit = project.commit("start")
    awkward = "hydra.job.chdir=true", f"+model.environment.LONG={LONG}", "baseline.missing=record"
    done = project.suite("run", "-m", "fault=none,summed", *TINY, *awkward)
    assert [case["status"] for case in done.cases] == ["pass", "fail"], done
    return project, done, commit


@pytest.fixture(scope="module")
def runs(swept):
    project, done, _ = swept
    return [project.client().get_run(case["run_id"]) for case in done.cases]


def test_there_is_one_store_and_one_parent(swept, runs):
    project, done, _ = swept
    assert list(project.path.parent.rglob("mlruns")) == [project.path / "mlruns"]
    assert sorted(project.path.parent.iterdir()) == sorted([project.path, project.temporary])
    assert {run.data.tags["mlflow.parentRunId"] for run in runs} == {done.verdict["run_id"]}
    assert [run.info.status for run in runs] == ["FINISHED", "FAILED"]
    assert done.stderr == ""


def test_metrics_have_a_point_for_each_step(swept, runs):
    client, good = swept[0].client(), runs[0]

    def curve(name):
        points = client.get_metric_history(good.info.run_id, name)
        assert [point.step for point in points] == [0, 1, 2, 3], name
        return [point.value for point in points]

    assert curve("loss") == pytest.approx(
        [(a + b) / 2 for a, b in zip(*map(curve, ["rank0/loss", "rank1/loss"]), strict=True)]
    )
    assert curve("step_time") == list(map(max, curve("rank0/step_time"), curve("rank1/step_time")))
    assert curve("throughput") == pytest.approx([8 / seconds for seconds in curve("step_time")])
    phases = [curve(f"rank1/{phase}_time") for phase in ("forward", "backward", "update")]
    assert all(0 < sum(parts) <= whole + 1e-9 for whole, *parts in zip(curve("rank1/step_time"), *phases, strict=True))
    assert good.data.metrics["peak_memory"] > 2**20
    assert good.data.metrics["error/gradients"] < 1e-5
    assert runs[1].data.metrics["error/gradients"] == pytest.approx(1, rel=1e-3)


def test_params_and_tags_say_what_ran(swept, runs):
    good, bad = (run.data for run in runs)
    params = {"model": "simple_net", "model.width": "16", "optimizer.lr": "0.001", "world_size": "2", "device": "cpu"}
    assert params.items() <= good.params.items()
    tags = {"suite.verdict": "pass", "suite.commit": swept[2], "suite.dirty": "false", "suite.fault": "none"}
    assert tags.items() <= good.tags.items()
    assert all(good.tags[f"suite.{name}"] for name in ("paddle", "hardware", "shims", "key"))
    assert (bad.tags["suite.verdict"], bad.tags["suite.fault"]) == ("fail", "summed")
    assert "gradients" in bad.tags["suite.failed"].split()


def test_times_are_those_of_the_training(swept, runs):
    client, (first, second) = swept[0].client(), (run.info for run in runs)
    sweep = client.get_run(swept[1].verdict["run_id"]).info
    stamps = [point.timestamp for point in client.get_metric_history(first.run_id, "loss")]
    times = [sweep.start_time, first.start_time, *stamps, first.end_time, second.start_time, second.end_time]
    assert times == sorted(times)
    assert (len(set(stamps)), sweep.end_time) == (4, second.end_time)
    result = json.loads((artifacts(swept[0], first.run_id) / "result.json").read_text())
    assert [first.start_time, first.end_time] == [int(result[end] * 1000) for end in ("started", "ended")]


def test_a_runs_page_says_what_happened(swept, runs):
    client, done = swept[0].client(), swept[1]
    good, bad = (run.data.tags for run in runs)
    described = html.unescape(bad["mlflow.note.content"])
    assert described.startswith("**FAIL** gradients, step 0")
    assert all(part in described for part in (done.cases[1]["findings"][0]["message"], "To reproduce it: too long"))
    table = client.get_run(done.verdict["run_id"]).data.tags["mlflow.note.content"]
    assert all(f"/runs/{case['run_id']}?workflowType=machine_learning)" in table for case in done.cases)
    assert good["mlflow.runName"].startswith(f"{runs[0].info.run_id[:4]} none · baseline simple_net ")
    assert bad["mlflow.runName"].startswith(f"{runs[1].info.run_id[:4]} summed · simple_net ")
    assert all(good.values()) and all(client.search_model_versions()[0].tags.values())


def test_a_failing_check_has_its_error_at_each_step(swept, runs):
    points = swept[0].client().get_metric_history(runs[1].info.run_id, "step_error/gradients")
    assert {point.step: point.value for point in points} == pytest.approx(dict.fromkeys(range(4), 1), rel=1e-3)
    assert not any(name.startswith("step_error/") for name in runs[0].data.metrics)


def test_artifacts_hold_the_evidence_and_the_reports(swept, runs):
    project, done, _ = swept
    folder = artifacts(project, runs[0].info.run_id)
    assert folder.is_relative_to(project.path / "mlruns")
    held = {str(path.relative_to(folder)) for path in folder.rglob("*")}
    assert {"config.yaml", "record.json", "result.json", "logs/rank0.log", "logs/rank1.log"} <= held
    for name in "verdict.json", "report.md", "report.html", "junit.xml":
        assert (artifacts(project, done.verdict["run_id"]) / name).read_bytes() == (done.out / name).read_bytes()


def test_a_long_value_is_whole_in_the_config(swept, runs):
    assert LONG.startswith(runs[0].data.params["model.environment.LONG"])
    config = yaml.safe_load((artifacts(swept[0], runs[0].info.run_id) / "config.yaml").read_text())
    assert config["model"]["environment"]["LONG"] == LONG


def test_only_the_correct_run_was_recorded(swept):
    project, done, _ = swept
    good, bad = done.cases
    assert [version.run_id for version in project.client().search_model_versions()] == [good["run_id"]]
    assert ("Recorded as the baseline." in good["notes"], "Recorded as the baseline." in bad["notes"]) == (True, False)


def test_a_moved_store_still_gates_and_opens_its_artifacts(swept, runs, project):
    old, hidden = swept[0].path, swept[0].path.with_name("hidden")
    shutil.copytree(old / "mlruns", project.path / "mlruns", dirs_exist_ok=True)
    old.rename(hidden)
    try:
        done = project.suite("run", *TINY, "baseline.missing=error")
        assert check(project, runs[1].info.run_id).status == 1
        record = project.client().download_artifacts(runs[0].info.run_id, "record.json", str(project.temporary))
        assert not old.exists()
    finally:
        hidden.replace(old)
    assert done.status == 0, done
    assert finding(done.case, "drift")["message"] == f"identical to run {runs[0].info.run_id[:8]}"
    assert json.loads((project.temporary / record).read_text())["format"] == 4
