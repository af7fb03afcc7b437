"""What a script averages, evaluates and saves."""

import pytest

from tests.support import finding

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
