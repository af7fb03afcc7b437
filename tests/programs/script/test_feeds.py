"""However a script gets its data, its copies are given that data, and never its mistake."""

import pytest

from tests.support import explained, finding

RIGHT = [
    "arrays mixup",
    "queue short centred own_mean",
    "loader cropped counted",
]
WRONG = {
    "arrays mixup divided": ("gradients", 0),
    "shared_out mispaired": ("loss", 0),
    "loader weighted in_the_weights": ("gradients", 0),
    "loader centred summed_centre": ("loss", 1),
}
MORE_RIGHT = [
    *("constructed", "assigned", "lists", "host", "simple_queue short", "pool", "gathered", "drawn", "shared_out"),
    *("arrays one_sample", "arrays accumulates", "queue accumulates", "arrays centred", "arrays counted"),
    *("arrays fixed_total reshaped", "drawn fixed_total", "shared_out chunked", "loader mixup logs", "loader weighted"),
    *("sliced fixed_total", "listed", "skipping", "arrays centred own_mean"),
    *("loader workers cropped counted", "sliced counted", "arrays short logs | world_size=4"),
]
MORE_WRONG = {
    f"{words} divided": ("gradients", 0)
    for words in ("queue", "sliced", "drawn fixed_total", "shared_out chunked", "loader cropped counted")
}
UNVERIFIED = {"host host_count": "works out on the host", "listed own_loss": "other inputs than its ranks did"}


@pytest.fixture(scope="module")
def cases(swept):
    return swept("feeds.py", [*RIGHT, *WRONG])


@pytest.fixture(scope="module")
def more(swept):
    return swept("feeds.py", [*MORE_RIGHT, *MORE_WRONG, *UNVERIFIED])


def assert_verified(case):
    assert case["status"] == "pass", explained(case)
    assert {finding(case, check)["status"] for check in ("loss", "gradients", "update")} == {"pass"}


def assert_caught(case, check, step):
    assert (case["status"], finding(case, check)["status"], finding(case, check)["step"]) == ("fail", "fail", step)


@pytest.mark.slow
@pytest.mark.parametrize("words", RIGHT)
def test_a_right_script_is_verified(cases, words):
    assert_verified(cases[words])


@pytest.mark.slow
@pytest.mark.parametrize("words", WRONG)
def test_a_mistake_is_not_handed_over(cases, words):
    assert_caught(cases[words], *WRONG[words])


@pytest.mark.slow
def test_a_second_launch_is_owned_up_to(cases):
    assert [words for words in RIGHT if any("second launch" in note for note in cases[words]["notes"])] == RIGHT[-1:]


@pytest.mark.long
@pytest.mark.parametrize("words", MORE_RIGHT)
def test_other_styles_are_verified(more, words):
    assert_verified(more[words])


@pytest.mark.long
@pytest.mark.parametrize("words", MORE_WRONG)
def test_a_mistake_is_caught_in_other_styles(more, words):
    assert_caught(more[words], *MORE_WRONG[words])


@pytest.mark.long
@pytest.mark.parametrize("words", UNVERIFIED)
def test_what_a_copy_cannot_be_given_is_no_regression(more, words):
    assert more[words]["status"] == "error"
    assert UNVERIFIED[words] in more[words]["reason"]
