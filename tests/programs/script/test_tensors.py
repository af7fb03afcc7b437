"""Scripts whose layout fleet does not know."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.slow
RIGHT = ["weights", "batches", "batches own_parts", "batches own_parts weights | world_size=4"]
WRONG = ["weights wrong", "batches own_parts wrong"]


@pytest.fixture(scope="module")
def cases(swept):
    return swept("tensors.py", [*RIGHT, *WRONG, "by_hand"], "steps=2")


@pytest.mark.parametrize("words", RIGHT + WRONG)
def test_distributed_tensors_are_verified_whatever_their_mesh_is_called(cases, words):
    case, status = cases[words], "pass" if words in RIGHT else "fail"
    assert (case["status"], finding(case, "gradients")["status"]) == (status, status), explained(case)
    assert finding(case, "data")["status"] == finding(case, "update")["status"] == "pass"


def test_a_model_that_is_cut_up_by_hand_is_no_failure(cases):
    assert cases["by_hand"]["status"] == "error"
    assert "each rank holds only a part of 0.weight" in cases["by_hand"]["reason"]
