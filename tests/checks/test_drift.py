from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from suite.checks import drift
from suite.checks.drift import kinds
from suite.schema.record import Summary
from suite.trace.arrays import sketch
from tests.records import STEPS, baseline_of, healthy
from tests.traces import LAST, SUMMARISED, Run, verdict, warned


def judged(baseline=None, **trace):
    moved = replace(healthy().trace, digests=["other"] * STEPS, **trace)
    return drift.check(healthy(trace=moved), baseline or baseline_of(healthy()))[0]


def losses(by, steps):
    old = healthy().trace.losses
    return old | {1: [loss + by * (step in steps) for step, loss in enumerate(old[1])]}


def summaries(step, **changes):
    old = healthy().trace.summaries["gradient w"]
    return {"gradient w": [each._replace(**changes) if each.step == step else each for each in old]}


def test_the_same_bits_are_identical():
    assert drift.check(healthy(), baseline_of(healthy()))[0].message.startswith("identical")


def folded(**trace):
    return healthy(trace=replace(healthy().trace, digests=["folded"] * STEPS, hashing="folded", **trace))


def test_a_baseline_made_with_dropout_off_cannot_judge_a_run_that_has_dropout():
    old = baseline_of(healthy(trace=replace(healthy().trace, masks="off")))
    assert judged(old, losses=losses(0.1, range(STEPS)), masks="recorded").status == "skipped"
    assert judged(old, losses=losses(0.1, range(STEPS))).status == "fail"
    assert judged(losses=losses(0.1, range(STEPS)), masks="recorded").status == "fail"


def test_digests_that_were_made_another_way_are_neither_identical_nor_a_change():
    old = baseline_of(healthy())
    assert drift.check(folded(), old)[0].status == "pass"
    assert drift.check(folded(), old)[0].brief == "same losses"
    assert drift.RECORD_AGAIN in drift.uncompared(folded(), old)
    assert drift.check(folded(summaries=summaries(3, norm=1.5)), old)[0].status == "fail"


def test_rounding_passes_and_says_so():
    finding = judged(losses=losses(1e-6, range(STEPS)), summaries=summaries(3, norm=1.000002))
    assert (finding.status, finding.message[:13]) == ("pass", "rounding only")


@given(st.sets(st.integers(0, STEPS - 1), min_size=1))
def test_one_differing_step_fails_and_so_do_all_but_one(steps):
    finding = judged(losses=losses(1e-3, steps))
    assert (finding.status, finding.step, finding.rank) == ("fail", min(steps), 1)


@pytest.mark.parametrize("change", [{"norm": 1.001}, {"first": 0.501}, {"norm": float("nan")}])
def test_a_tensor_that_moves_is_named(change):
    finding = judged(summaries=summaries(4, **change))
    assert (finding.status, finding.step, finding.tensor) == ("fail", 4, "w")


def test_only_the_baselines_envelope_widens_the_limit():
    wide = [1e-3] * STEPS
    assert judged(losses=losses(1e-3, [5]), loss_envelope=wide).status == "fail"
    baseline = baseline_of(healthy(trace=replace(healthy().trace, loss_envelope=wide)))
    assert judged(baseline, losses=losses(1e-3, [5])).status == "pass"


def test_a_short_run_is_never_compared_on_shared_steps():
    short = healthy(ranks=[replace(rank, steps=rank.steps[:5]) for rank in healthy().ranks])
    assert drift.check(short, baseline_of(healthy()))[0].status == "skipped"


def test_an_edited_setting_is_named():
    finding = drift.check(healthy("optimizer.lr=0.002"), baseline_of(healthy()))[0]
    assert finding.status == "fail"
    assert "optimizer.lr is 0.002, was 0.001" in finding.message


def test_a_buffer_that_moves_is_named():
    old = Run().with_("buffer norm._variance")
    finding = verdict(old.scaled("buffer", 1.2, other_bits=0), old)
    assert (finding.status, finding.step, finding.tensor) == ("fail", 0, "norm._variance")
    assert "the buffer norm._variance has norm" in finding.message


