"""Real ranks evaluate in one style after each step. Each evaluation is judged by itself."""

from dataclasses import replace

import pytest

from suite.checks import evaluation
from suite.schema.results import CaseFolder
from tests.support import explained, finding

RIGHT = (
    *("right", "among_other_numbers", "own_shard_beside_total", "by_hand", "on_rank_0", "with_progress"),
    *("metric_then_reduced", "with_average"),
)
RANDOM = {"with_dropout": "other outputs", "with_augmentation": "other outputs", "in_other_batches": "other batches"}
WRONG = {
    "padding": "one sample of 21 was counted twice",
    "padding_with_average": "counted twice",
    "padding_unnamed": "counted twice",
    "padding_in_checkpoint": "score is",
    "one_shard": "from one rank only, as rank 0 evaluated 11 of 21 samples",
    "one_shards_metric": "Auc is",
    "mean_of_means": "11 and 10 samples",
    "shared_out_at_the_start": "a mean of their means",
    "not_divided": "summed, and not divided",
    "dropped": "4 samples of 20 were left out",
    "average_on_rank_0": "different values of 0.weight",
    "wrong_count": "wrong count",
}


def judged(project, styles, *words):
    """The case, and each style's finding. The last evaluation follows the last step."""
    script = "model=script", "model.file=evaluating.py", f"model.args={' '.join([*words, *styles])}"
    done = project.suite("run", *script, f"steps={len(styles)}", "verify.epochs=0", "timing.enabled=false")
    (folder,) = done.out.glob("sweeps/*/*/")
    record = CaseFolder(folder).record()
    by_step = ([each for each in record.evaluations if each.step == step] for step in range(len(styles)))
    found = (evaluation.check(replace(record, evaluations=each))[0] for each in by_step)
    assert finding(done.case, "gradients")["status"] == "pass", explained(done.case)
    return done, dict(zip(styles, found, strict=True))


@pytest.fixture(scope="module")
def project(with_scripts):
    return with_scripts()


@pytest.fixture(scope="module")
def plain(project):
    return judged(project, [*RIGHT, "unnamed", *RANDOM, *WRONG])


@pytest.mark.parametrize("style", [*RIGHT, "unnamed"])
def test_a_right_result_passes(plain, style):
    assert plain[1][style].status == "pass", plain[1][style]


@pytest.mark.parametrize("style", RANDOM)
def test_a_result_that_may_rightly_differ_is_not_judged(plain, style):
    assert plain[1][style].status == "skipped" and RANDOM[style] in plain[1][style].message


@pytest.mark.parametrize("style", WRONG)
def test_a_wrong_result_fails_with_its_line_and_cause(plain, style):
    found = plain[1][style]
    assert found.status == "fail" and WRONG[style] in found.message and "evaluating.py:" in found.message, found


def test_the_case_fails_and_its_results_are_in_the_store(project, plain):
    done = plain[0]
    assert done.status == 1 and finding(done.case, "evaluation")["step"] == len(RIGHT) + len(RANDOM) + 1
    history = project.client().get_metric_history
    (ranks, *_), (alone, *_) = (history(done.case["run_id"], f"{each}/accuracy") for each in ("evaluation", "alone"))
    assert 0 < ranks.value == alone.value < 100


@pytest.mark.long
def test_each_ranks_own_statistics_are_a_remark_and_hide_no_missing_exchange(project):
    _, found = judged(project, ["right", "on_rank_0", "by_hand", "one_shard"], "norm")
    assert [each.status for each in found.values()] == ["skipped", "pass", "skipped", "fail"]
    assert "its own 1._mean" in found["right"].message


@pytest.mark.long
def test_a_single_copy_on_the_global_batch_judges_named_results(project):
    _, found = judged(project, [*RIGHT, "padding", "mean_of_means"], "sync_norm")
    assert [each.status for each in found.values()] == ["pass"] * len(RIGHT) + ["fail"] * 2


@pytest.mark.long
def test_fit_and_split_models_raise_no_alarm_and_are_checked(swept):
    right = ["fit", "tensor", "pipeline", "sharded | device=virtual"]
    cases = swept("fitting.py", [*right, "tensor summed"], "verify.epochs=0")
    for name in right:
        assert cases[name]["status"] == finding(cases[name], "evaluation")["status"] == "pass", (name, cases[name])
    assert "summed, and not divided" in finding(cases["tensor summed"], "evaluation")["message"]


@pytest.mark.long
def test_drift_sees_a_result_that_goes_only_to_logging_and_keeps_no_secret(with_scripts):
    project = with_scripts()
    project.edit("evaluating.py", 'log.info("validation', 'log.info(sys.argv[-1] + " 0.123456, validation')
    script = (
        "model=script",
        "model.file=evaluating.py",
        'model.args="by_hand among_other_numbers --password opensesame"',
    )
    command = "run", *script, "steps=2", "verify.epochs=0", "timing.enabled=false", "baseline.missing=record"
    assert project.suite(*command).status == project.suite("baseline", "export", "baselines").status == 0
    again = project.suite(*command, "baseline.dir=baselines")
    assert finding(again.case, "drift")["brief"] == "identical", explained(again.case)
    stored = [*project.path.glob("baselines/*"), *again.out.rglob("*.json"), project.path / "mlruns/mlflow.db"]
    assert [path for path in stored if b"opensesame" in path.read_bytes()] == []
    project.edit("evaluating.py", '%.6f", total / count', '%.6f", total / (count - 1)')
    changed = project.suite(*command, "baseline.dir=baselines").case
    assert finding(changed, "evaluation")["status"] == "pass"
    assert "the logged number validation loss is" in finding(changed, "drift")["message"]
