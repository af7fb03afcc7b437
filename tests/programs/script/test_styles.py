"""Ordinary practice in data-parallel scripts raises no alarm, and is verified wherever a copy can follow it."""

import pytest

from tests.support import explained, finding

pytestmark = pytest.mark.slow
VERIFIED = [
    "workers own_clip evaluates teacher",
    "iterable own_optimizer",
    "synchronised",
    "counted",
    "logs_loss scaled_rate short_epochs",
    "fixed_global_batch",
    "own_noise own_files",
    "divided_then_summed",
    "own_shuffle schedule_per_rank | strategy=sync_batch_norm",
    "needs_ranks | model.reference_args=plain",
    "fp16 own_clip | device=virtual",
    "bf16 O2 own_clip | device=virtual",
    "converted peeks",
    "sliced_by_hand",
    "no_loader",
]
SKIPPED = {
    "needs_ranks": "model.reference_args",
    "synchronised ragged": "depends on padding",
    "counted teacher": "each rank has its own",
}
MISTAKES = {
    "divided": ("gradients", "0.50 times"),
    "counted divided": ("gradients", "0.50 times"),
    "unsharded": ("data", "no distributed sampler"),
    "rate_by_rank": ("replicas", "learning rate"),
    "own_optimizer odd_rank": ("update", "2.00 times"),
}


@pytest.fixture(scope="module")
def cases(swept):
    return swept("styles.py", [*VERIFIED, *SKIPPED, *MISTAKES])


@pytest.mark.parametrize("words", VERIFIED)
def test_sound_practice_is_verified(cases, words):
    assert cases[words]["status"] == "pass", explained(cases[words])
    assert {finding(cases[words], check)["status"] for check in ("loss", "gradients", "update")} == {"pass"}


@pytest.mark.parametrize("words", SKIPPED)
def test_what_a_copy_cannot_follow_is_unverified_with_the_reason(cases, words):
    assert (cases[words]["status"], finding(cases[words], "update")["status"]) == ("error", "pass")
    assert SKIPPED[words] in cases[words]["unchecked"]["gradients"]


@pytest.mark.parametrize("words", MISTAKES)
def test_a_mistake_fails_at_its_first_step(cases, words):
    check, said = MISTAKES[words]
    found = finding(cases[words], check)
    assert (cases[words]["status"], found["status"], found["step"]) == ("fail", "fail", 0)
    assert said in found["message"]


@pytest.mark.parametrize(
    ("number", "said"), [(4, "0.02 on the ranks, and 0.01"), (8, "moves twice for each update"), (8, "same samples")]
)
def test_what_some_do_on_purpose_is_a_note(cases, number, said):
    assert any(said in note for note in cases[VERIFIED[number]]["notes"])


def test_a_sound_sampler_gets_no_note(cases):
    assert not any("same samples" in note for words in VERIFIED[:8] for note in cases[words]["notes"])