def test_a_new_buffer_fails_even_beside_rounding():
    finding = verdict(Run().with_("buffer scale").rounded(), Run())
    assert (finding.status, finding.message[-23:]) == ("fail", "the buffer scale is new")


@given(st.integers(0, LAST))
def test_digests_that_differ_with_nothing_measured_are_never_rounding(step):
    finding = verdict(Run().other_bits(step), Run())
    assert (finding.status, finding.step) == ("fail", step)


def test_another_processors_projections_do_not_account_for_a_digest():
    new = Run().other_bits(0).changed("gradient", lambda each: each._replace(first=each.first * (1 + 1e-7)))
    assert verdict(new, Run()).status == "fail"


def test_a_running_mean_that_follows_a_noisy_bias_is_no_change():
    old = Run().with_("buffer norm._mean")
    assert verdict(old.rounded().scaled("buffer", 1.1, start=1), old).brief == "rounding only"
    assert verdict(old.rounded().scaled("buffer", 1.1), old).status == "fail"
    assert verdict(old.scaled("buffer", 1.1, start=3, other_bits=3), old).step == 4


class TestAgainstABaselineWithoutBuffers:
    old, new = Run(unwatched=("buffer",)), Run().with_("buffer norm._variance", "learning rate Adam")

    def test_unchanged_code_is_identical_without_a_warning(self):
        assert (verdict(self.new, self.old).brief, warned(self.new, self.old)) == ("identical", "")

    def test_a_change_in_buffers_alone_fails(self):
        finding = verdict(self.new.other_bits(0), self.old)
        assert finding.status == "fail"
        assert "a tensor has other bits" in finding.message

    def test_rounding_passes_and_says_what_it_could_not_see(self):
        assert verdict(self.new.rounded(), self.old).brief == "rounding only"
        assert "did not compare new buffers" in warned(self.new.rounded(), self.old)

    def test_what_lies_beside_training_is_identical_and_said_to_be_uncompared(self):
        new = self.new.with_("saved model.pdparams")
        assert verdict(new, self.old).brief == "identical"
        assert "did not compare new saved objects" in warned(new, self.old)


@pytest.mark.parametrize("perturbed_run", [False, True])
@given(start=st.integers(1, LAST))
def test_the_allowance_grows_only_from_the_first_step_that_differs(perturbed_run, start):
    old = Run(perturbed_run=perturbed_run)
    finding = verdict(old.scaled("update", 0.85, start, other_bits=start), old)
    assert (finding.status, finding.step) == ("fail", min(step for step in SUMMARISED if step >= start))


def test_a_difference_in_a_buffer_does_not_start_the_growth():
    old = Run().with_("buffer norm._variance")
    new = old.scaled("buffer", 1 + 1e-7, other_bits=0).scaled("update", 0.85, start=16)
    assert verdict(new, old).step == 16


@pytest.mark.parametrize("perturbed_run", [False, True])
@given(start=st.integers(0, LAST))
def test_rounding_may_grow_from_whichever_step_it_starts_at(perturbed_run, start):
    assert (
        verdict(Run(perturbed_run=perturbed_run).rounded(start, growth=1.8), Run(perturbed_run=perturbed_run)).brief
        == "rounding only"
    )


def test_a_learning_rate_is_held_tightly_however_early_rounding_began():
    old = Run().with_("learning rate Adam")
    finding = verdict(old.rounded().scaled("learning rate", 0.85, start=16), old)
    assert (finding.status, finding.step) == ("fail", 16)


