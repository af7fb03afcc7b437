"""A script is its own reference, however it is cut up."""

import pytest

from suite.report import wording
from suite.schema import storage
from suite.schema.verdict import CaseVerdict
from tests.support import explained, finding

pytestmark = pytest.mark.slow
RIGHT = [
    "mp=2 fused",
    "pp=2",
    "mp=2 hard_coded",
    "pp=2 hard_coded",
    "mp=2 pp=2 | world_size=4",
    "sharding=2 stage=2 | device=virtual",
    "sharding=2 stage=3 hard_coded | device=virtual",
    "sharding=2 main_grad | device=virtual",
    "mp=2 main_grad | device=virtual",
]
WRONG = {
    "mp=2 norm_over_a_slice": ("loss", ""),
    "mp=2 fused scaled_by_local_width": ("loss", ""),
    "pp=2 divided_twice": ("gradients", "0.50 times"),
    "mp=2 not_wrapped": ("update", "another clipping norm"),
    "sharding=2 stage=2 fp16 | device=virtual": ("gradients", "scale_in_opt"),
    "mp=2 sharded_by_rank": ("data", "was fed other data"),
    "sharding=2 stage=3 decay_by_name | device=virtual": ("update", "slice@NAME"),
}
UNKNOWN = "mp=2 fused unusual"


@pytest.fixture(scope="module")
def cases(swept):
    return swept("layouts.py", [*RIGHT, *WRONG, UNKNOWN], "steps=2")


@pytest.mark.parametrize("words", RIGHT)
def test_a_right_layout_is_verified(cases, words):
    assert cases[words]["status"] == "pass", explained(cases[words])
    assert {finding(cases[words], check)["status"] for check in ("loss", "gradients", "update")} == {"pass"}


def test_a_verified_layout_is_not_called_partly_checked(cases):
    case = storage.adapter(CaseVerdict).validate_python([cases["pp=2"]])[0]
    assert "reduction" in case.unchecked and not wording.partly_checked(case)


def test_only_the_shims_that_a_script_calls_are_named(cases):
    assert cases["mp=2 fused"]["shims"] == ["gloo_groups", "tensor_parallel"]
    assert "gloo_p2p" in cases["pp=2"]["shims"]


@pytest.mark.parametrize("words", WRONG)
def test_a_mistake_fails_at_step_0(cases, words):
    check, said = WRONG[words]
    found = finding(cases[words], check)
    assert (cases[words]["status"], found["status"], found["step"]) == ("fail", "fail", 0)
    assert said in found["message"]


def test_a_layout_that_cannot_be_established_is_no_failure(cases):
    assert cases[UNKNOWN]["status"] == "error"
    assert "qkv.weight may hold several weights" in cases[UNKNOWN]["reason"]
