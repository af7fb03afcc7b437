"""What a script averages, evaluates and saves, and how it resumes."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.slow
SCRIPT = "model=script", "model.file=styles.py", "steps=3", "timing.enabled=false"
CHANGES = {"frozen_average": "no optimizer owns", "other_evaluation": "evaluation mode", "empty_checkpoint": "saved"}


@pytest.fixture(scope="module")
def recorded(with_scripts):
    project = with_scripts()
    assert project.suite("run", *SCRIPT, "model.args=evaluates saves", "baseline.missing=record").status == 0
    return project


@pytest.mark.parametrize("switch", [None, *CHANGES])
def test_drift_sees_beyond_the_training_step(recorded, switch):
    """The script looks for a file of that name, so that its settings stay the baseline's."""
    marker = recorded.write(switch or "nothing", "")
    case = recorded.suite("run", *SCRIPT, "model.args=evaluates saves", "model.reference_args=plain").case
    marker.unlink()
    assert finding(case, "gradients")["status"] == "pass"
    assert finding(case, "drift")["status"] == ("fail" if switch else "pass")
    assert CHANGES.get(switch, "identical") in finding(case, "drift")["message"]


@pytest.fixture(scope="module")
def resumed(with_scripts):
    rows = {
        "whole": "model.args=saves model.resume_args=resume",
        "forgetful": 'model.args=saves model.resume_args="resume forgets_optimizer"',
        "afresh": "model.args=saves model.resume_args=plain",
        "unsaved": "model.resume_args=resume",
        "untold": "model.args=saves",
    }
    return with_scripts().matrix(rows, *SCRIPT, "verify.resume=true")


def test_a_script_that_restores_its_state_passes_and_the_rest_is_a_note(resumed):
    assert resumed["whole"]["status"] == finding(resumed["whole"], "resume")["status"] == "pass", explained(
        resumed["whole"]
    )
    assert any("place in the data" in note for note in resumed["whole"]["notes"])


@pytest.mark.parametrize(("name", "lost"), [("forgetful", "moment1"), ("afresh", "weight")])
def test_state_that_is_not_restored_fails(resumed, name, lost):
    found = finding(resumed[name], "resume")
    assert (found["status"], found["step"]) == ("fail", 3)
    assert lost in found["message"]


@pytest.mark.parametrize(("name", "why"), [("unsaved", "saved no checkpoint"), ("untold", "model.resume_args")])
def test_a_resume_that_cannot_be_tried_is_not_a_pass(resumed, name, why):
    assert resumed[name]["status"] == "error"
    assert why in resumed[name]["reason"]