@pytest.mark.parametrize(
    ("scaled", "words"),
    [
        (["loss", "gradient", "update", "buffer"], "(0.5 times as large), and every gradient is 0.5 times what it was"),
        (["gradient", "update", "moment1"], ": every gradient is 0.5 times what it was"),
        (["learning rate", "update"], ": the learning rate of Adam is 0.25, and was 0.5"),
        (["update", "extra"], ": every weight's update is 0.5 times what it was: did the learning rate change?"),
        (["gradient b", "update"], ": the gradient of b has norm"),
    ],
)
def test_the_headline_is_the_earliest_thing_in_the_step(scaled, words):
    new = old = Run().with_("learning rate Adam", "buffer norm._variance", "extra average.w", "moment1 a")
    for kind in scaled:
        new = new.scaled(kind, 0.5, start=2, other_bits=2)
    finding = verdict(new, old)
    assert (finding.step, words in finding.message, bool(finding.measure)) == (2, True, True), finding


def test_other_data_leads_only_where_it_begins():
    record = Run().scaled("loss", 1.1, start=3, other_bits=3).record()
    baseline = baseline_of(Run().record())

    def fed_otherwise(step):
        inputs = {1: ["x" if number == step else "same" for number in range(STEPS)]}
        return replace(record, trace=replace(record.trace, inputs=inputs))

    baseline = replace(baseline, trace=replace(baseline.trace, inputs=fed_otherwise(None).trace.inputs))
    assert "rank 1 was fed other data, and the loss" in drift.check(fed_otherwise(3), baseline)[0].message
    assert "data" not in drift.check(fed_otherwise(0), baseline)[0].message


@pytest.mark.parametrize(
    ("label", "changed", "gone"),
    [
        ("extra average.w", "average.w, which no optimizer owns, has norm", "which no optimizer owns, is gone"),
        ("saved last.pdopt", "the saved last.pdopt has norm", "last.pdopt is no longer saved"),
        ("evaluation Net", "the output of Net in evaluation mode has norm", "in evaluation mode is gone"),
        ("metric mean IoU", "the logged number mean IoU is 100, and was 0.5", "mean IoU is no longer logged"),
    ],
)
def test_what_lies_beside_training_is_compared_though_the_digests_agree(label, changed, gone):
    old = Run().with_(label, steps=[5, 11])
    assert verdict(old, old).brief == "identical"
    moved, lost = verdict(old.scaled(label, 200), old), verdict(Run().with_(label, steps=[5]), old)
    assert (moved.status, moved.step, changed in moved.message) == ("fail", 5, True), moved
    assert (lost.status, lost.step, gone in lost.message) == ("fail", 11, True), lost
    assert (verdict(old, Run()).status, "did not compare new" in warned(old, Run())) == ("pass", True)
    assert verdict(Run().with_(f"{label}2", steps=[5, 11]), old).brief == "identical"


def test_a_logged_number_keeps_its_sign_and_may_stay_nan():
    old = Run().with_("metric reward")
    assert "is -0.5, and was 0.5" in verdict(old.scaled("metric", -1), old).message
    undefined = old.scaled("metric", float("nan"))
    assert (verdict(undefined, undefined).brief, verdict(undefined, old).status) == ("identical", "fail")


@pytest.mark.parametrize("number", [-2.5, 0.0, 3.0])
def test_one_number_is_read_back_from_its_summary(number):
    assert kinds.value("metric", Summary(0, *sketch(np.array([number]))[:3], 0.0)) == number


@pytest.mark.parametrize(
    ("device", "repeatable", "status"), [("gpu", False, "pass"), ("gpu", True, "fail"), ("cpu", False, "fail")]
)
def test_other_bits_alone_are_rounding_only_where_an_accelerator_differs_from_itself(device, repeatable, status):
    old = replace(baseline_of(healthy()), repeatable=True)
    new = healthy(trace=replace(healthy().trace, digests=["other"] * STEPS), repeatable=repeatable)
    new = replace(new, case=replace(new.case, device=device))
    assert drift.check(new, old)[0].status == status
    changed = replace(new, trace=replace(new.trace, summaries=summaries(3, norm=1.01)))
    assert drift.check(changed, old)[0].status == "fail"
