"""A script's buffers are verified even where its copy does not take the batches as its ranks do."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.long
RIGHT = ["counted", "fixed_global_batch", "synchronised counted"]
WRONG = {
    "counted other_momentum": "0._",
    "fixed_global_batch other_momentum": "0._",
    "counted centre_summed": "centre",
}


@pytest.fixture(scope="module")
def cases(with_example):
    rows = {words: f'model.args="{words}"' for words in [*RIGHT, *WRONG]}
    fixed = "model=script", "model.file=norms.py", "steps=2", "timing.enabled=false", "device=cpu"
    return with_example("script").matrix(rows, *fixed)


@pytest.mark.parametrize("words", RIGHT)
def test_right_buffers_pass(cases, words):
    assert cases[words]["status"] == finding(cases[words], "buffers")["status"] == "pass", explained(cases[words])


@pytest.mark.parametrize("words", WRONG)
def test_a_wrong_buffer_is_named(cases, words):
    first = cases[words]["findings"][0]
    assert (first["check"], first["status"], first["step"]) == ("buffers", "fail", 0), explained(cases[words])
    assert first["tensor"].startswith(WRONG[words])
