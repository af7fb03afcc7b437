"""`suite check`, and the choice among promoted runs."""

import json
import math

import pytest

from tests.store.support import artifacts, check, in_process, promote
from tests.support import finding


def test_a_sweep_gets_the_findings_that_it_had(stocked, swept, runs):
    then = json.loads((swept[0].path / "outputs/1/verdict.json").read_text())["cases"]
    done = check(stocked, runs.sweep)
    assert done.status == 1, done
    for old, new in zip(then, done.cases, strict=True):
        assert new["run_id"] == old["run_id"]
        assert [each for each in new["findings"] if each["check"] != "drift"] == [
            each for each in old["findings"] if each["check"] != "drift"
        ]


def test_an_infinite_loss_read_back_still_fails(stocked, runs):
    path = artifacts(stocked, runs.good) / "record.json"
    record = json.loads(path.read_text())
    record["ranks"][1]["steps"][3]["loss"] = math.inf
    path.write_text(json.dumps(record))
    done = check(stocked, runs.good)
    assert done.status == 1, done
    assert finding(done.case, "finite")["message"] == "the loss is inf on rank 1"
    assert finding(check(stocked, runs.infinite).case, "finite")["status"] == "fail"


def test_any_correct_run_can_be_named_as_the_baseline(stocked, runs):
    done = check(stocked, runs.again, "--baseline", runs.good)
    assert done.status == 0, done
    assert finding(done.case, "drift")["message"] == f"identical to run {runs.good[:8]}"
    assert runs.good in done.case["link"]
    assert check(stocked, runs.again, "--baseline", runs.summed).status == 2


def test_a_baseline_under_other_settings_is_not_compared(stocked, runs):
    done = check(stocked, runs.other_lr, "--baseline", runs.good)
    assert done.status == 3, done
    assert finding(done.case, "drift")["status"] == "inconclusive"
    assert done.case["reason"].endswith("other settings: optimizer.lr is 0.002, was 0.001")


@pytest.mark.parametrize(("text", "why"), [("{", "is damaged"), ('{"format": 99}', "has format 99")])
def test_a_record_that_cannot_be_read_is_refused_by_name(stocked, runs, text, why):
    promote(stocked, runs.good)
    (artifacts(stocked, runs.good) / "record.json").write_text(text)
    for judged in runs.good, runs.again:
        done = check(stocked, judged)
        assert done.status == 2, done
        assert done.stderr.startswith(f"suite: record.json of run {runs.good} {why}")


def test_missing_evidence_never_passes(stocked, runs):
    client = stocked.client()
    for run_id in runs.summed, runs.nan, runs.infinite, runs.crash:
        client.delete_run(run_id)
    done = check(stocked, runs.sweep)
    assert done.status == 3, done
    assert "had 7 cases, and the store holds 3" in done.stdout

    client.update_run(runs.again, "RUNNING")
    assert check(stocked, runs.again).status == 3
    (artifacts(stocked, runs.good) / "record.json").unlink()
    assert check(stocked, runs.good).status == 3


def promote_at(project, run_id, commit):
    """As if the run had been made at that commit."""
    path = artifacts(project, run_id) / "record.json"
    record = json.loads(path.read_text())
    record["case"]["tree"]["commit"] = commit
    path.write_text(json.dumps(record))
    assert promote(project, run_id).status == 0


def test_the_promotion_nearest_to_the_merge_base_serves(stocked, runs):
    def serving():
        origin = check(stocked, runs.good).case["baseline"]
        return origin["commit"], origin["note"]

    first, second, third = (stocked.commit(message) for message in ("first", "second", "third"))
    stocked.git("switch", "--quiet", "--create", "feature", second)
    own = stocked.commit("on the branch")
    for commit in second, first, third, own:
        promote_at(stocked, runs.again, commit)
    assert serving() == (second, "")

    stocked.git("switch", "--quiet", "main")
    assert serving() == (third, "")

    stocked.git("switch", "--quiet", "--orphan", "unrelated")
    stocked.commit("unrelated")
    assert serving() == (own, "No promoted run is an ancestor of the merge base: the newest serves.")


def test_a_revoked_or_deleted_run_gives_way_to_the_one_before(stocked, runs):
    promote(stocked, runs.good)
    promote(stocked, runs.again)
    assert check(stocked, runs.good).case["baseline"]["run_id"] == runs.again
    stocked.client().delete_run(runs.again)
    assert check(stocked, runs.good).case["baseline"]["run_id"] == runs.good
    in_process(stocked, "baseline", "revoke", runs.good)
    assert check(stocked, runs.good).case["baseline"] is None
