"""`drift` covers the numbers that a script gives to a real logger, timings aside."""

import shutil
import sys

import pytest

from tests.support import explained, finding
from tests.toolkits.support import interpreter


@pytest.mark.long
@pytest.mark.parametrize("logger", ["mlflow", "visualdl"])
def test_a_score_that_changes_fails_and_a_time_does_not(with_scripts, empty_store, logger):
    project = with_scripts()
    shutil.copy(empty_store, project.path / "own.db")
    python = interpreter("SUITE_TEST_PADDLESEG_PYTHON") if logger == "visualdl" else sys.executable
    script = "model=script", "model.file=logging_numbers.py", f"model.args={logger}", f"python={python}"
    command = "run", *script, "strategy=single", "steps=2", "timing.enabled=false"
    command += ("baseline.missing=record",)
    for _ in range(2):
        case = project.suite(*command).case
        assert case["status"] == "pass", explained(case)
    assert finding(case, "drift")["brief"] == "identical"
    project.write("factor", "200")
    changed = finding(project.suite(*command).case, "drift")
    assert changed["status"] == "fail" and "score" in changed["message"]
