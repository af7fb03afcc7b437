"""Where rounding could hide a fault in a script, a launch in a wider precision decides."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.slow
RIGHT = {"": "float64", "bf16": "float"}
WRONG = {"halved": "0.50 times", "slight": "in float64, ", "bf16 slight": "in float32, ", "bf16 no_all_reduce": ""}


@pytest.fixture(scope="module")
def cases(with_example):
    rows = {
        words: f'model.args="{words}" device={"virtual" if "bf16" in words else "cpu"}'
        for words in [*RIGHT, *WRONG, "only_float32"]
    }
    fixed = "model=script", "model.file=touchy.py", "steps=2", "timing.enabled=false"
    return with_example("script").matrix(rows, *fixed)


@pytest.mark.parametrize("words", RIGHT)
def test_healthy_code_passes(cases, words):
    found = finding(cases[words], "gradients")
    assert cases[words]["status"] == "pass", explained(cases[words])
    assert f"repeated in {RIGHT[words]}" in found["message"]
    assert found["limit"] <= 1e-3


@pytest.mark.parametrize("words", WRONG)
def test_a_fault_is_caught_even_within_the_rounding(cases, words):
    found = finding(cases[words], "gradients")
    assert (found["status"], found["step"], found["tensor"]) == ("fail", 0, "first.weight"), explained(cases[words])
    assert WRONG[words] in found["message"]


def test_a_script_that_cannot_be_widened_says_why(cases):
    case = cases["only_float32"]
    assert case["status"] == "error", explained(case)
    assert "could not be repeated in float64" in case["reason"] and "the data must be float32" in case["reason"]
    assert "gradients" in case["remedy"][-1]
