"""`suite baseline`, on real runs."""

import json

import pytest

from tests.store.support import TINY, artifacts, check, in_process, promote
from tests.support import wait_for


def listing(project):
    return in_process(project, "baseline", "list").stdout


def export(project):
    return in_process(project, "baseline", "export", "baselines")


def exported(project):
    (path,) = (project.path / "baselines").iterdir()
    return path


def assert_refused(project, run_id, why):
    done = promote(project, run_id)
    assert done.status == 2, done
    assert why in done.stderr
    assert listing(project) == "No run has been promoted.\n"


def test_the_list_says_who_promoted_and_revoked_what_and_why(stocked, runs):
    stocked.commit("start")
    stocked.git("config", "user.name", "Lin")
    assert promote(stocked, runs.good, "the first").status == 0
    assert promote(stocked, runs.again, "a mistake").status == 0
    assert f"current  {runs.again}" in listing(stocked)
    assert f"earlier  {runs.good}" in listing(stocked)

    stocked.git("config", "user.name", "Wei")
    assert in_process(stocked, "baseline", "revoke", runs.again, "--reason", "wrong branch").status == 0
    listed = listing(stocked)
    assert f"current  {runs.good}" in listed
    assert f"revoked  {runs.again}" in listed
    assert "promoted by Lin: a mistake" in listed
    assert "revoked by Wei: wrong branch" in listed
    assert in_process(stocked, "baseline", "revoke", runs.again).status == 2


@pytest.mark.parametrize(
    ("run", "why"),
    [("summed", "gradients failed"), ("nan", "failed"), ("infinite", "failed"), ("crash", "completion failed")],
)
def test_a_wrong_run_is_refused_whatever_its_tags_say(stocked, runs, run, why):
    run_id, client = getattr(runs, run), stocked.client()
    client.set_tag(run_id, "suite.verdict", "pass")
    client.set_tag(run_id, "suite.failed", "")
    client.set_terminated(run_id, "FINISHED")
    assert_refused(stocked, run_id, why)


def test_a_sweep_is_promoted_whole_or_not_at_all(stocked, runs):
    assert_refused(stocked, runs.sweep, runs.summed)


@pytest.mark.parametrize("status", ["KILLED", "RUNNING"])
def test_a_run_that_did_not_end_is_refused(stocked, runs, status):
    stocked.client().update_run(runs.good, status)
    assert_refused(stocked, runs.good, "killed")


@pytest.mark.slow
def test_a_terminated_command_leaves_nothing_to_promote(project):
    process = project.start("run", *TINY, "fault=hang", "timeout=600", "baseline.missing=record")
    try:
        wait_for(lambda: list(process.out.glob("sweeps/*/000/config.yaml")))
    finally:
        process.terminate()
    done = project.finish(process)
    for run_id in done.verdict["run_id"], done.case["run_id"]:
        assert project.client().get_run(run_id).info.status == "KILLED"
        assert_refused(project, run_id, "killed")
        assert check(project, run_id).status == 3


def test_a_killed_sweep_is_refused_though_its_cases_so_far_passed(stocked, runs):
    client = stocked.client()
    for run_id in runs.summed, runs.nan, runs.infinite, runs.crash:
        client.delete_run(run_id)
    client.set_terminated(runs.sweep, "KILLED")
    assert_refused(stocked, runs.sweep, "killed")


def test_a_run_that_lacks_its_last_step_is_refused(stocked, runs):
    path = artifacts(stocked, runs.good) / "record.json"
    record = json.loads(path.read_text())
    record["ranks"][1]["steps"].pop()
    path.write_text(json.dumps(record))
    assert_refused(stocked, runs.good, "rank 1 reported 3 of 4 steps")


def test_an_unknown_run_and_an_empty_reason_are_refused(stocked, runs):
    assert_refused(stocked, "0" * 32, "There is no run")
    assert_refused(stocked, "x' or '1'='1", "There is no run")
    assert promote(stocked, runs.good, " ").status == 2


def test_export_is_stable_when_nothing_moved(stocked, runs):
    promote(stocked, runs.good, "理由")
    assert export(stocked).stdout.startswith("wrote baselines/simple_net-data_parallel-2-cpu-")
    text = exported(stocked).read_text()
    assert '"reason": "理由"' in text
    assert str(stocked.path.parent.parent) not in text
    assert len(text) < 20_000

    promote(stocked, runs.again)
    assert export(stocked).stdout.startswith("unchanged")
    assert exported(stocked).read_text() == text


def test_export_replaces_the_file_of_a_revoked_run(stocked, runs):
    promote(stocked, runs.good)
    promote(stocked, runs.again)
    export(stocked)
    in_process(stocked, "baseline", "revoke", runs.again)
    export(stocked)
    assert json.loads(exported(stocked).read_text())["origin"]["run_id"] == runs.good

    in_process(stocked, "baseline", "revoke", runs.good)
    export(stocked)
    assert list((stocked.path / "baselines").iterdir()) == []


def test_export_of_nothing_is_an_error(stocked):
    done = export(stocked)
    assert (done.status, done.stderr) == (3, "suite: No run has been promoted, so there is nothing to export.\n")


@pytest.mark.parametrize(("text", "why"), [("<<<<<<< HEAD", "is damaged"), ('{"format": 99}', "Upgrade the suite")])
def test_export_never_overwrites_a_file_that_it_cannot_read(stocked, runs, text, why):
    promote(stocked, runs.good)
    export(stocked)
    exported(stocked).write_text(text)
    done = export(stocked)
    assert done.status == 2
    assert exported(stocked).name in done.stderr
    assert why in done.stderr
    assert exported(stocked).read_text() == text
