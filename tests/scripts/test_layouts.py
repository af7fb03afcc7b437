"""A script is its own reference, however it is cut up."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.slow
RIGHT = [
    "mp=2 fused",
    "pp=2",
    "mp=2 pp=2 | world_size=4",
    "sharding=2 stage=2 | device=virtual",
    "sharding=2 stage=3 | device=virtual",
    "sharding=2 main_grad | device=virtual",
    "mp=2 main_grad | device=virtual",
]
WRONG = {
    "mp=2 norm_over_a_slice": ("loss", ""),
    "pp=2 divided_twice": ("gradients", "0.50 times"),
    "mp=2 not_wrapped": ("update", "another clipping norm"),
    "mp=2 sharded_by_rank": ("data", "was fed other data"),
    "sharding=2 stage=3 decay_by_name | device=virtual": ("update", "slice@NAME"),
}
UNKNOWN = "mp=2 fused norm_over_a_slice"


@pytest.fixture(scope="module")
def cases(swept):
    return swept("layouts.py", [*RIGHT, *WRONG, UNKNOWN], "steps=2")


@pytest.mark.parametrize("words", RIGHT)
def test_a_right_layout_is_verified(cases, words):
    assert cases[words]["status"] == "pass", explained(cases[words])
    assert {finding(cases[words], check)["status"] for check in ("loss", "gradients", "update")} == {"pass"}


@pytest.mark.parametrize("words", WRONG)
def test_a_mistake_fails_at_step_0(cases, words):
    check, said = WRONG[words]
    found = finding(cases[words], check)
    assert (cases[words]["status"], found["status"], found["step"]) == ("fail", "fail", 0)
    assert said in found["message"]


def test_a_layout_that_cannot_be_established_is_no_failure(cases):
    assert cases[UNKNOWN]["status"] == "error"
    assert "qkv.weight may hold several weights" in cases[UNKNOWN]["reason"]
