"""Whole jobs on real ranks."""

import pytest

from tests.support import explained, finding

JOB = "model=script", "model.file=whole_jobs.py", "steps=3", "timing.enabled=false", "verify.epochs=3"
RIGHT = (
    *("accumulates unfreezes made_anew", "composed freezes workers", "lists new_optimizer", "tensors new_head"),
    *("stream", "own_sampler", "own_share", "no_loader unfreezes", "prefetched", "high_level", "knows_its_tests"),
    *("peeks", "scores_training"),
)
SHORT = {
    "endless": "no epochs to shorten",
    "one_epoch": "1 epoch, 1 evaluation and 1 save. The script ends there",
    "never_evaluates": "No evaluation was reached",
    "needs_many_batches": "cannot live with short data sets, even alone, as rank",
    "evaluates_for_ever": "it was stopped after",
    "own_share uneven evened_out": "gets through a real epoch",
}
BROKEN = {"breaks_on_ranks": "rank 1 raised KeyError", "own_share uneven": "collective"}
BROUGHT_FORWARD = "endless | model.miniature_args=evaluates_often"


def reached(case):
    return [case["followed"][each] for each in ("epochs", "evaluations", "saves", "repeated")]


def test_copies_follow_a_layer_that_is_unfrozen_and_a_skipped_update_is_named(swept):
    right, wrong = swept("whole_jobs.py", ["accumulates unfreezes", "rank_1_skips"], "verify.epochs=3").values()
    assert (right["status"], right["warnings"], reached(right)) == ("pass", [], [3, 3, 3, True]), explained(right)
    first = wrong["findings"][0]
    assert (first["check"], first["epoch"], first["step"], first["rank"]) == ("completion", 0, 2, 1)
    assert "rank 1 made no update where rank 0 made one" in first["message"]


@pytest.fixture(scope="module")
def cases(swept):
    return swept("whole_jobs.py", [*RIGHT, *SHORT, BROUGHT_FORWARD, *BROKEN], "verify.epochs=3", "timeout=30")


@pytest.mark.long
@pytest.mark.parametrize("words", RIGHT)
def test_a_right_job_is_followed_through_three_epochs(cases, words):
    case = cases[words]
    assert (case["status"], reached(case)) == ("pass", [3, 3, 3, True]), (explained(case), case["followed"])


@pytest.mark.long
@pytest.mark.parametrize("words", SHORT)
def test_what_is_never_reached_is_said_and_is_no_fault(cases, words):
    assert (cases[words]["status"], cases[words]["warnings"]) == ("pass", []), explained(cases[words])
    assert SHORT[words] in cases[words]["followed"]["text"]


@pytest.mark.long
def test_arguments_bring_an_evaluation_forward(cases):
    assert (cases[BROUGHT_FORWARD]["status"], cases[BROUGHT_FORWARD]["followed"]["evaluations"]) == ("pass", 3)


@pytest.mark.long
@pytest.mark.parametrize("words", BROKEN)
def test_a_breakdown_at_an_epochs_end_fails_if_the_script_gets_through_alone(cases, words):
    found = finding(cases[words], "completion")
    assert (found["status"], found["miniature"]) == ("fail", True)
    assert BROKEN[words] in found["message"]


@pytest.mark.long
def test_a_change_beyond_the_first_epoch_is_red_against_a_version_a_run_and_a_file(with_scripts):
    project = with_scripts()
    project.commit("Start")
    recorded = project.suite("run", *JOB, "baseline.missing=record")
    assert recorded.status == 0, recorded
    project.edit("whole_jobs.py", '"no_eval_mode" not in WITH', "False")
    dropped = project.suite("run", *JOB)
    first = dropped.case["findings"][0]
    assert (dropped.status, first["check"], first["miniature"]) == (1, "drift", True), dropped
    assert project.suite("check", dropped.case["run_id"]).status == 1
    project.git("checkout", "whole_jobs.py")
    assert project.suite("baseline", "export", "baselines").status == 0
    assert project.suite("run", *JOB, "baseline.dir=baselines", "baseline.missing=error").status == 0
    project.edit("whole_jobs.py", '"frozen_schedule" not in WITH or ', "")
    frozen = project.suite("run", *JOB, "against=HEAD")
    first = frozen.case["findings"][0]
    assert (frozen.status, first["check"], first["epoch"]) == (1, "drift", 2), frozen
    assert first["step"] == 7  # the first loss after an update at another rate
    assert project.suite("baseline", "promote", frozen.case["run_id"], "--reason", "meant").status == 0
