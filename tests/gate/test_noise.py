"""A script that only rounds differently passes, though some of its gradients are zero or nearly cancel."""

from pathlib import Path

import pytest

from tests.support import explained, finding

SCRIPT = (Path(__file__).parent / "files/cancelling.py").read_text()
BIASES = {"centred": "head.bias", "norm": "first.bias", "attention": "first.bias"}


def write(project, change):
    project.write("train.py", SCRIPT.replace('CHANGE = "none"', f'CHANGE = "{change}"'))


def judged(project, kind, *overrides):
    script = "model=script", "model.file=train.py", f"model.args={kind}"
    case = project.suite("run", *script, "timing.enabled=false", *overrides).case
    return case, finding(case, "drift")


@pytest.mark.slow
def test_adams_steps_on_the_keys_bias_are_no_change_from_the_other_version(project):
    write(project, "none")
    project.commit("Begin")
    write(project, "rounding")
    case, drift = judged(project, "attention", "against=HEAD", "steps=2")
    assert (case["status"], drift["brief"]) == ("pass", "rounding only"), explained(case)


@pytest.mark.long
@pytest.mark.parametrize("kind", BIASES)
def test_a_first_baseline_passes_rounding_and_fails_a_small_change_in_the_same_tensor(project, kind):
    write(project, "none")
    judged(project, kind, "baseline.missing=record")
    assert project.suite("baseline", "export", "baselines").status == 0
    write(project, "rounding")
    case, drift = judged(project, kind, "baseline.dir=baselines")
    assert (case["status"], drift["brief"]) == ("pass", "rounding only"), explained(case)
    write(project, "real")
    case, drift = judged(project, kind, "baseline.dir=baselines")
    assert (drift["status"], drift["step"], drift["tensor"]) == ("fail", 0, BIASES[kind]), explained(case)


@pytest.mark.long
def test_a_promoted_run_has_its_noise_measured_at_its_commit(project):
    write(project, "none")
    project.commit("Begin")
    first, _ = judged(project, "attention", "verify.epochs=2")
    assert project.suite("baseline", "promote", first["run_id"], "--reason", "the first").status == 0
    write(project, "rounding")
    case, drift = judged(project, "attention", "verify.epochs=2")
    assert (case["status"], drift["brief"]) == ("pass", "rounding only"), explained(case)
    assert project.suite("check", case["run_id"]).status == 0
