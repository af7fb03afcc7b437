"""Large tensors are compared by digest and by sketch, and the least faults still show."""

from pathlib import Path

import pytest

from tests.support import explained, finding

ONE_ELEMENT = "differs in element 123456 alone"
WRONG = {
    "exchange scale 1.2e-5": ("reduction", "1.000012 times"),
    "exchange element 1.2e-5": ("reduction", ONE_ELEMENT),
    "gradient element 3e-5": ("gradients", ONE_ELEMENT),  # rounding widens this limit to 1.9e-5
    "update element 1.2e-5": ("update", ONE_ELEMENT),
}
NEARLY = "gradient scale 8e-6"


def swept(project, variants, *overrides):
    project.write("wide.py", Path(__file__).with_name("files").joinpath("wide.py").read_text())
    rows = {each: f'model.args="{each}"' for each in variants}
    return project.matrix(rows, "model=script", "model.file=wide.py", "steps=2", "timing.enabled=false", *overrides)


@pytest.fixture(scope="module")
def cases(new_project):
    return swept(new_project(), [*WRONG, NEARLY], "device=cpu")


@pytest.mark.slow
@pytest.mark.parametrize("words", WRONG)
def test_the_least_fault_keeps_its_step_rank_tensor_size_and_hint(cases, words):
    (check, hint), size = WRONG[words], pytest.approx(float(words.split()[-1]), rel=0.03)
    assert {each["check"] for each in cases[words]["findings"] if each["status"] == "fail"} == {check}
    found = finding(cases[words], check)
    assert (found["step"], found["rank"], found["tensor"], found["observed"]) == (1, 0, "2.weight", size)
    assert hint in found["message"]


@pytest.mark.slow
def test_an_error_below_the_limit_passes_and_is_still_reported(cases):
    assert cases[NEARLY]["status"] == "pass", explained(cases[NEARLY])
    assert finding(cases[NEARLY], "gradients")["observed"] == pytest.approx(8e-6, rel=0.03)


@pytest.mark.long
def test_the_least_faults_in_half_precision(project):
    failing = {"4.5e-3 float16": True, "3.5e-3 float16": False, "3.5e-2 bfloat16": True, "2.5e-2 bfloat16": False}
    cases = swept(project, [f"gradient scale {each}" for each in failing], "device=virtual")
    for fails, case in zip(failing.values(), cases.values(), strict=True):
        assert finding(case, "gradients")["status"] == ("fail" if fails else "pass"), explained(case)
